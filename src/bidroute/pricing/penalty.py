"""The differentiable terms of a controller's penalty."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.routers import Auction

# How sharply the smoothed winner turns from 0 to 1, per unit of log(limit / price).
SHARPNESS = 4.0
_TINY = 1e-30


def positive(bids: Tensor) -> Tensor:
    """The bids as the terms take them: finite and above zero, so that no term is NaN."""
    # `threshold` has a quicker backward pass than `clamp`.
    return F.threshold(bids.nan_to_num(0, 0, 0), _TINY, _TINY)


def balance_term(bids: Tensor, loads: Tensor) -> Tensor:
    """The Switch loss, summed over items. An even load is 1, and gives 1 for each item."""
    return ((bids * loads).sum(-1) / (bids.sum(-1) + 1e-15)).sum()


def z_term(logits: Tensor, real: Tensor | None) -> Tensor:
    """The z-loss, the square of each item's log-sum-exp, summed over `real` items."""
    squares = logits.nan_to_num(0, 0, 0).logsumexp(-1).square()
    return (squares if real is None else squares * real).sum()


def compute_term(auction: Auction, bids: Tensor) -> Tensor:
    """λ × compute, summed over items, with λ on the bids' own scale and smoothed winners."""
    price, costs = auction.price / auction.bid_scale, auction.terms.costs
    thresholds = (price if costs is None else price * costs).clamp(min=_TINY)
    winners = torch.add(-SHARPNESS * thresholds.log(), bids.log(), alpha=SHARPNESS).sigmoid()
    return (winners.sum(0) * thresholds).mean()
