"""`compare`: a routed model at several budgets, beside the stock one."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.passes import own_precision
from bidroute._utils.probes import copy_sharing, evaluating
from bidroute.pricing import budget, set_compute
from bidroute.pricing.dial import dial_of
from bidroute.pricing.market import priced_market
from bidroute.routes.registry import route_of
from bidroute.routes.saved import auctions, has_stock_form, stock_model
from bidroute.runtimes import Runtime
from bidroute.runtimes.served import obstacle, scope_of, serve_in, served_in
from bidroute.search.bench import Bench
from bidroute.search.judge import Metric
from bidroute.search.report import UNROUTED, Comparison
from bidroute.search.trial import checked_runtimes, checked_trial, resolved

_BUDGETS = (0.25, 0.5, 0.75)


def compare(
    model: nn.Module,
    batches: Iterable[Any],
    budgets: Sequence[float] | None = None,
    *,
    metric: Metric | None = None,
    kind: str = "auto",
    forward: Forward = call,
    serve: Forward | None = None,
    answer: Forward | None = None,
    runtime: str | None = None,
    mask: str | None = "attention_mask",
    stock: nn.Module | None = None,
    max_batches: int = 64,
) -> Comparison:
    """Measure a model's quality, FLOPs and time at several budgets.

    Print the result for a table, or call its `plot`. The dial ends where it was.

    Args:
        model: A model with a dial or a runtime, as `speed_up` and `convert` leave it.
        batches: Batches of the shape that you serve, which the model was not fitted on.
        budgets: By default the present one, 1, and those of 0.25, 0.5 and 0.75 that it can reach.
        metric: As in `speed_up`, and so are the arguments from `kind` to `answer`, and `mask`.
        runtime: By default the model's own. The stock model always runs in its own precision.
        stock: The model to compare with. By default it is rebuilt from `model`, with any tuned
            weights. A model that has no stock form is compared with itself at its highest budget.
        max_batches: How many batches to run. They are drawn evenly from all.

    Examples:
        >>> from bidroute import convert
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> table = compare(model, [torch.randn(64, 16)], [0.5, 1], kind="scores")
        >>> [(row.route, row.compute, row.loss > 1e-6) for row in table.rows]
        [('stock', None, False), ('experts', 0.5, True), ('experts', 1.0, False)]
    """
    trial = checked_trial(forward, serve, answer, kind, metric, mask)
    served = list(served_in(model).values()) if isinstance(model, nn.Module) else []
    own = served[0].runtime if served else Runtime.name
    (runtime,) = checked_runtimes([own if runtime is None else runtime], trial)
    unrouted = bool(served) and not budgets and not auctions(model)
    if not unrouted:
        budgets = _checked_budgets(model, budgets)
    if reason := obstacle(runtime, scope_of(model)):
        raise ValueError(f"This model cannot run in {runtime}: {reason}. Name another runtime.")
    sample = Batches(batches, checks.whole("max_batches", max_batches)).sample(max_batches)

    with torch.no_grad(), evaluating(model.modules()), ExitStack() as undo:
        prices = [auction.price for auction in auctions(model).values()]
        for price in prices:
            undo.callback(price.copy_, price.clone())
        if not unrouted:
            set_compute(model, dial_of(model)[2])
        with own_precision():  # A metric may run this model, whichever it is given.
            if stock is None and has_stock_form(model):
                stock = stock_model(model)
            elif stock is None:
                stock = copy_sharing(model, {price: price.clone() for price in prices})
                serve_in(stock, Runtime.name, ExitStack())
            undo.enter_context(evaluating(stock.modules()))
            if metric is None:
                trial = trial._replace(kind=resolved(kind, stock, trial.answer(stock, sample[0])))
            bench = Bench(stock, sample, trial)
        if runtime != own:
            serve_in(model, runtime, undo)
        trial.serve(model, sample[0])
        for each in served_in(model).values() if runtime != Runtime.name else ():
            if each.failure:
                raise ValueError(f"The model doesn't run in {runtime}: {each.failure}.")
        if unrouted:
            bench.measure(model, UNROUTED, 1.0, runtime)
        for compute in budgets or ():
            set_compute(model, compute)
            bench.measure(model, route_of(model), float(compute), runtime)
    return bench.table


def _checked_budgets(model: nn.Module, budgets: Sequence[float] | None) -> Sequence[float]:
    priced_market(model)
    low, present, high = dial_of(model)
    if budgets is None:
        others = [each for each in (*_BUDGETS, high) if low < each <= high]
        budgets = sorted({present, *(each for each in others if abs(each - present) > 0.02)})
    for compute in budgets:
        budget(model, compute)  # which says what is wrong with it, or with the dial
    return budgets
