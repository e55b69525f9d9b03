"""The differentiable terms of a controller's penalty."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.kernels import cpu
from bidroute.routers import Auction

# How sharply the smoothed winner turns from 0 to 1, per unit of log(limit / price). The kernel
# has it as a fourth power.
SHARPNESS = 4.0
_TINY = 1e-30


def bids_term(
    bids: Tensor, loads: Tensor, balance: float, auction: Auction | None, compute: float
) -> Tensor:
    """`balance` times the Switch loss, plus `compute` times λ × compute, summed over items."""
    loads, thresholds = loads.to(bids.device, copy=True), None
    if compute and auction is not None:
        # λ is on the bids' own scale.
        price, costs = auction.price / auction.bid_scale, auction.terms.costs
        thresholds = (price if costs is None else price * costs).clamp(min=_TINY)
    if cpu.reads(bids):
        return _Fused.apply(bids, loads, balance, thresholds, compute)  # type: ignore[no-any-return]
    return _in_torch(bids, loads, balance, thresholds, compute)


def _in_torch(
    bids: Tensor, loads: Tensor, balance: float, thresholds: Tensor | None, compute: float
) -> Tensor:
    # Finite and above zero, so that no term is NaN. `clamp` would be slower in backward.
    bids, term = F.threshold(bids.nan_to_num(0, 0, 0), _TINY, _TINY), bids.new_zeros(())
    if balance:  # An even load is 1, and gives 1 for each item.
        term = balance * ((bids * loads).sum(-1) / (bids.sum(-1) + 1e-15)).sum()
    if thresholds is not None:
        winners = torch.add(-SHARPNESS * thresholds.log(), bids.log(), alpha=SHARPNESS).sigmoid()
        term = term + compute * (winners.sum(0) * thresholds).mean()
    return term


class _Fused(torch.autograd.Function):
    """`_in_torch` as one kernel, which finds the gradient on its way."""

    @staticmethod
    def forward(
        ctx: Any,
        bids: Tensor,
        loads: Tensor,
        balance: float,
        thresholds: Tensor | None,
        compute: float,
    ) -> Tensor:
        from bidroute.kernels.cpu import accounts

        own = torch.zeros_like(loads) if thresholds is None else thresholds.expand_as(loads)
        rows = torch.stack([balance * loads, own, compute / len(loads) * own]).float()
        term, grad = accounts.penalty(bids.contiguous(), rows, _TINY)
        ctx.save_for_backward(bids, grad)
        ctx.rest = loads, balance, thresholds, compute
        return term

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        bids, grad = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will be differentiated in turn.
            (grad,) = torch.autograd.grad(_in_torch(bids, *ctx.rest), bids, create_graph=True)
        return grad * outer, None, None, None, None


def z_term(logits: Tensor, real: Tensor | None) -> Tensor:
    """The z-loss, the square of each item's log-sum-exp, summed over `real` items."""
    squares = logits.nan_to_num(0, 0, 0).logsumexp(-1).square()
    return (squares if real is None else squares * real).sum()
