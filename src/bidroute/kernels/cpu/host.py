"""What the processor has, as Numba sees it. `NUMBA_CPU_FEATURES` overrides that."""

import platform

import torch
from numba import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = {name[1:] for name in _listed.split(",") if name.startswith("+")}

# The float32 numbers in a vector register, and how many registers there are.
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
REGISTERS = 32 if LANES == 16 or platform.machine().lower() in ("arm64", "aarch64") else 16
# Whether one instruction multiplies pairs of bfloat16, at twice the rate of float32.
PAIRS = "avx512bf16" in FEATURES
# The dtypes in which torch's libraries reach a matrix unit that these kernels don't.
_APPLE = platform.system() == "Darwin" and platform.machine() == "arm64"
MATRIX_UNITS = {
    torch.float32: _APPLE,
    torch.bfloat16: "amx-bf16" in FEATURES or ("bf16" in FEATURES and not _APPLE),
}
# Whether one instruction multiplies four pairs of bytes, and adds them to 32 bits.
VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
# Whether any multiplies bytes.
BYTE_PRODUCTS = "avx512bw" in FEATURES if LANES == 16 else LANES == 8 and "avx2" in FEATURES
