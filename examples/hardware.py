"""The device and precision that the examples train in."""

import os

import torch

DEVICE = torch.device("cpu")
BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
if torch.cuda.is_available():
    DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(DEVICE)
    BFLOAT16 = torch.cuda.is_bf16_supported(including_emulation=False)


def autocast() -> torch.autocast:
    """bfloat16 where the hardware has it. Elsewhere it is emulated, and slower than float32."""
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=BFLOAT16)
