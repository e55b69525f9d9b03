"""Feed-forward experts in Triton, for NVIDIA GPUs in 16 bits.

The winners lie in slots, expert by expert, with no padding. A product is cut into tiles of one
expert's slots. Buffers and grids are sized from a bound on the winners, and surplus tiles exit at
once, so the host never has to learn who won. There are no atomics, so results repeat bit for bit.

Importing Triton is slow, so it waits for the first job.
"""

from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from bidroute.kernels.job import Gradients, Job, Needs

# The device types that Triton serves. Its interpreter serves the CPU.
_devices: tuple[str, ...] = ()


def use_triton(enabled: bool = True) -> None:
    """Run this process's bfloat16 and float16 `FeedForwardExperts` on CUDA in Triton kernels.

    They are off by default: they have run on an H100, but have not been timed. With
    `TRITON_INTERPRET=1` they also take CPU tensors.

    Examples:
        >>> use_triton(False)
    """
    global _devices
    if not enabled:
        _devices = ()
        return
    if find_spec("triton") is None:
        raise ModuleNotFoundError(
            "use_triton needs Triton, which torch's CUDA builds for Linux bring. Install one."
        )
    interpreted = import_module("triton").knobs.runtime.interpret
    _devices = ("cpu", "cuda") if interpreted else ("cuda",)


def asynchronous(x: Tensor) -> bool:
    """Whether reading a value of `x` would stall a device, or the interpreter that acts as one."""
    return not x.is_cpu or "cpu" in _devices


def refusal(job: Job) -> str | None:
    x = job.x
    if not _devices:
        return "it is off until you call bidroute.kernels.use_triton()"
    if x.device.type not in _devices or x.dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16 on CUDA, got {x.dtype} on {x.device}"
    return None if len(x) else "it needs at least one item"


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    from bidroute.kernels.gpu import passes

    return passes.forward(job, keep)


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    from bidroute.kernels.gpu import passes

    return passes.backward(job, grad, kept, needs)
