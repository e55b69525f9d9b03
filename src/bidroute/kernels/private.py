"""The private torch operators that the kernels use. Callers have a public path without them."""

import torch
from torch import Tensor

# `F.linear` goes to MKL in float32, and MKL leaves half of an AMD core idle.
_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# The backward of `embedding_bag` happens to be many dot products in one parallel call.
_DOTS = _ONEDNN and hasattr(torch.ops.aten, "_embedding_bag_per_sample_weights_backward")


def has_linear(x: Tensor) -> bool:
    """Whether this machine has `linear` for `x`."""
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32


def allows_linear(x: Tensor) -> bool:
    """Whether it has, and the user has not switched oneDNN off."""
    return has_linear(x) and bool(torch.backends.mkldnn.enabled)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on oneDNN, outside autograd. A transposed `weight` is free, and `x` is not."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return out


def has_dots(x: Tensor, weight: Tensor) -> bool:
    """Whether this machine has `dots` for these."""
    return _DOTS and x.is_cpu and x.dtype == weight.dtype and weight.is_contiguous()


def dots(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """`weight[experts[s]] @ x[s]` for each row s, with no copy of the weights."""
    _, outputs, inputs = weight.shape
    rows = torch.arange(outputs, device="cpu").add(experts.unsqueeze(1), alpha=outputs).view(-1)
    bags = torch.arange(len(x), device="cpu")
    owners = bags.unsqueeze(1).expand(-1, outputs).contiguous().view(-1)
    out: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
        x, weight.view(-1, inputs), rows, bags, owners, 0
    )
    return out.view(-1, outputs)
