"""What every kernel must compute, in plain differentiable torch. An export traces it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.job import Job, Parameters


def feed_forward(job: Job, experts: list[Any] | None = None) -> Tensor:
    """Sum each item's winners, one expert at a time. Slow, but differentiable to any order.

    `experts` is the job's parameters `unstacked`, if the caller has them.
    """
    x, won, weights, parameters, activation, _ = job
    out = x.new_zeros(x.shape[0], parameters.down.shape[1])
    won, weights = won.T, weights.to(x.dtype).T.unsqueeze(2)
    experts = experts or unstacked(parameters, x.dtype)
    for expert, (*ups, down) in enumerate(experts):
        items = won[expert].nonzero().squeeze(1)
        rows = x.index_select(0, items)
        hidden = ACTIVATIONS[activation](*(F.linear(rows, *up) for up in ups))
        y = F.linear(hidden, *down) * weights[expert].index_select(0, items)
        out = out.index_put((items,), y, accumulate=True)
    return out


def unstacked(parameters: Parameters, dtype: torch.dtype) -> list[Any]:
    """Each expert's `up_layers` and then its down layer, as a weight and a bias in `dtype`."""
    parameters = parameters.to(dtype)
    columns = [
        zip(weight.unbind(), [None] * len(weight) if bias is None else bias.unbind(), strict=True)
        for weight, bias in (*parameters.up_layers(), (parameters.down, parameters.down_bias))
    ]
    return list(zip(*columns, strict=True))
