"""Finds the price of every budget, once.

A layer's bids depend on what ran before it, so one run cannot tell what other prices would spend.
The batches are run at several prices, and the demand curves of those runs are joined.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import evaluating
from bidroute._utils.tensors import sharded
from bidroute.core.auction import DIAL_POINTS, MAX_PRICE
from bidroute.pricing.demand import LOG_MAX_PRICE, Curve, Demand, demand_at, sum_over_ranks
from bidroute.pricing.fingerprint import stamp
from bidroute.pricing.market import Market, priced_market

# How many batches fitting and tuning end by calibrating on.
CALIBRATION_BATCHES = 24
# How many prices to run at, besides the lowest and the highest.
_READINGS = 8


@dataclass(eq=False)
class _Reading:
    """One run of the batches."""

    log_price: float
    compute: float
    curve: Curve  # a guess at other prices, since a layer's bids depend on what ran before it
    stretches: dict[_Reading, Curve] = field(default_factory=dict)  # to cheaper readings


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward = call,
    max_batches: int = 64,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Store the price of every budget in the model's `state_dict`, for `set_compute` and `budget`.

    The batches are run 10 times, in eval mode. Other callers keep today's price throughout.

    Use data like what you will serve, which the model has not overfitted. It may be sorted. Of a
    stream with no length, the first 4,096 batches are read. A sharded model needs the same number
    of batches on every rank.

    Args:
        model: A module with bidding layers in it.
        batches: Tensors, tuples of positional arguments or dicts of keyword arguments.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        max_batches: How many batches to run, and hold in memory. They are drawn evenly from all.
        process_group: The ranks that calibrate together. By default all, and all must call.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> from bidroute import set_compute, track
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), BiddingRouter(16, 8))
        >>> calibrate(model, [torch.randn(4096, 16)])
        >>> set_compute(model, 0.3)
        >>> with track(model) as usage:
        ...     _ = model(torch.randn(4096, 16))
        >>> round(usage.compute, 1)
        0.3
    """
    market = priced_market(model)
    sample = Batches(batches, checks.whole("max_batches", max_batches)).sample(max_batches)
    gather = partial(sum_over_ranks, group=process_group)
    if any(map(sharded, model.parameters())):  # Then each pass waits for the other ranks' passes.
        powers = len(sample) ** torch.arange(3, device=market.device)
        ranks, total, squares = gather(powers).tolist()
        if ranks * squares != total**2:  # The counts have a variance.
            raise ValueError(
                "A sharded model needs the same number of batches on every rank, and this one has "
                f"{len(sample)} of {total} on {ranks} ranks. Set max_batches to the fewest."
            )
    find_dial(model, sample, forward, gather=gather)


@torch.no_grad()
def find_dial(
    model: nn.Module,
    sample: Sequence[Any],
    forward: Forward,
    *,
    gather: Callable[[Tensor], object] | None = None,
    target: float | None = None,
) -> None:
    """`calibrate`, alone unless `gather` sums counts over ranks, and most exact at `target`."""
    market = priced_market(model)
    run = partial(_run, model, market, sample, forward, gather)
    with ExitStack() as undo:
        if (free := run(0)).tied:
            for auction in market.auctions.values():
                undo.callback(auction.tiebreak.copy_, auction.tiebreak.clone())
                auction.break_ties(free.tied)
            free = run(0)
        aims = [None] * _READINGS if target is None else [None] * (_READINGS - 2) + [target] * 2
        readings = _take_readings(run, free, aims)
        low, high = readings[0].compute, readings[-1].compute
        shares = torch.linspace(0, 1, DIAL_POINTS, dtype=torch.float32, device="cpu") ** 2
        budgets = low + (high - low) * shares
        log_prices = _join(readings).log_price(budgets)
        stamp(model)
        undo.pop_all()
    for layer, auction in market.auctions.items():
        auction.dial.copy_(torch.stack([budgets, log_prices + math.log(market.rates[layer])]))
        auction.calibrated.fill_(1)
        auction.reading = None


@torch.no_grad()
def find_price(model: nn.Module, sample: Sequence[Any], forward: Forward, target: float) -> float:
    """The market's price for one budget, from fewer runs than a whole dial takes."""
    run = partial(_run, model, priced_market(model), sample, forward, None)
    return math.exp(_join(_take_readings(run, run(0), [target] * 3)).log_price(target))


def _run(
    model: nn.Module,
    market: Market,
    sample: Sequence[Any],
    forward: Forward,
    gather: Callable[[Tensor], object] | None,
    price: float,
) -> Demand:
    with evaluating(model.modules()), demand_at(market, price) as demand:
        for batch in sample:
            forward(model, batch)
    if gather:
        gather(demand.counts)
    if demand.empty:
        raise ValueError("No real item with finite bids reached a routed layer in batches.")
    return demand


def _take_readings(
    run: Callable[[float], Demand], free: Demand, aims: Sequence[float | None]
) -> list[_Reading]:
    """Readings from dear to `free`: one for each budget of `aims`, or for None the least known."""

    def reading(log_price: float, demand: Demand) -> _Reading:
        curve = Curve(*(each.cpu() for each in demand.curve()))
        return _Reading(log_price, demand.compute.item(), curve)

    readings = [reading(LOG_MAX_PRICE, run(MAX_PRICE)), reading(-LOG_MAX_PRICE, free)]
    for aim in aims:
        log_price = _join(readings).log_price(_widest_gap(readings) if aim is None else aim).item()
        readings.append(reading(log_price, run(math.exp(log_price))))
        readings.sort(key=lambda each: -each.log_price)
    return readings


def _widest_gap(readings: list[_Reading]) -> float:
    """The compute that is farthest from any reading, on a scale that stretches both ends."""
    low, *_, high = computes = sorted(each.compute for each in readings)
    angles = [math.asin(((compute - low) / (high - low or 1)) ** 0.5) for compute in computes]
    below, above = max(pairwise(angles), key=lambda gap: gap[1] - gap[0])
    return low + (high - low) * math.sin((below + above) / 2) ** 2


def _join(readings: list[_Reading]) -> Curve:
    """A curve that is exact at each reading, and between two takes the shape that they saw."""
    pairs = list(pairwise(readings))
    for dear, cheap in pairs:
        if cheap not in dear.stretches:
            dear.stretches[cheap] = _stretch(dear, cheap)
    log_prices, computes = zip(*(dear.stretches[cheap] for dear, cheap in pairs), strict=True)
    return Curve(torch.cat(log_prices), torch.cat(computes).cummax(0).values)


def _stretch(dear: _Reading, cheap: _Reading) -> Curve:
    edges = torch.cat([dear.curve.log_prices, cheap.curve.log_prices])
    edges = edges.clamp(cheap.log_price, dear.log_price).unique().flip(0)
    rises = [each.curve.compute(edges) for each in (dear, cheap)]
    rises = [rise - rise[0] for rise in rises]
    seen = [rise / rise[-1] for rise in rises if rise[-1] > 0]
    # With no bid in between, the compute is the same at both ends.
    shape = torch.stack(seen).mean(0) if seen else (edges < edges[0]).float()
    return Curve(edges, dear.compute + (cheap.compute - dear.compute) * shape)


@torch.no_grad()
def floor_of(model: nn.Module, sample: Sequence[Any], forward: Forward) -> float:
    """The compute that is left at the highest price."""
    return _run(model, priced_market(model), sample, forward, None, MAX_PRICE).compute.item()
