"""What a router tells the kernel that routes a few items, and when that one may run."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.passes import unobserved
from bidroute.kernels import cpu

MIN_BID, MAX_LOG_BID = 1e-25, 50.0
# With more multiply-adds than this, torch's matrix product makes up for its calls.
_MOST_WORK = 1 << 19


class Bidder(NamedTuple):
    """A linear layer, and for value bids, one with a GELU before it."""

    kind: str  # "softmax", "sigmoid" or "value", whose log the layer gives
    hidden_weight: Tensor | None
    hidden_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None


class Rules(NamedTuple):
    """Those of an `Auction`."""

    price: Tensor | float
    bid_scale: float
    fewest: int
    most: int
    boost: Tensor
    tiebreak: Tensor | None = None
    costs: Tensor | None = None

    @property
    def plain(self) -> bool:
        """Whether a kernel can follow them: one price, and no places to fill with the cheapest."""
        several = isinstance(self.price, Tensor) and self.price.ndim > 0
        return not several and self.fewest <= self.most and (self.costs is None or not self.fewest)


class Weighting(NamedTuple):
    """A winner's weight is its bid, or 1 for value bids, over this `norm` and times `scale`."""

    norm: int  # 1, 2, or 0 for none
    scale: float
    slack: float = 0  # is added to the square of norm 2


class Decider(NamedTuple):
    """All that a router does in one call."""

    bidder: Bidder
    rules: Rules
    weighting: Weighting


class TopK(NamedTuple):
    """A published model's router: a linear layer, a softmax, and the `k` highest."""

    weight: Tensor
    k: int
    normalizes: bool  # whether it scales their weights to a sum of 1


class Gate(NamedTuple):
    """What a `PricedGate` needs to decide. The first five are a `ChoiceBidder`'s, in float32."""

    by_token: Tensor
    by_expert: Tensor
    by_rank: Tensor
    by_weight: Tensor
    by_first: Tensor
    power: Tensor
    first: Tensor  # a contiguous boolean for each token
    least_share: float
    rules: Rules


def suits(x: Tensor, weights: tuple[Tensor | None, ...], rules: Rules | None = None) -> bool:
    """Whether a kernel can read all of these, and `x` [..., dim] is few items."""
    rows = () if rules is None else rules[4:]
    if not unobserved(x, *weights, *rows) or not _readable(x) or x.is_nested or not x.ndim:
        return False
    if rules is not None and not rules.plain:
        return False
    work, size = 0, x.numel()
    for t in weights:
        if t is not None:
            if not _readable(t):
                return False
            work += t.numel()
    for t in rows:
        if t is not None and not (t.dtype == torch.float32 and _readable(t)):
            return False
    items = size and size // x.shape[-1]
    few = items == 1 or (0 < items <= cpu.FEW_ITEMS and items * work <= _MOST_WORK)
    return few and cpu.missing() is None


def serving(module: nn.Module) -> bool:
    """Whether this pass through `module` is eager, and trains nothing."""
    return not (torch.compiler.is_compiling() or module.training or torch.is_grad_enabled())


def _readable(t: Tensor) -> bool:
    return t.dtype in cpu.DTYPES and t.is_cpu and t.is_contiguous()
