"""oneDNN's float32 matrix product, which torch offers only as a private operator.

`F.linear` goes to MKL in float32, and MKL leaves half of an AMD core idle.
"""

import torch
from torch import Tensor

_PRESENT = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def suits(x: Tensor) -> bool:
    """Whether this machine has `linear` for `x`."""
    return _PRESENT and x.is_cpu and x.dtype == torch.float32


def serves(x: Tensor) -> bool:
    """Whether it has, and the user has not switched oneDNN off."""
    return suits(x) and bool(torch.backends.mkldnn.enabled)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` outside autograd. A transposed `weight` is free; a transposed `x` is copied."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out
