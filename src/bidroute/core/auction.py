"""The auction: who wins at a price, and what would be spent at any other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.types import Device

from bidroute._torch import buffers_of
from bidroute._utils import checks
from bidroute._utils.tensors import FullPrecisionBuffers, constant
from bidroute._utils.threads import PerThread
from bidroute.core.selection import boosted, highest, overruled
from bidroute.kernels.routing import Rules

DIAL_POINTS = 256
FINGERPRINT_SIZE = 16
MAX_PRICE = 1e30
# The log-factor between neighbours whose bids tie: just wide enough for a price to fit in.
_TIEBREAK = 1e-4


class Routing(NamedTuple):
    """A router's decision. Any module that returns one can be a router.

    Attributes:
        bids: [items, experts], what each expert claims to be worth. Never negative.
        won: [items, experts], boolean: which experts run.
        weights: [items, experts], the factor on each winner's output; zero for losers.

    Examples:
        >>> class BySign(torch.nn.Module):
        ...     def forward(self, x):
        ...         won = torch.stack([x[:, 0] < 0, x[:, 0] >= 0], dim=1)
        ...         return Routing(bids=won.float(), won=won, weights=won.float())
        >>> BySign()(torch.tensor([[-1.0], [2.0]])).won.tolist()
        [[True, False], [False, True]]
    """

    bids: Tensor
    won: Tensor
    weights: Tensor


class Terms(NamedTuple):
    """What one call's bids are held against."""

    price: Tensor | float  # a scalar, or [items, 1]
    costs: Tensor | None  # [experts], over their mean; None if they are equal
    recorded: Tensor | None = None  # [items, experts], the winners to repeat, as in `overruled`


class Meter(Protocol):
    def relative(self, device: torch.device) -> Tensor | None:
        """The costs of a usual item's experts, as in `Terms`."""


class Auction(FullPrecisionBuffers):
    """Takes bids [items, experts], and returns who won: those with `bid > price × cost`.

    Attributes:
        price: λ, for an expert of this layer's mean cost.
        boost: [experts], a log-factor on the bids of starving experts. It decides who wins, but
            is no part of the weights. A controller maintains it.
        tiebreak: [experts], another log-factor. It is zero until bids turn out to tie.
        dial: [2, points], budgets and the log of their prices, as `calibrate` found them.
        calibrated: 1 if the dial holds, 0 if there is none, -1 if a controller has outdated it.
        fingerprint: Of the weights that the dial was found for, or zeros if they are unknown.
        fingerprint_depth: How many modules above the layer the model with those weights is.
        meter: Measures the costs. A layer sets it; until then they are equal.
        call: The `Terms` of the call under way, if they aren't the stored ones. The layer leaves
            them here because they must pass through a router's `forward(x)`.

    Examples:
        >>> Auction(3, price=0.5)(torch.tensor([[0.1, 0.6, 2.0]])).tolist()
        [[False, True, True]]
    """

    price: Tensor
    boost: Tensor
    tiebreak: Tensor
    dial: Tensor
    calibrated: Tensor
    fingerprint: Tensor
    fingerprint_depth: Tensor

    def __init__(
        self,
        num_experts: int,
        *,
        price: float = 0.0,
        min_experts: int = 0,
        max_experts: int | None = None,
        bid_scale: float = 1.0,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.num_experts = checks.whole("num_experts", num_experts)
        most = num_experts if max_experts is None else max_experts
        self.max_experts = checks.whole("max_experts", most, 1, num_experts)
        self.min_experts = checks.whole("min_experts", min_experts, 0, self.max_experts)
        self.bid_scale = bid_scale
        self.meter: Meter | None = None
        self.call: PerThread[Terms] = PerThread()
        self.reading: Any = None  # what `bidroute.budget` last read from the dial
        self._first_price = checks.number("price", price)
        shapes = {
            **dict.fromkeys(["price", "calibrated", "fingerprint_depth"], ()),
            **dict.fromkeys(["boost", "tiebreak"], (num_experts,)),
            "dial": (2, DIAL_POINTS),
            "fingerprint": (FINGERPRINT_SIZE,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, device=device, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Return to the first price, with no calibration."""
        for buffer in self.buffers():
            buffer.zero_()
        self.price.fill_(self._first_price)
        self.reading = None

    @property
    def terms(self) -> Terms:
        """Those of the call under way, or else the stored price and a usual item's costs."""
        if self.call.values:
            return self.call.values[-1]
        costs = None if self.meter is None else self.meter.relative(self.price.device)
        return Terms(self.price, costs)

    def forward(self, bids: Tensor, terms: Terms | None = None) -> Tensor:
        price, costs, recorded = terms or self.terms
        limits = self.limits(bids, costs)
        won = ~(limits < price)  # So a NaN wins, and shows in its item's output.
        if self.max_experts < self.num_experts:
            won &= highest(limits, self.max_experts)
        return overruled(self._fill(won, limits, costs), recorded)

    def rules(self, terms: Terms) -> Rules:
        """For a kernel that holds this auction, on terms with nothing recorded."""
        own: Any = buffers_of(self)
        counts = self.min_experts, self.max_experts
        return Rules(
            terms.price, self.bid_scale, *counts, own["boost"], own["tiebreak"], terms.costs
        )

    def limits(self, bids: Tensor, costs: Tensor | None) -> Tensor:
        """The highest price at which each bid is worth its cost."""
        limits = boosted(bids, (self.boost + self.tiebreak).exp_())
        limits = limits if self.bid_scale == 1 else limits.mul_(self.bid_scale)
        return limits if costs is None else limits.div_(costs)

    def demand(self, bids: Tensor, costs: Tensor | None, charges: Tensor) -> tuple[Tensor, Tensor]:
        """Return `limits` and `steps`, which give an item's spending at every price.

        If the experts are billed `charges`, then at price p it spends `steps[limits >= p].sum()`,
        on top of what it spends at any price. Equal `costs` must have equal `charges`.
        """
        limits = self.limits(bids, costs)
        steps = charges.expand_as(limits)
        if self.max_experts < self.num_experts:
            steps = steps * highest(limits, self.max_experts)
        if not self.min_experts:
            return limits, steps
        if costs is None:  # The best bidders run at any price.
            return limits, steps * ~highest(limits, self.min_experts)

        def spending(won: Tensor) -> Tensor:
            return (self._fill(won, limits, costs) * charges).sum(-1, True)

        won = torch.zeros_like(limits, dtype=torch.bool)
        spent = spending(won)
        # The best bidders only take the place of experts that would have run anyway.
        for best in limits.topk(self.min_experts).indices.unsqueeze(-1).unbind(-2):
            before, spent = spent, spending(won.scatter_(-1, best, True))
            steps = steps.scatter(-1, best, spent - before)
        return limits, steps

    def break_ties(self, tied: Tensor) -> None:
        """If `tied`, favour earlier experts slightly, so that a price can buy just some of them."""
        ranks = torch.arange(self.num_experts, 0, -1, device=self.tiebreak.device).float()
        self.tiebreak.copy_((_TIEBREAK * ranks).where(tied.to(ranks.device), self.tiebreak))

    def _fill(self, won: Tensor, limits: Tensor, costs: Tensor | None) -> Tensor:
        """Top each item up to `min_experts` with the best bidders among its cheapest losers.

        Taking the cheapest makes the lowest reachable budget independent of the data.
        """
        if not self.min_experts:
            return won
        if costs is None:
            best = highest(limits, self.min_experts)
            if self.max_experts == self.num_experts:
                return won | best
            # Among ties, `best` need not be those that the cap kept.
            enough = _count(won) >= self.min_experts
            return (won & enough) | (best & ~enough)  # ONNX Runtime has no `where` for booleans.
        for have in range(self.min_experts):
            on_offer = costs.where(~won, math.inf) if have else costs
            best = limits.where(on_offer == on_offer.amin(-1, True), -1).max(-1, True).indices
            short = _count(won) == have
            won = won.scatter(-1, best, short | won.gather(-1, best))
        return won

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        super()._before_loading(state, prefix)
        if isinstance(price := state.get(f"{prefix}price"), Tensor):
            state[f"{prefix}price"] = price.clamp(max=MAX_PRICE)  # In float16 it was infinite.
        self.reading = None


def _count(won: Tensor) -> Tensor:
    """[items, 1], each item's winners. A sum in 16 bits is the quickest, but ONNX has none."""
    return won.sum(-1, True, dtype=torch.int64 if is_exporting() else torch.int16)


def relative_costs(costs: Sequence[float], device: torch.device) -> Tensor | None:
    """The costs over their mean, as in `Terms`, or None if they are equal."""
    if min(costs) == max(costs) > 0:
        return None
    mean = sum(costs) / len(costs) or 1.0
    return constant(tuple([cost / mean for cost in costs]), torch.float32, device)
