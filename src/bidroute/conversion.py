"""`convert`: puts any set of routes into a model, under one price."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.passes import own_precision
from bidroute._utils.probes import check_trainable, copy_sharing
from bidroute._utils.progress import say
from bidroute.pricing.calibration import CALIBRATION_BATCHES, find_dial, find_price, floor_of
from bidroute.pricing.dial import set_compute
from bidroute.pricing.market import Market
from bidroute.routes.exchange import equate, find_rate
from bidroute.routes.fit import check_tunable
from bidroute.routes.losses import DISTANCES
from bidroute.routes.registry import Names, routes_named
from bidroute.routes.route import NothingToConvert, Route, host_of
from bidroute.routes.task import NUM_EXPERTS, Task
from bidroute.search.review import reviewer

# One batch in so many is held out, up to so many.
_HOLDS_OUT_FROM, _MOST_HELD = 10, 16


def convert(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    route: Names = "experts",
    steps: int = 200,
    tune_steps: int = 0,
    tune_lr: float = 1e-4,
    layers: Sequence[str] | None = None,
    num_experts: int = NUM_EXPERTS,
    loss: str = "auto",
    forward: Forward = call,
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Let the MLPs of a trained `model` bid as experts, or its tokens bid to stay. Returns `model`.

    It works in place and needs no labels. The result is calibrated, with its dial at
    `target_compute`. Of 10 or more batches it holds a few out, and says what it loses and gains on
    those. After an error or Ctrl-C the model is as it was.

    With the route `"experts"`, an MLP that changes the width is taken for a head and left alone,
    unless the model has no other or `layers` names it. An MLP saves no time while its dropout is
    on, or while it has a hook, an unmerged adapter, or quantised or offloaded weights.

    Args:
        model: Any module with MLPs made of linear layers, or with stacks of attention blocks.
        batches: A few thousand samples, in tensors, tuples of positional arguments or dicts of
            keyword arguments. They are shuffled, and repeated as needed.
        target_compute: The budget to fit for.
        route: `"experts"` splits the MLPs. `"tokens"` runs whole blocks on fewer tokens. `"depth"`
            lets samples skip the last blocks. `"gates"` prices a published MoE model's experts. A
            list of routes shares one price, and a later one is kept if it brings the output
            closer. `"both"` is `["tokens", "experts"]`.
        steps: How many batches to fit the bids on. Tokens' bids stop earlier, at 12,000 tokens.
        tune_steps: How many more to also tune the experts or blocks on, which helps at low
            budgets. With none, compute 1 gives the original's outputs.
        tune_lr: The peak learning rate of that tuning.
        layers: Names or `*` patterns of the modules to convert within. By default, all.
        num_experts: About how many experts to cut each layer into.
        loss: `"kl"`, `"mse"` or `"auto"`, as in `fit_bids`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Examples:
        >>> import torch
        >>> from bidroute import set_compute
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> x = torch.randn(100, 16)
        >>> before = model(x)
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> set_compute(model, 1.0)
        >>> torch.allclose(model(x), before, atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_trainable(model)
    target = checks.number("target_compute", target_compute, 0, 1)
    checks.whole("steps", steps, 2)
    checks.whole("tune_steps", tune_steps, 0)
    checks.whole("num_experts", num_experts)
    checks.number("tune_lr", tune_lr)
    checks.choice("loss", loss, DISTANCES)
    routes = routes_named(route)
    data = Batches(batches, max(steps + tune_steps, CALIBRATION_BATCHES))
    held: list[Any] = []
    if len(data) >= _HOLDS_OUT_FROM:
        data, held = data.holding_out(min(len(data) // _HOLDS_OUT_FROM, _MOST_HELD))
    options = steps, mask, layers, num_experts, tune_steps, tune_lr
    task = Task(model, data, forward, loss, target, *options)

    with ExitStack() as undo, own_precision():
        task = task._replace(teacher=_teacher(model, undo) if tune_steps else None)
        review = reviewer(task, held)
        sample = _fit_routes(task, routes, undo)
        find_dial(model, sample, forward, target=target)
        set_compute(model, target)
        review()
        undo.pop_all()
    return model


def _fit_routes(task: Task, routes: Sequence[Route], undo: ExitStack) -> list[Any]:
    """Fit each route alone, and install those that help. Returns batches to find prices on."""
    model, (leader, *others) = task.model, routes
    layers = leader.find(task)
    if task.tune_steps:
        check_tunable(p for name in layers for p in host_of(model, name).parameters())
    with ExitStack() as alone:
        leader.install(model, layers, alone)
        sample = leader.sample(task)
        if not others:
            _check_floor(task, sample)
        leader.fit(task, layers)
        if others:
            _set_price(task, sample)

    fitted = {}
    for route in others:
        # The budget at which this route alone would save as much.
        budget = max(1 - (1 - task.target) / route.share, 0.2)
        own = task._replace(target=budget, tune_steps=0)
        try:
            fitted[route] = route.find(own)
        except NothingToConvert as error:
            say(f"Left out {route.name}. {error}")
            continue
        with ExitStack() as alone:
            route.install(model, fitted[route], alone)
            route.fit(own, fitted[route])
            _set_price(own, sample)

    leader.install(model, layers, undo)
    for route, added in fitted.items():
        with ExitStack() as trial:
            route.install(model, added, trial)
            equate(model, layers, added)
            if find_rate(task, added, sample):
                undo.enter_context(trial.pop_all())
            else:
                say(f"Left out {route.name}: it keeps the output no closer.")
    if task.tune_steps:
        _set_price(task, sample)
        leader.tune(task, layers)
    return sample


def _set_price(task: Task, sample: list[Any]) -> None:
    price = find_price(task.model, sample[::3], task.forward, task.target)
    Market(task.model).price = torch.tensor(price)


def _check_floor(task: Task, sample: list[Any]) -> None:
    """Raise before fitting if the budget is far below what the highest price leaves."""
    if task.target < 0.9 * (floor := floor_of(task.model, sample[:4], task.forward)):
        raise ValueError(
            f"target_compute={task.target:g} is out of reach: at any price, this route leaves "
            f'{floor:.2g}. Ask for more, or add another route, as route="both" does.'
        )


def _teacher(model: nn.Module, undo: ExitStack) -> nn.Module:
    """A copy with weights of its own, which closing `undo` gives back to the model."""
    copies = {p: nn.Parameter(p.detach().clone(), requires_grad=False) for p in model.parameters()}
    for weight, original in copies.items():
        undo.callback(weight.detach().copy_, original)
    return copy_sharing(model, cast(dict[Tensor, Tensor], copies))
