"""Where every expert runs, they are one wide MLP, with no gather and no sum."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.job import Job

# Fewer items don't repay laying the down projections side by side.
_MIN_ITEMS = 128


def suits(job: Job) -> bool:
    """Whether each item won all experts or none."""
    x, won = job.x, job.won
    if len(x) < _MIN_ITEMS or x.is_meta:
        return False
    return torch.equal(won, won[:, :1].expand_as(won))


def feed_forward(job: Job) -> Tensor:
    """Run a job that this way `suits`, in plain differentiable torch."""
    items = job.won[:, 0].nonzero().squeeze(1)
    y = masked(job._replace(x=job.x[items], won=job.won[items], weights=job.weights[items]))
    return y.new_zeros(len(job.x), y.shape[1]).index_copy_(0, items, y)


def masked(job: Job) -> Tensor:
    """Run every expert on every item, and count only the winners. No shape depends on them."""
    x, won, weights, parameters, activation, _ = job
    # Autocast would cache its casts, and miss an optimizer's update within one `with`.
    parameters = parameters.to(x.dtype)
    down, down_bias = parameters.down, parameters.down_bias
    x = x.where(won.any(1, keepdim=True), 0)  # Padding may be NaN.
    scales = weights.where(won, 0).to(x.dtype)
    pre = [_side_by_side(x, *layer) for layer in parameters.up_layers()]
    hidden = ACTIVATIONS[activation](*pre) * scales.unsqueeze(2)
    y = F.linear(hidden.flatten(1), rearrange(down, "e o h -> o (e h)"))
    return y if down_bias is None else y.addmm(scales, down_bias)


def _side_by_side(x: Tensor, up: Tensor, bias: Tensor | None) -> Tensor:
    pre = F.linear(x, up.flatten(0, 1), None if bias is None else bias.flatten())
    return torch.unflatten(pre, 1, up.shape[:2])
