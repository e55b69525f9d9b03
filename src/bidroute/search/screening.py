"""Finds out whether a route can save time, before any is spent on fitting it."""

from contextlib import ExitStack

import torch
from torch import nn

from bidroute._utils.progress import say
from bidroute.pricing.calibration import find_price
from bidroute.pricing.market import Market
from bidroute.routes.route import Layers, NothingToConvert, Route
from bidroute.routes.task import Task
from bidroute.runtimes.served import fitting_in
from bidroute.search.bench import Bench
from bidroute.search.races import savings

WORTHWHILE = 1.1
# What would be a good outcome, at which a route must save time to be tried at all.
_HOPEFUL = 0.3
# A route inside blocks has its own auction and kernel to pay for.
_OVERHEAD = 1.15
_SECONDS = 1.0


def useful_layers(bench: Bench, runtime: str, route: Route, task: Task, rival: float) -> Layers:
    """The route's layers that can save time in `runtime`, which is that of the bench's pacer.

    Unfitted bids choose badly, but take as long as fitted ones. `rival` is what an earlier route
    has gained. After such a one, a route must gain at its usual budget, and not at a hopeful one.
    """
    model, (pacer, known) = task.model, bench.pacer
    rivalled = rival > WORTHWHILE
    hope = task.target if rivalled else _HOPEFUL
    if route.share < 1 and pacer is not bench.stock:
        # Even finding such a route's layers takes long, and they keep a runtime from fusing blocks.
        full, saved_share = (
            known / (_OVERHEAD * _unfused(bench, model, runtime)),
            route.share * (1 - hope),
        )
        # It must beat a rival, or else add to that one with half of the loss.
        _check(full / min((1 - saved_share) * max(rival, 1), 1 - saved_share / 2), hope)
    layers = route.find(task)
    parts = route.parts(layers)
    with ExitStack() as undo, torch.no_grad():
        route.install(model, layers, undo)
        undo.enter_context(fitting_in(model, runtime))
        market = Market(model)
        hope *= market.reach[1]
        spans = {name: part[:2] for name, part in parts.items()}
        with market.at(find_price(model, task.batches.sample(2), task.forward, hope)):
            saved = savings((pacer, model), bench.trial.serve, bench.timed, spans, _SECONDS)
    useful = [name for name, share in saved.items() if share > 0]
    _check(1 / max(1 - sum(saved[name] for name in useful), 0.01), hope)
    if dense := [name for name in saved if name not in useful]:
        say(f"These gain no time, and stay dense: {', '.join(dense)}")
    kept = {layer for name in useful for layer in parts[name].layers}
    return {name: layer for name, layer in layers.items() if name in kept}


@torch.no_grad()
def _unfused(bench: Bench, model: nn.Module, runtime: str) -> float:
    """The milliseconds of `model` if each linear layer has to run by itself, as a hook makes it."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                undo.enter_context(module.register_forward_pre_hook(lambda *_: None))
        undo.enter_context(fitting_in(model, runtime))
        bench.trial.serve(model, bench.timed[0])
        return bench.milliseconds(model)


def _check(gain: float, compute: float) -> None:
    if gain < WORTHWHILE:
        raise NothingToConvert(
            f"even at compute {compute:.2g} the model would be only {gain:.2f}× as fast as without"
        )
