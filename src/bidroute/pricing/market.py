"""One price for all the layers of a model, and the demand that tells which price meets a budget."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.layers.mixture import MixtureOfExperts, routed_layers
from bidroute.layers.taps import Decision
from bidroute.routers import PricedRouter, Router

# Demand is binned by log(limit / price). Bins are this fine at the price and widen with distance.
_BINS = 4096
_FINEST = 1e-5
_FARTHEST = 140.0
_BIN_WIDTH = math.log1p(_FARTHEST / _FINEST) / (_BINS / 2)
# Costs are counted in whole parts of the mean expert's, so that sums don't depend on their order.
_PARTS = 1 << 16
MAX_PRICE = 1e30
_LOG_RANGE = math.log(MAX_PRICE)


class Market:
    """A model's routed layers. Its price is for an expert of the model's mean cost."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = routed_layers(model)
        if any(layer.costs.is_meta for layer in self.layers.values()):
            raise ValueError("The model is on the meta device. Give it real weights first.")
        self.costs = {layer: layer.costs.tolist() for layer in self.layers.values()}
        every = [cost for costs in self.costs.values() for cost in costs]
        self.unit = sum(every) / len(every) or 1.0
        # A router's price is for its own layer's mean expert.
        self.rates = {
            layer.router: sum(costs) / len(costs) / self.unit
            for layer, costs in self.costs.items()
            if isinstance(layer.router, PricedRouter) and any(costs)
        }
        self._parts: dict[tuple[MixtureOfExperts, torch.Size], Tensor] = {}

    def parts(self, layer: MixtureOfExperts, samples: Tensor) -> Tensor:
        """What the experts of `layer` cost for items like these, in whole parts."""
        key = layer, samples.shape[1:]
        if key not in self._parts:
            self._parts[key] = (layer.costs_for(samples) * (_PARTS / self.unit)).round().long()
        return self._parts[key]

    @property
    def device(self) -> torch.device:
        return next(iter(self.costs)).costs.device

    @property
    def price(self) -> Tensor:
        for router, rate in self.rates.items():
            return (router.price / rate).to(self.device)
        return torch.zeros((), device=self.device)

    @price.setter
    def price(self, price: Tensor) -> None:
        for router, rate in self.rates.items():
            router.price.copy_(price * rate)

    def check_budget(self, name: str, compute: object) -> float:
        """Return `compute` if some price gives it, for layers that all see the same items."""
        budget = checks.number(name, compute, 0, 1)
        low = high = 0.0
        for layer, costs in self.costs.items():
            router, ordered = layer.router, sorted(costs)
            fewest, most = router.winners if isinstance(router, Router) else (0, len(costs))
            low, high = low + sum(ordered[:fewest]), high + sum(ordered[-most:])
        total = sum(map(sum, self.costs.values())) or 1.0
        self.check_reach(name, budget, low / total, high / total)
        if not self.rates and high - low > 1e-6 * total:
            raise ValueError(
                f"{name}={budget:g} needs a price to steer, and no layer has one. Use "
                "BiddingRouter, or leave the target out to only balance the load."
            )
        return budget

    def check_reach(self, name: str, budget: float, low: float, high: float) -> None:
        """Raise unless `budget` is from `low` to `high`, to the digits that the error shows."""
        if low * (1 - 1e-3) <= budget <= high * (1 + 1e-3):
            return
        remedy = "Lower min_experts" if budget < low else "Raise max_experts, or a gate's k"
        if len(self.rates) < len(self.layers):
            remedy = (
                "Top-k and dense layers ignore the price: change k, or use BiddingRouter, whose "
                "min_experts and max_experts set the range"
            )
        raise ValueError(
            f"{name}={budget:g} is out of reach: this model's compute can be from {low:.4g} to "
            f"{high:.4g}. {remedy}."
        )


class Demand:
    """What some items spent, and would have spent at every other price.

    It has a fixed size, and its `counts` add up over batches and ranks. The market's price must
    stay the same from the first `add` to the last question.
    """

    def __init__(self, market: Market) -> None:
        self.market = market
        self.calls = 0
        # The bins; then what was spent at any price, what was spent, and what all experts cost.
        self.counts = torch.zeros(_BINS + 3, dtype=torch.int64, device=market.device)

    def clear(self) -> None:
        """Start afresh, in place, as a step in a CUDA graph must."""
        self.calls = 0
        self.counts.zero_()

    def add(self, layer: MixtureOfExperts, decision: Decision) -> Tensor:
        """Count a decision, and return the experts' loads. Items with a NaN don't count."""
        self.calls += 1
        router, routing = layer.router, decision.routing
        bids = routing.bids.detach()
        self.counts = self.counts.to(self.market.device)
        parts = self.market.parts(layer, decision.samples).to(bids.device)
        sound = bids.sum(-1, keepdim=True).isfinite()
        if decision.real is not None:
            sound &= decision.real[:, None]
        loads, items = (routing.won & sound).sum(0), sound.sum()
        fixed = spent = (loads * parts).sum()
        if isinstance(router, PricedRouter) and router in self.market.rates:
            limits, steps = router.demand(bids, parts)
            centre = self._centre().to(bids.device) + math.log(self.market.rates[router])
            distance = limits.log_().sub_(centre).nan_to_num_(0)
            bins = distance.abs().div_(_FINEST).log1p_().copysign_(distance).div_(_BIN_WIDTH)
            bins = bins.add_(_BINS / 2).clamp_(0, _BINS - 1).long().flatten()
            device = self.counts.device
            self.counts.scatter_add_(0, bins.to(device), (steps * sound).flatten().to(device))
            fixed = items * parts.sort().values[: router.min_experts].sum()
        self.counts[_BINS:] += torch.stack([fixed, spent, items * parts.sum()]).to(self.counts)
        return loads

    @property
    def empty(self) -> Tensor:
        return self.counts[-1] == 0

    @property
    def compute(self) -> Tensor:
        """The compute that was spent."""
        return self.counts[-2] / self.counts[-1].clamp(min=1)

    def curve(self) -> tuple[Tensor, Tensor]:
        """Return log-prices, falling, and the compute at each, rising."""
        bins, fixed = self.counts[:_BINS].flip(0), self.counts[-3]
        spent = torch.cat([bins.new_zeros(1), bins.cumsum(0)]) + fixed
        edges = torch.arange(_BINS / 2, -_BINS / 2 - 1, -1, device=bins.device) * _BIN_WIDTH
        distances = (edges.abs().expm1() * _FINEST).copysign(edges)
        return distances + self._centre(), spent / self.counts[-1].clamp(min=1)

    def log_price(self, compute: Tensor | float) -> Tensor:
        """The log of the price at which these items would have spent `compute`, or the nearest."""
        log_prices, computes = self.curve()
        # Stay inside the range of the bids: beyond it, every price gives the same compute.
        margin = (computes[-1] - computes[0]) * 1e-6
        wanted = (compute + 0 * margin).clamp(computes[0] + margin, computes[-1] - margin)
        return interpolate(wanted, computes, log_prices).clamp(-_LOG_RANGE, _LOG_RANGE)

    def _centre(self) -> Tensor:
        price = self.market.price
        return price.where(price > 0, 1).log()


@contextmanager
def demand_of(market: Market) -> Iterator[Demand]:
    """Gather the demand of the passes that this thread makes."""
    demand = Demand(market)
    with ExitStack() as stack:
        for layer in market.layers.values():
            stack.enter_context(layer.taps.listening(partial(demand.add, layer)))
        yield demand


def sum_over_ranks(counts: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Add up `counts` in place, if this process is one of several."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(counts, group=group)
    return counts


def interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Read the polyline through `xs`, which never fall, and `ys` at `x`. Its ends are held."""
    right = torch.searchsorted(xs, x.reshape(-1)).clamp(1, len(xs) - 1)
    share = ((x.reshape(-1) - xs[right - 1]) / (xs[right] - xs[right - 1])).nan_to_num(0)
    return ys[right - 1].lerp(ys[right], share.clamp(0, 1)).view_as(x)
