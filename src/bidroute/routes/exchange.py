"""Puts tokens and experts under one price.

Each kind of bid was fitted on a scale of its own, so the rate between the two is found by trial.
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
from bidroute.routes.route import Task
from bidroute.routes.tokens.layer import TokenAuction

# Logs of factors on the tokens' bids. At the ends, one kind gives all that it can before the other.
_TOKENS_ALONE, _EXPERTS_ALONE = -25.0, 25.0
_MIXES = (-3.0, -1.5, 0.0, 1.5, 3.0)
# Experts take more time for their FLOPs, so they must bring the distance below this share.
_WORTHWHILE = 0.97


def expert_budget(target: float) -> float:
    """The budget at which MLPs alone would meet `target`: they are about two thirds of a block."""
    return max(1 - 1.5 * (1 - target), 0.2)


@torch.no_grad()
def mix(task: Task, layers: list[TokenAuction], sample: list[Any], token_price: float) -> bool:
    """Set the rate that keeps the output closest, and say whether the experts help at all.

    The experts' stored price is that of their own budget, and `token_price` is a token auction's
    at the target.
    """
    model, market = task.model, Market(task.model)
    with market.at(0):
        expected = [task.run(batch) for batch in sample]
    parity = _parity(market, layers, token_price) or 0
    levels = [layer.log_level.clone() for layer in layers]

    def set_rate(log_rate: float) -> None:
        for layer, level in zip(layers, levels, strict=True):
            layer.log_level.copy_(level + log_rate)

    def distance(log_rate: float) -> float:
        set_rate(parity + log_rate)
        with market.at(find_price(model, sample, task.forward, task.target)):
            apart = [
                distances(task.loss, model, partial(task.run, batch), each)
                for batch, each in zip(sample, expected, strict=True)
            ]
        return torch.cat(apart).mean().item()

    rates = _TOKENS_ALONE, *_MIXES, _EXPERTS_ALONE
    found = {
        rate: distance(rate) for rate in progress(rates, len(rates), "mixing tokens and experts")
    }
    best = min(found, key=found.__getitem__)
    helps = found[best] < _WORTHWHILE * found[_TOKENS_ALONE]
    set_rate(parity + best if helps else 0)
    return helps


@torch.no_grad()
def equate(model: nn.Module, layers: list[TokenAuction], token_price: float) -> None:
    """Make `token_price` and the experts' stored price one. A kind at price 0 never loses."""
    parity = _parity(Market(model), layers, token_price)
    alone = _TOKENS_ALONE if token_price else _EXPERTS_ALONE
    for layer in layers:
        layer.log_level.add_(alone if parity is None else parity)


def _parity(market: Market, layers: list[TokenAuction], token_price: float) -> float | None:
    experts = next(layer for layer in market.auctions if not isinstance(layer, TokenAuction))
    price = market.auctions[experts].price.item() / market.rates[experts]
    return math.log(price * market.rates[layers[0]] / token_price) if price * token_price else None
