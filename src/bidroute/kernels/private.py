"""oneDNN's float32 product, for the dense baselines of the benchmarks."""

import torch
from torch import Tensor


def allows_linear(x: Tensor) -> bool:
    """Whether `linear` takes `x`. In 16 bits `F.linear` is on oneDNN already."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and x.is_cpu and x.dtype == torch.float32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` outside autograd. That one goes to MKL, which leaves half of an AMD core idle."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return out
