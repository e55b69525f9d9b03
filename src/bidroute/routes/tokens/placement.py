"""Finds the blocks before which an auction saves more time than it takes."""

import math
from functools import partial

import torch

from bidroute._utils.clock import seconds
from bidroute.core.auction import MAX_PRICE
from bidroute.core.usage import track
from bidroute.pricing.calibration import find_price
from bidroute.pricing.market import Market
from bidroute.routes.task import Task
from bidroute.routes.tokens.groups import Batch
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.rounds import hold

# An auction that has to remove more of its tokens than this leaves the bids no choice.
_MOST_LOST = 0.4
# In an exported graph, an auction takes about this many times as long as in the fused kernel.
_EXPORTED = 3
_TIMINGS = 3


@torch.no_grad()
def place_auctions(task: Task, layers: list[TokenAuction], pace: float, exported: bool) -> None:
    """Set `holds` for a runtime that does `pace` FLOPs a second, at the task's budget."""
    for layer in layers:
        layer.holds = True
    sample = task.batches.sample(2)
    price = find_price(task.model, sample, task.forward, task.target)
    with Market(task.model).at(price), track(task.model) as usage:
        for batch in sample:
            task.forward(task.model, batch)
    names = {layer: name for name, layer in task.model.named_modules()}
    for stack in dict.fromkeys(layer.stack for layer in layers):
        own = sorted((layer for layer in layers if layer.stack is stack), key=lambda m: m.index)
        found = [usage.layers[names[layer]] for layer in own]
        counts = [found[0].items, *(int(each.won.sum()) for each in found)]
        tokens = [count / len(sample) for count in counts]
        samples = max(round(tokens[0] / own[0].length), 1)
        slowness = _EXPORTED if exported else 1
        costs = [
            slowness * pace * _seconds(m, samples, n) for m, n in zip(own, tokens, strict=False)
        ]
        held = paying(tokens, costs, own[0].usual_costs[0])
        for index, layer in enumerate(own):
            layer.holds = index in held


def paying(tokens: list[float], costs: list[float], each: float) -> list[int]:
    """The blocks that keep their auctions. The losers of any other leave at the next one.

    Args:
        tokens: How many come to the first block, and how many each block runs on.
        costs: Of each block's auction.
        each: What a block costs for a token.

    Examples:
        >>> paying([100, 99, 80, 79, 60, 59], [5] * 5, each=1)
        [1, 3]
    """
    held = list(range(len(costs)))

    def surplus(place: int) -> float:
        came = tokens[held[place - 1] + 1] if place else tokens[0]
        following = held[place + 1] if place + 1 < len(held) else len(costs)
        if following < len(costs) and tokens[following + 1] < (1 - _MOST_LOST) * came:
            return math.inf
        block = held[place]
        return (came - tokens[block + 1]) * (following - block) * each - costs[block]

    while len(held) > 1 and surplus(worst := min(range(len(held)), key=surplus)) < 0:
        del held[worst]
    return held


def _seconds(layer: TokenAuction, samples: int, tokens: float) -> float:
    """What its auction takes for so many tokens in all."""
    x = torch.randn(samples, max(round(tokens / samples), 4), layer.dim, device=layer.device)
    run = partial(
        hold, layer.rules, layer.auction, MAX_PRICE, Batch.of(x).groups[0], reported=False
    )
    return min(seconds(run, x, [x.device]) for _ in range(_TIMINGS))
