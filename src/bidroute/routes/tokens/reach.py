"""Finds how far a token should reach for its partner."""

from functools import partial
from typing import Any

import torch

from bidroute._utils.progress import progress
from bidroute.pricing.calibration import find_price
from bidroute.pricing.market import Market
from bidroute.routes.losses import distances
from bidroute.routes.task import Task
from bidroute.routes.tokens.layer import TokenAuction

# Among the tokens that are left; 0 is any distance. Each is tried while the last one was better.
_IN_ORDER, _CAUSAL = (3, 15, 0), (1, 3)


@torch.no_grad()
def fit_reach(task: Task, layers: list[TokenAuction], sample: list[Any]) -> float:
    """Keep the reach at which the output stays closest. Returns the price for the task's budget."""
    model = task.model
    ordered = [layer for layer in layers if layer.block.convention.roles is not None]
    if not ordered:
        return find_price(model, sample, task.forward, task.target)
    expected = [task.expected(batch) for batch in sample]

    def choose(option: int) -> None:
        for layer in ordered:
            causal = layer.block.convention.causal
            reach = _CAUSAL[min(option, len(_CAUSAL) - 1)] if causal else _IN_ORDER[option]
            layer.spacing = layer.spacing._replace(reach=reach)

    found: list[tuple[float, int, float]] = []
    count = max(len(_CAUSAL if each.block.convention.causal else _IN_ORDER) for each in ordered)
    for option in progress(range(count), count, "finding the reach"):
        choose(option)
        price = find_price(model, sample, task.forward, task.target)
        with Market(model).at(price):
            pairs = zip(sample, expected, strict=True)
            apart = [distances(task.loss, model, partial(task.run, b), e) for b, e in pairs]
        found.append((torch.cat(apart).sqrt().mean().item(), option, price))
        if found[-1] != min(found):
            break
    _, best, price = min(found)
    choose(best)
    return price
