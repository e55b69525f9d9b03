"""Tells torch's FLOP counter what the operator does."""

import functools
from typing import Any

import torch
from torch import Tensor

from bidroute.kernels.job import Parameters


@functools.cache
def register_flops() -> None:
    """Call this before there is anything to count. Importing the counter imports Triton, slowly."""
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.bidroute.feed_forward, get_raw=True)(_forward_flops)
    register_flop_formula(torch.ops.bidroute.feed_forward_backward, get_raw=True)(_backward_flops)


def _forward_flops(x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any) -> int:
    return int(won.sum()) * Parameters(*rest[:4]).flops


def _backward_flops(x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any) -> int:
    (up, down), kept, (needs_x, _weights, needs_up, needs_down, *_biases) = rest[:2], *rest[6:8]
    up_products, down_products = needs_x + needs_up + (len(kept) == 0), 1 + needs_down
    return 2 * int(won.sum()) * int(up_products * up[0].numel() + down_products * down[0].numel())
