"""`speed_up`: try each runtime and route, and keep the fastest setting that is good enough."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import check_trainable, evaluating
from bidroute.core.layer import RoutedLayer
from bidroute.experts.int8 import on_the_interface
from bidroute.routes.registry import Names, routes_named
from bidroute.runtimes.served import served_in
from bidroute.search.conclusion import conclude
from bidroute.search.judge import Metric
from bidroute.search.plan import Clock, OutOfTime
from bidroute.search.report import Comparison
from bidroute.search.search import Search
from bidroute.search.trial import checked_runtimes, checked_trial

TIME_LIMIT = 840.0
# Depth comes first, since it is the quickest to rule out.
ROUTES = "depth", "tokens", "experts", "both", ("tokens", "depth")
_MOST_BATCHES = 400
_UNCHANGED: WeakKeyDictionary[nn.Module, Comparison] = WeakKeyDictionary()


def speed_up(
    model: nn.Module,
    batches: Iterable[Any],
    max_loss: float = 0.01,
    *,
    metric: Metric | None = None,
    kind: str = "auto",
    time_limit: float = TIME_LIMIT,
    routes: Sequence[Names] = ROUTES,
    forward: Forward = call,
    serve: Forward | None = None,
    answer: Forward | None = None,
    runtime: str | Sequence[str] = "auto",
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Leave a trained `model` at the fastest setting that loses at most `max_loss`, and return it.

    A setting is a runtime, such as int8, with or without routes at some budget. It holds some
    batches out, measures each runtime, fits each route that can save time in the fastest, and
    measures several budgets. It prints that table, which `report` returns. If no setting is good
    enough and 1.1× as fast, the model stays as it is, and so it does after an error or Ctrl-C. No
    weight of the model changes.

    Each tensor of the output must pass by itself, and integers count as lost wherever they change.
    Losses, caches, attention maps and lists of hidden states are not judged. To have scores ranked
    for a model without `input_ids`, return `{"scores": scores, "queries": one_id_for_each}`.

    Args:
        model: Any module with MLPs made of linear layers, with stacks of attention blocks, or with
            the experts of a published MoE model.
        batches: At least two, of the shape and kind that you serve: tensors, tuples of positional
            arguments or dicts of keyword arguments. A few hundred samples are enough.
        max_loss: The share of the task's quality that may be lost.
        metric: `metric(model)` gives the quality, where higher is better. Without it, the loss is
            estimated from the stock model's outputs.
        kind: What `logits`, or else the first tensor, holds: `"classes"`, `"labels"`, `"spans"`,
            `"scores"`, `"embeddings"`, `"text"` or `"generated"`. `"auto"` knows transformers'
            outputs. Any other tensor must pass as every kind that it could be.
        time_limit: Seconds. Fitting shrinks to suit them, and then the best setting so far stands.
        routes: What to try. Each is a route, or a set of them, as `convert` takes it. By default,
            one of transformers' MoE models gets `"gates"` too.
        forward: `forward(model, batch)` runs any other kind of batch, or picks what must be kept.
        serve: `serve(model, batch)` is the call to time, if it is another, such as `generate`.
        answer: `answer(model, batch)` gives what to judge, if you go on from the output of
            `forward`, as by cutting or rounding it. It needs no gradients.
        runtime: What to try: one of the names that `set_runtime` takes, or a list of them. `"auto"`
            is all that the device and the installed extras allow.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> model = speed_up(model, torch.randn(6, 200, 16).unbind(), runtime="torch")
        >>> list(model.state_dict())  # It is too small to gain anything.
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    clock = Clock(checks.number("time_limit", time_limit))
    trial = checked_trial(forward, serve, answer, kind, metric, mask)
    runtimes = checked_runtimes(runtime, trial)
    check_request(model, max_loss, routes)
    data = Batches(batches, _MOST_BATCHES)
    if len(data) < 2:
        raise ValueError("speed_up needs at least 2 batches, one to fit on and one to judge on.")

    if routes is ROUTES and any(map(on_the_interface, model.modules())):
        routes = "gates", *routes
    with evaluating(model.modules()):
        search = Search(model, data, trial, max_loss, clock, list(map(routes_named, routes)))
        with suppress(OutOfTime):
            search.run(runtimes)
    if not conclude(search):
        _UNCHANGED[model] = search.bench.table
    return model


def report(model: nn.Module) -> Comparison:
    """What `speed_up` measured: each setting, the `chosen` one, and where its `gains` come from.

    It is saved and loaded with the model, unless `speed_up` left that unchanged.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> model = speed_up(model, torch.randn(6, 200, 16).unbind(), runtime="torch")
        >>> chosen = report(model).chosen
        >>> chosen.runtime, chosen.routes, chosen.speed_up
        ('torch', (), 1)
    """
    inner = model if isinstance(model, nn.Module) else getattr(model, "model", None)  # a pipeline's
    if not isinstance(inner, nn.Module):
        raise TypeError(f"model must be an nn.Module or a pipeline, got {type(model).__name__}")
    for served in served_in(inner).values():
        if served.report is not None:
            return Comparison.from_record(served.report)
    if inner not in _UNCHANGED:
        raise ValueError(
            f"This {type(inner).__name__} has no report, which only speed_up makes. "
            "bidroute.compare measures a converted model."
        )
    return _UNCHANGED[inner]


def check_request(model: nn.Module, max_loss: float, routes: Sequence[Names]) -> None:
    """Raise unless `speed_up` can start on these."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, got {type(model).__name__}. bidroute.hf.speed_up takes "
            "a pipeline."
        )
    if any(isinstance(module, RoutedLayer) for module in model.modules()):
        raise ValueError(
            "The model has routed layers already. bidroute.compare measures its budgets, and "
            "bidroute.set_compute chooses one."
        )
    if served_in(model):
        raise ValueError(
            "The model has a runtime already. bidroute.compare measures it, and "
            "speed_up(bidroute.stock_model(model), ...) starts anew."
        )
    check_trainable(model)
    if checks.number("max_loss", max_loss) >= 1:
        raise ValueError(f"max_loss is a share below 1, such as 0.01 for 1%, got {max_loss!r}")
    if isinstance(routes, str) or not routes:
        raise TypeError(f'routes must be a list, such as ["tokens"], got {routes!r}')
    for route in routes:
        routes_named(route, "routes")
