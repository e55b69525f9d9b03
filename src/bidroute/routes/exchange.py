"""Puts any set of routes under one price.

Each route's bids were fitted on a scale of its own, so there is a rate of exchange between them.
It is kept in the auctions' `boost`, a log-factor on their bids.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from bidroute._utils.progress import progress
from bidroute.pricing.calibration import find_price
from bidroute.pricing.market import Market
from bidroute.routes.losses import distances
from bidroute.routes.route import Layers
from bidroute.routes.task import Task

# Logs of factors on a route's bids. At the ends it gives all it can first, or last.
_FIRST, _LAST = -25.0, 25.0
_RATES = _LAST, 3.0, 1.5, 0.0, -1.5, -3.0, _FIRST
# Another route takes more time for its FLOPs, so it must bring the distance below this share.
_WORTHWHILE = 0.97
_ROUNDING = 1e-6  # Differences below this share of the worst distance mean nothing.


def equate(model: nn.Module, leader: Layers, layers: Layers) -> None:
    """Make the stored prices of two routes one. A route at price 0 never loses."""
    market = Market(model)
    firsts = (next(iter(each.values())) for each in (leader, layers))
    theirs, ours = (layer.auction.price.item() / market.rates[layer] for layer in firsts)
    _boost(layers, math.log(theirs / ours) if theirs * ours else _FIRST if ours else _LAST)


@torch.no_grad()
def find_rate(task: Task, layers: Layers, sample: list[Any]) -> bool:
    """Move the rate of `layers` to where the output stays closest. Returns whether they help."""
    model, market = task.model, Market(task.model)
    expected = [task.expected(batch) for batch in sample]

    def distance(log_rate: float) -> float:
        _boost(layers, log_rate)
        with market.at(find_price(model, sample, task.forward, task.target)):
            apart = [
                distances(task.loss, model, partial(task.run, batch), each)
                for batch, each in zip(sample, expected, strict=True)
            ]
        _boost(layers, -log_rate)
        return torch.cat(apart).mean().item()

    found = {rate: distance(rate) for rate in progress(_RATES, len(_RATES), "mixing routes")}
    best = min(found, key=found.__getitem__)
    _boost(layers, best)
    return found[best] + _ROUNDING * max(found.values()) < _WORTHWHILE * found[_LAST]


def _boost(layers: Layers, log_factor: float) -> None:
    for layer in layers.values():
        layer.auction.boost.add_(log_factor)
