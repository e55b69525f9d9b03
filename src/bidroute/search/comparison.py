"""`compare`: a routed model at several budgets, beside the stock one."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import copy_sharing, evaluating
from bidroute.pricing import budget, set_compute
from bidroute.pricing.dial import dial_of
from bidroute.pricing.market import priced_market
from bidroute.routes.registry import route_of
from bidroute.routes.saved import has_stock_form, stock_model
from bidroute.runtimes import RUNTIMES
from bidroute.runtimes.runtime import Calls
from bidroute.search.bench import Bench, Trial, resolved
from bidroute.search.judge import Metric
from bidroute.search.measures import KINDS
from bidroute.search.report import Comparison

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
    runtime: str = "torch",
    mask: str | None = "attention_mask",
    stock: nn.Module | None = None,
    max_batches: int = 64,
) -> Comparison:
    """Measure a calibrated model's quality, FLOPs and time at several budgets.

    Print the result for a table, or call its `plot`. The dial ends where it was.

    Args:
        model: A model with a dial, as `speed_up` and `convert` leave it.
        batches: Batches of the shape that you serve, which the model was not fitted on.
        budgets: By default the present one, 1, and those of 0.25, 0.5 and 0.75 that it can reach.
        metric: As in `speed_up`, and so are the arguments from `kind` to `mask`.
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
    trial = checked_trial(forward, serve, answer, kind, metric, runtime, mask)
    market = priced_market(model)
    sample = Batches(batches, checks.whole("max_batches", max_batches)).sample(max_batches)
    low, present, high = dial_of(model)
    if budgets is None:
        others = [each for each in (*_BUDGETS, high) if low < each <= high]
        budgets = sorted({present, *(each for each in others if abs(each - present) > 0.02)})
    for compute in budgets:
        budget(model, compute)  # which says what is wrong with it, or with the dial

    with torch.no_grad(), evaluating(model.modules()), ExitStack() as undo:
        for auction in market.auctions.values():
            undo.callback(auction.price.copy_, auction.price.clone())
        set_compute(model, high)  # A metric may run this model, whichever it is given.
        if stock is None and has_stock_form(model):
            stock = stock_model(model)
        elif stock is None:
            prices = {each.price: each.price.clone() for each in market.auctions.values()}
            stock = copy_sharing(model, prices)
        undo.enter_context(evaluating(stock.modules()))
        if metric is None:
            trial = trial._replace(kind=resolved(kind, stock, trial.answer(stock, sample[0])))
        bench = Bench(stock, sample, trial)
        at = bench.loaded(model)
        for compute in budgets:
            entrant = at(compute)
            row = bench.measure(route_of(model), model, float(compute), entrant)
            if compute == present or len(budgets) == 1:
                bench.time(row, entrant)
    return bench.table


def checked_trial(
    forward: Forward,
    serve: Forward | None,
    answer: Forward | None,
    kind: str,
    metric: Metric | None,
    runtime: str,
    mask: str | None,
) -> Trial:
    """These arguments, if they go together."""
    checks.choice("kind", kind, KINDS)
    calls = Calls(forward, serve or forward, answer or forward)
    RUNTIMES[checks.choice("runtime", runtime, RUNTIMES)].check(calls)
    for name, function in (calls._asdict() | {"metric": metric}).items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    return Trial(*calls, kind, metric, runtime, mask)
