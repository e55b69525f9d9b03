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
_UNORDERED, _ORDERED, _CAUSAL = (0, 15), (3, 15, 0), (1, 3)


@torch.no_grad()
def fit_reach(task: Task, layers: list[TokenAuction], sample: list[Any]) -> float:
    """Keep the reach at which the output stays closest. Returns the price for the task's budget."""
    model, options = task.model, {layer: _reaches(layer) for layer in layers}
    if (count := max(map(len, options.values()))) == 1:
        return find_price(model, sample, task.forward, task.target)
    expected = [task.expected(batch) for batch in sample]

    def choose(option: int) -> None:
        for layer, own in options.items():
            layer.spacing = layer.spacing._replace(reach=own[min(option, len(own) - 1)])

    found: list[tuple[float, int, float]] = []
    for option in progress(range(count), count, "choosing how far tokens merge"):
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


def _reaches(layer: TokenAuction) -> tuple[int, ...]:
    convention = layer.block.convention
    if convention.roles is not None:
        return _CAUSAL if convention.causal else _ORDERED
    return _UNORDERED if layer.length > 4 * _UNORDERED[1] else (0,)
