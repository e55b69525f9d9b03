"""Tells torch's FLOP counter what the operator does."""

import functools
from typing import Any

import torch
from torch import Tensor

from bidroute.kernels.job import Needs
from bidroute.kernels.operator import Arguments


@functools.cache
def register_flops() -> None:
    """Call this before there is anything to count. Importing the counter imports Triton, slowly."""
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.bidroute.feed_forward, get_raw=True)(_forward_flops)
    register_flop_formula(torch.ops.bidroute.feed_forward_backward, get_raw=True)(_backward_flops)


def _forward_flops(keep: bool, *flat: Any, **_: Any) -> int:
    job = Arguments(*flat).job
    return int(job.won.sum()) * job.parameters.flops


def _backward_flops(
    grad: Tensor, kept: list[Tensor], flags: list[bool], *flat: Any, **_: Any
) -> int:
    arguments, needs = Arguments(*flat), Needs(*flags)
    parts = len(arguments.job.parameters.ups)
    up = (parts * (needs.x + (not kept)) + needs.up + needs.gate) * arguments.up[0].numel()
    down = (1 + needs.down) * arguments.down[0].numel()
    return 2 * int(arguments.won.sum()) * (up + down)
