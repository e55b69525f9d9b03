"""What some items spent, and would have spent at every other price."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bidroute.core.auction import MAX_PRICE
from bidroute.core.context import Decision
from bidroute.core.layer import RoutedLayer
from bidroute.kernels import cpu
from bidroute.pricing.market import Market

# Demand is binned by log(limit / price). Bins are this fine at the price and widen with distance.
_BINS = 4096
_FINEST = 1e-5
_FARTHEST = 140.0
_BIN_WIDTH = math.log1p(_FARTHEST / _FINEST) / (_BINS / 2)
# Costs are counted in whole parts of the mean expert's, so that sums don't depend on their order.
_PARTS = 1 << 16
# The totals that follow the bins.
_FIXED, _SPENT, _DENSE, _TIED = range(_BINS, _BINS + 4)
# Ties in less than this share of the compute cannot make a budget miss by much.
_FEW_TIES = 0.02
LOG_MAX_PRICE = math.log(MAX_PRICE)


class Curve(NamedTuple):
    """Compute against the log of the price."""

    log_prices: Tensor  # falling
    computes: Tensor  # never falling

    def log_price(self, compute: Tensor | float) -> Tensor:
        """The log of the price that spends `compute`, or the nearest to that."""
        low, high = self.computes[0], self.computes[-1]
        wanted = compute if isinstance(compute, Tensor) else torch.full_like(low, compute)
        # Stay inside the range of the bids: beyond it, every price gives the same compute.
        margin = (high - low) * 1e-6
        found = _interpolate(
            wanted.clamp(low + margin, high - margin), self.computes, self.log_prices
        )
        return found.clamp(-LOG_MAX_PRICE, LOG_MAX_PRICE)

    def compute(self, log_price: Tensor) -> Tensor:
        """The compute that is spent at these log-prices."""
        return _interpolate(-log_price, -self.log_prices, self.computes)


class Demand:
    """A histogram of the bids, weighted by their costs. Its `counts` add up over batches and ranks.

    Args:
        market: The layers to count.
        price: The price that they run at. By default the stored one, which must then stay the
            same from the first `add` to the last question.
    """

    def __init__(self, market: Market, price: float | None = None) -> None:
        self.market, self._price = market, price
        self.calls = 0
        self.counts = torch.zeros(_TIED + 1, dtype=torch.int64, device=market.device)

    def clear(self) -> None:
        """Start afresh, in place, as a step in a CUDA graph must."""
        self.calls = 0
        self.counts.zero_()

    def add(self, layer: RoutedLayer, decision: Decision) -> Tensor:
        """Count a decision, and return the experts' loads. Items with a NaN don't count."""
        self.calls += 1
        self.counts = self.counts.to(self.market.device)
        if cpu.reads(decision.routing.bids) and (loads := self._fused(layer, decision)) is not None:
            return loads
        spent, dense, fixed, limits, steps = layer.spending(decision, self.market.unit / _PARTS)
        sound = ~decision.routing.bids.detach().sum(-1).isnan()
        if decision.real is not None:
            sound &= decision.real
        tied = torch.zeros_like(spent)
        if limits is None or steps is None or layer not in self.market.rates:
            fixed = spent
        else:
            steps = steps * sound[:, None]
            tied = (steps[:, 1:] * (limits.diff() == 0)).sum(-1)
            bins = self._bins(limits, self.market.rates[layer]).flatten()
            self.counts.scatter_add_(0, bins.to(self.counts), steps.flatten().to(self.counts))
        if layer in self.market.nested:
            dense = torch.zeros_like(dense)
        totals = torch.stack([fixed, spent, dense, tied]) * sound
        self.counts[_BINS:] += totals.sum(1).to(self.counts)
        return (decision.routing.won & sound[:, None]).sum(0)

    @property
    def empty(self) -> Tensor:
        return self.counts[_DENSE] == 0

    @property
    def compute(self) -> Tensor:
        """The compute that was spent."""
        return self._share(self.counts[_SPENT])

    @property
    def tied(self) -> Tensor:
        """Whether so many experts bid just as their neighbours that no price could part them."""
        return self._share(self.counts[_TIED]) > _FEW_TIES

    def curve(self) -> Curve:
        """The compute at every price, if the bids stayed as they were."""
        bins = self.counts[:_BINS].flip(0)
        spent = torch.cat([bins.new_zeros(1), bins.cumsum(0)]) + self.counts[_FIXED]
        edges = (
            torch.arange(_BINS // 2, -_BINS // 2 - 1, -1, device=bins.device).float() * _BIN_WIDTH
        )
        distances = (edges.abs().expm1() * _FINEST).copysign(edges)
        return Curve(distances + self._centre(), self._share(spent))

    def _fused(self, layer: RoutedLayer, decision: Decision) -> Tensor | None:
        """`add` as one kernel, for experts of one cost of which at most one must run."""
        from bidroute.kernels.cpu import accounts

        market, (bids, won, _), real = self.market, decision.routing, decision.real
        cost, auction = layer.even_cost(decision), layer.auction if layer in market.rates else None
        if cost is None or not self.counts.is_cpu:
            return None
        factors, scale, centre, fewest, experts = None, 1.0, 0.0, 0, layer.num_experts
        if auction is not None:
            if auction.min_experts > 1 or auction.max_experts < experts:
                return None
            factors, scale = (auction.boost + auction.tiebreak).exp_().float(), auction.bid_scale
            centre, fewest = (
                float(self._centre() + math.log(market.rates[layer])),
                auction.min_experts,
            )
        tensors = bids.contiguous(), won.contiguous(), real if real is None else real.contiguous()
        numbers = scale, centre, _FINEST, _BIN_WIDTH
        bins, found = accounts.counts(*tensors, factors, numbers, fewest, _BINS)
        *loads, items, tied = found.tolist()
        fixed = sum(loads) if auction is None else fewest * items
        totals = fixed, sum(loads), 0 if layer in market.nested else experts * items, tied
        charge = round(cost / (market.unit / _PARTS))
        self.counts.add_(torch.cat([bins, bins.new_tensor(totals)]), alpha=charge)
        return found[:experts]

    def _share(self, counts: Tensor) -> Tensor:
        return counts.float() / self.counts[_DENSE].clamp(min=1)

    def _bins(self, limits: Tensor, rate: float) -> Tensor:
        centre = self._centre().to(limits.device) + math.log(rate)
        distance = limits.log().sub_(centre).nan_to_num_(0)
        bins = distance.abs().div_(_FINEST).log1p_().copysign_(distance).div_(_BIN_WIDTH)
        return bins.add_(_BINS / 2).clamp_(0, _BINS - 1).long()

    def _centre(self) -> Tensor:
        price = self.market.price
        if self._price is not None:
            price = torch.full_like(price, self._price)
        return price.where((price > 0) & (price < MAX_PRICE), 1).log()


@contextmanager
def demand_at(market: Market, price: float) -> Iterator[Demand]:
    """Run this thread's passes at `price`, and gather their demand."""
    demand = Demand(market, price)
    with market.at(price), ExitStack() as stack:
        for layer in market.layers.values():
            stack.enter_context(layer.context.listening(partial(demand.add, layer)))
        yield demand


def sum_over_ranks(counts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Add up `counts` in place, if this process is one of several."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(counts, group=group)
    return counts


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Read the polyline through `xs`, which never fall, and `ys` at `x`. Its ends are held."""
    right = torch.searchsorted(xs, x.reshape(-1)).clamp(1, len(xs) - 1)
    share = ((x.reshape(-1) - xs[right - 1]) / (xs[right] - xs[right - 1])).nan_to_num(0)
    return ys[right - 1].lerp(ys[right], share.clamp(0, 1)).view_as(x)
