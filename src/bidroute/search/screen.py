"""Finds, before anything is fitted, where a route can save time at the user's batch shape.

Unfitted bids choose badly, but take as long as fitted ones.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from bidroute._utils.batches import Forward
from bidroute._utils.progress import silence
from bidroute.pricing.calibration import find_price
from bidroute.pricing.market import Market
from bidroute.routes.mlp.route import NUM_EXPERTS, replace_layers
from bidroute.routes.mlp.stacked import ConvertedLayer, unfuse
from bidroute.routes.mlp.stock import linear_names
from bidroute.routes.route import Task
from bidroute.routes.tokens.route import add_auctions
from bidroute.search.races import Span, savings

_SECONDS = 1.0


def screen(
    route: str, task: Task, stock: nn.Module, serve: Forward, batches: list[Any], mask: str | None
) -> dict[str, float]:
    """The share of the stock model's time that each stack or MLP saves at the task's budget."""
    model, sample = task.model, task.batches.sample(2)
    spans: dict[str, Span] = {}
    with ExitStack() as undo, silence():
        unfuse(model, undo)
        if route == "tokens":
            for name, layers in add_auctions(task, None, mask, undo).items():
                names = {module: name for name, module in model.named_modules()}
                spans[name] = [names[layers[0].block.module]], names[layers[-1].block.module]
        else:
            replace_layers(model, task.run, sample, None, NUM_EXPERTS, task.target, mask, undo)
            for name, layer in model.named_modules():
                if isinstance(layer, ConvertedLayer):
                    spans[name] = linear_names(name, layer.record()["ups"])[:-1], name
        price = find_price(model, sample, task.forward, task.target)
        with torch.no_grad(), Market(model).at(price):
            return savings((stock, model), serve, batches, spans, _SECONDS)
