"""The dial: find the price of every budget once, then turn it with no data."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Forward, call, take
from bidroute._utils.probing import evaluating
from bidroute.layers.guard import guard_config
from bidroute.pricing.market import (
    MAX_PRICE,
    Demand,
    Market,
    demand_of,
    interpolate,
    sum_over_ranks,
)
from bidroute.routers.priced import DIAL_POINTS

# How many batches fitting and tuning end by calibrating on.
CALIBRATION_BATCHES = 20
# A layer's bids depend on what ran before it, so demand is measured at these shares of the range.
_SOUNDINGS = (0.7, 0.45, 0.27, 0.15, 0.07, 0.03, 0.01)


@torch.no_grad()
def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward = call,
    max_batches: int = 64,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Store the price of every budget in the model's `state_dict`, for `set_compute`.

    The model keeps today's price. The batches are run up to 8 times, in eval mode.

    Args:
        model: A module with bidding layers in it.
        batches: Tensors, tuples of positional arguments or dicts of keyword arguments.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        max_batches: How many batches to read, and hold in memory, at most.
        process_group: The ranks that calibrate together. By default all, and all must call.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, track
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), BiddingRouter(16, 8))
        >>> calibrate(model, [torch.randn(4096, 16)])
        >>> set_compute(model, 0.3)
        >>> with track(model) as usage:
        ...     _ = model(torch.randn(4096, 16))
        >>> round(usage.compute, 1)
        0.3
    """
    market = priced_market(model)
    held = take(batches, checks.whole("max_batches", max_batches))
    prices = {router: router.price.clone() for router in market.rates}

    def sound(log_price: Tensor) -> tuple[Demand, bool]:
        market.price = log_price.exp()
        with evaluating(model.modules()), demand_of(market) as demand:
            for batch in held:
                forward(model, batch)
        sum_over_ranks(demand.counts, process_group)
        if demand.empty:
            raise ValueError("No real item with finite bids reached a routed layer in batches.")
        chained = sum_over_ranks(demand.counts.new_tensor(demand.calls > len(held)), process_group)
        return demand, bool(chained)

    try:
        demand, chained = sound(torch.tensor(-math.inf))
        low, high = demand.curve()[1][[0, -1]]
        budgets = low.lerp(high, torch.linspace(0, 1, DIAL_POINTS, device=low.device) ** 2)
        anchors, rows = [demand.log_price(low.lerp(high, 0.98))], [demand.log_price(budgets)]
        for share in _SOUNDINGS if chained else ():
            anchors.append(demand.log_price(low.lerp(high, share)).maximum(anchors[-1]))
            demand, _ = sound(anchors[-1])
            rows.append(demand.log_price(budgets))
        log_prices = _blend(torch.stack(anchors), torch.stack(rows))
    finally:
        for router, price in prices.items():
            router.price.copy_(price)
    for router, rate in market.rates.items():
        router.dial.copy_(torch.stack([budgets, log_prices + math.log(rate)]))
        router.calibrated.fill_(1)
    guard_config(model)


@torch.no_grad()
def set_compute(model: nn.Module, compute: float) -> None:
    """Turn a calibrated model's dial to a budget from 0 to 1, for every caller of that model.

    At 1 every expert runs. See `calibrate` for an example.
    """
    market = priced_market(model)
    budget = checks.number("compute", compute, 0, 1)
    prices = {}
    for router in market.rates:
        budgets, log_prices = router.dial
        if router.calibrated < 0.999:  # An average of calibrated and outdated weights is outdated.
            cause = (
                "has trained since it was calibrated" if router.calibrated else "isn't calibrated"
            )
            raise RuntimeError(f"The model {cause}. Call bidroute.calibrate(model, batches) first.")
        low, high = budgets[[0, -1]].tolist()
        market.check_reach("compute", budget, low, high)
        price = interpolate(budgets.new_tensor(budget), budgets, log_prices).exp().item()
        # The ends hold for any data, also for bids beyond those that calibration saw.
        prices[router] = 0.0 if budget > high - 1e-6 else MAX_PRICE if budget <= low else price
    for router, price in prices.items():
        router.price.fill_(price)


def priced_market(model: nn.Module) -> Market:
    """The market of a model that has a price to set."""
    market = Market(model)
    if not market.rates:
        raise ValueError(
            f"No layer of {type(model).__name__} has a price. Only BiddingRouter has a dial, and "
            "only over experts that cost something."
        )
    return market


def _blend(anchors: Tensor, rows: Tensor) -> Tensor:
    """Find each budget's log-price from soundings [anchors, budgets].

    A sounding is exact where its answer is the price that it ran at, so look for the place
    between two soundings where answer and anchor meet.
    """
    if len(anchors) == 1:
        return rows[0]
    excess = (anchors[:, None] - rows).cummax(0).values
    zero = anchors.new_zeros(())
    found = [interpolate(zero, e.contiguous(), r) for e, r in zip(excess.T, rows.T, strict=True)]
    return torch.stack(found).cummin(0).values
