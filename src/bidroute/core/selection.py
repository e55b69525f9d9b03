"""Picking the highest bids, with a boost for experts that would otherwise starve."""

import torch
from torch import Tensor

from bidroute.kernels.routing import MIN_BID

# An expert starves below this share of an even load.
_STARVING = 0.2
_BOOST_RATE = 0.02
# The largest boost lifts the smallest bid above every other.
_MAX_BOOST = 60.0


def boosted(bids: Tensor, factors: Tensor) -> Tensor:
    """The bids as they count toward winning. Even one that has underflowed can be lifted."""
    if factors.element_size() < 4:
        raise TypeError(
            f"A router's price and balance state must stay float32, and are {factors.dtype}. "
            "Under FSDP1, leave buffer_dtype out of MixedPrecision. FSDP2 casts no buffers."
        )
    return bids.detach().clamp(min=MIN_BID).mul_(factors)


def revive(boost: Tensor, shares: Tensor) -> None:
    """Raise the log-factor `boost` of starving experts, and wind the others' down.

    An even share of the load is 1, and NaN changes nothing.
    """
    hunger = (1 - shares / _STARVING).clamp(min=-0.5 / _BOOST_RATE).nan_to_num(0)
    boost.add_(_BOOST_RATE * hunger * (1 + boost)).clamp_(0, _MAX_BOOST)


def overruled(won: Tensor, recorded: Tensor | None) -> Tensor:
    """`won`, but as `bidroute.replay` has `recorded` it: 1 won, 0 lost, and -1 is left open."""
    return won if recorded is None else won.where(recorded < 0, recorded > 0)


def sum_to_one(weights: Tensor) -> Tensor:
    """Each item's weights over their sum. With no winner they stay zero."""
    return weights / weights.sum(-1, True).clamp(min=1e-15)


def within_best_groups(scores: Tensor, groups: int, chosen: int) -> Tensor:
    """`scores`, with -inf outside the `chosen` groups whose two best scores add up to the most."""
    grouped: Tensor = scores.unflatten(-1, (groups, scores.shape[-1] // groups))
    merits = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
    return grouped.where(top(merits, chosen)[..., None], -torch.inf).flatten(-2)


def top(scores: Tensor, k: int) -> Tensor:
    """Mark the `k` highest scores of each item."""
    best = scores.topk(k, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)


def highest(scores: Tensor, k: int) -> Tensor:
    """`top` for positive scores, which is faster on a CPU."""
    many = not torch.compiler.is_compiling() and scores.numel() > 2048 * k
    if many and scores.is_cpu and scores.dtype == torch.float32 and k <= 16:
        won = _peel_maxima(scores, k)
        if (won.sum(-1, dtype=torch.int16) == k).all():  # else there were ties
            return won
    return top(scores, k)


def _peel_maxima(scores: Tensor, k: int) -> Tensor:
    """Mark the `k` highest distinct scores in vectorised passes, which the CPU's `topk` lacks.

    Positive floats order as their bits do. Each pass adds just enough to a row that its maximum
    wraps around to a negative integer, which marks it and leaves the runner-up on top.
    """
    bits = scores.view(torch.int32).clone()
    for _ in range(k):
        headroom = torch.iinfo(torch.int32).max - bits.amax(-1, True)
        bits += headroom + 1
    return bits < 0
