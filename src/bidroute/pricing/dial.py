"""Turning the dial that `calibrate` made: for every caller, or for one."""

import math
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._utils import checks
from bidroute._utils.passes import beforehand
from bidroute._utils.probes import modules_in
from bidroute.core.auction import MAX_PRICE
from bidroute.core.context import SamplePrices, at_prices
from bidroute.core.layer import RoutedLayer, nested_layers, routed_layers
from bidroute.experts.int8 import warn_of_float_experts
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing.demand import Curve
from bidroute.pricing.fingerprint import outgrown
from bidroute.pricing.market import check_reach, priced_market

# `budget` looks at the weights again once this many times as long as it took has passed.
_PATIENCE = 500
# A budget this near the top of the dial counts as the top.
_ROUNDING = 1e-6


class _Reading(NamedTuple):
    """One auction's dial on the host, and until when its check of the weights counts."""

    budgets: list[float]
    log_prices: list[float]
    all_priced: bool
    expires: float

    def price(self, budget: float) -> float:
        low, high = self.budgets[0], self.budgets[-1]
        check_reach("compute", budget, low, high, self.all_priced)
        # The ends hold for any data, also for bids beyond those that calibration saw.
        if budget > min(high, 1) - _ROUNDING:
            return 0.0
        if budget <= low:
            return MAX_PRICE
        right = bisect_left(self.budgets, budget)
        share = (budget - self.budgets[right - 1]) / (self.budgets[right] - self.budgets[right - 1])
        log_price = (1 - share) * self.log_prices[right - 1] + share * self.log_prices[right]
        return array("f", [math.exp(log_price)])[0]  # rounded as a stored price is


def _graph_prices(dials: Tensor, budget: Tensor) -> Tensor:
    """`_Reading.price` for dials [layers, 2, points], with no branch. Out of reach is an end."""
    budgets, log_prices = dials.double().split(1, 1)
    budget = budget.double()
    # A sum over stretches, since ONNX Runtime's quantiser would round a table that is indexed.
    widths, rises = (t[..., 1:] - t[..., :-1] for t in (budgets, log_prices))
    shares = ((budget - budgets[..., :-1]) / widths.clamp(min=1e-12)).clamp(0, 1)
    prices: Tensor = (log_prices[..., :1] + (shares * rises).sum(-1, True)).exp().float()
    prices = prices.where(budget > budgets[..., :1], MAX_PRICE)
    return prices.where(budget <= budgets[..., -1:].clamp(max=1) - _ROUNDING, 0).flatten()


def set_compute(model: nn.Module, compute: float) -> None:
    """Turn a calibrated model's dial to a budget from 0 to 1: the default for all its callers.

    At 1 every expert runs. See `calibrate` for an example.
    """
    budget = checks.number("compute", compute, 0, 1)
    prices = {layer: reading.price(budget) for layer, reading in _read(model).items()}
    for layer, price in prices.items():
        assert layer.auction is not None
        layer.auction.price.fill_(price)


def budget(model: nn.Module, compute: float | Tensor) -> AbstractContextManager[None]:
    """Run a calibrated model at another budget, in this thread or asyncio task alone.

    Each answer is the one that `set_compute` would give. Blocks nest, and nothing recompiles. In
    a `forward` that is exported, a scalar tensor makes the budget an input of the graph.

    - Samples lie along the first dimension of a layer's items, unless a bound mask or one of
      torch's transformer layers says otherwise. A sample may fill several rows, as beams do. A
      routed layer inside another's expert takes only one budget for all samples.
    - New asyncio tasks and `asyncio.to_thread` inherit the budget. A new thread does not.
    - It checks the weights only now and then, so it notices a change a moment after `set_compute`
      would.
    - A checkpointed pass with gradients raises, since its second run would lie outside the block. A
      controller doesn't count the passes inside a block.

    Args:
        model: A calibrated model.
        compute: A budget from 0 to 1, or a tensor [batch] with one for each sample.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> from bidroute import calibrate, track
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), BiddingRouter(16, 8))
        >>> calibrate(model, [torch.randn(4096, 16)])
        >>> with budget(model, torch.tensor([0.25, 0.75])), track(model) as usage:
        ...     _ = model(torch.randn(2, 4096, 16))
        >>> usage.layers[""].won.sum(-1).float().mean(1).round()
        tensor([2., 6.])
    """
    modules = modules_in(model) if isinstance(model, nn.Module) else []
    if is_exporting():
        return _in_the_graph(model, compute)
    readings = _recent(modules)
    if readings is None:
        readings = _read(model)
        for layer, reading in readings.items():
            layer.auction.reading = reading  # type: ignore[union-attr]
    if not isinstance(compute, Tensor) or compute.ndim == 0:
        value = compute.item() if isinstance(compute, Tensor) else compute
        value = checks.number("compute", value, 0, 1)
        return at_prices({layer.context: each.price(value) for layer, each in readings.items()})

    if compute.ndim > 1 or len(compute) == 0:
        raise ValueError(f"compute must hold one budget a sample, got shape {list(compute.shape)}")
    if nested_layers(m for m in modules if isinstance(m, MixtureOfExperts)) & readings.keys():
        raise ValueError(
            "A routed layer inside another's expert cannot tell which sample an item is from. "
            "Pass one number, and run each budget's samples as a batch of their own."
        )
    values = [checks.number("compute", value, 0, 1) for value in compute.tolist()]
    layouts = _layouts(modules)
    return at_prices(
        {
            layer.context: SamplePrices([each.price(value) for value in values], layouts.get(layer))
            for layer, each in readings.items()
        }
    )


def dial_of(model: nn.Module) -> tuple[float, float, float]:
    """The lowest budget, the one that the stored price stands for, and the highest."""
    auction = next(iter(priced_market(model).auctions.values()))
    budgets, log_prices = auction.dial.cpu()
    present = float(Curve(log_prices, budgets).compute(auction.price.log().cpu()))
    low, high = float(budgets[0]), min(round(float(budgets[-1]), 5), 1.0)
    return low, min(max(round(present, 3) if auction.price > 0 else high, low), high), high


def _in_the_graph(model: nn.Module, compute: float | Tensor) -> AbstractContextManager[None]:
    """`budget` during an export, where the dials are read as the graph runs."""
    if not isinstance(compute, Tensor):
        compute = torch.tensor(checks.number("compute", compute, 0, 1), dtype=torch.float64)
    if compute.ndim:
        raise ValueError(
            f"An exported graph takes one budget for the batch, got shape {list(compute.shape)}. "
            "Pass a tensor with no dimensions."
        )
    auctions = {layer: layer.auction for layer in routed_layers(model).values() if layer.auction}
    if not auctions:
        priced_market(model)  # which says why there is no dial
    flags = [auction.calibrated for auction in auctions.values()]
    if states := beforehand(lambda flags: [flag.item() for flag in flags], flags):
        _check_calibrated(states, changed=lambda: False)
    prices = _graph_prices(torch.stack([auction.dial for auction in auctions.values()]), compute)
    return at_prices({layer.context: prices[index] for index, layer in enumerate(auctions)})


def _layouts(modules: list[nn.Module]) -> dict[nn.Module, bool | None]:
    """Whether a layer's items are batch first, where its mask or one of torch's layers says."""
    layouts: dict[nn.Module, bool | None] = {}
    for module in modules:
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            layouts |= dict.fromkeys(modules_in(module), module.self_attn.batch_first)
        elif isinstance(module, RoutedLayer) and module.context.bound_mask is not None:
            layouts.setdefault(module, module.context.bound_mask.batch_first)
    return layouts


def _recent(modules: list[nn.Module]) -> dict[RoutedLayer, _Reading] | None:
    """The readings that an earlier `budget` left, if they all still count."""
    now, readings = time.time(), {}
    for layer in modules:
        if isinstance(layer, RoutedLayer) and (auction := layer.auction) is not None:
            if auction.reading is None or auction.reading.expires < now:
                return None
            readings[layer] = auction.reading
    return readings or None


@torch.no_grad()
def _read(model: nn.Module) -> dict[RoutedLayer, _Reading]:
    """Each priced layer's dial, if it holds for the weights as they are."""
    start, market = time.thread_time(), priced_market(model)
    states = [auction.calibrated.item() for auction in market.auctions.values()]
    _check_calibrated(states, lambda: outgrown(model))
    warn_of_float_experts(model)
    expires = time.time() + _PATIENCE * (time.thread_time() - start)
    all_priced = len(market.auctions) == len(market.layers)
    return {
        layer: _Reading(*auction.dial.tolist(), all_priced, expires)  # type: ignore[call-arg]
        for layer, auction in market.auctions.items()
    }


def _check_calibrated(states: list[float], changed: Callable[[], bool]) -> None:
    # An average of calibrated and outdated weights is outdated, and 16 bits may round it.
    if min(states) < 0.99 or changed():
        cause = (
            "isn't calibrated"
            if 0 in states
            else "has trained since it was calibrated, or its costs or weights have changed"
        )
        raise RuntimeError(f"The model {cause}. Call bidroute.calibrate(model, batches) first.")
