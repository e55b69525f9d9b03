"""Measures a routed model beside the stock one, in the runtime that will serve it."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn

from bidroute._utils.batches import Forward
from bidroute._utils.clock import devices_of, seconds
from bidroute._utils.probes import count_flops
from bidroute._utils.progress import say
from bidroute.pricing import set_compute
from bidroute.search.answers import kind_of
from bidroute.search.judge import Judge, Loss, Metric, MetricJudge, Run
from bidroute.search.measures import OF_TOKENS
from bidroute.search.races import race
from bidroute.search.report import Comparison, Row

RUNTIMES = ("torch", "onnx", "onnx-int8")
# Seconds and pairs of calls, for a row of the table and for a row that a choice rests on.
_GLANCE, _STUDY = (1.0, 2), (5.0, 6)


class Trial(NamedTuple):
    """How a model is run, and what counts as its quality."""

    forward: Forward
    serve: Forward  # what is timed
    kind: str
    metric: Metric | None = None
    runtime: str = "torch"
    mask: str | None = "attention_mask"


class _Entrant(NamedTuple):
    """A model at one setting, in a runtime."""

    answer: Run
    serve: Run
    subject: Any  # what a metric gets


def resolved(kind: str, stock: nn.Module, output: Any) -> str:
    """The kind that `"auto"` stands for."""
    if kind == "auto" and (kind := kind_of(stock, output) or "auto") == "auto":
        say(
            "The output doesn't say what it is, so every change in it counts as a loss. If it "
            'holds "classes" or "embeddings", kind= finds more speed.'
        )
        return "scores"
    return kind


class Bench:
    """Collects rows in `table`. Use it without gradients, on models in eval mode."""

    def __init__(
        self, stock: nn.Module, batches: list[Any], trial: Trial, hopeless: float = math.inf
    ) -> None:
        self._hopeless = hopeless  # a loss that needs no exact figure
        self.stock, self.batches, self.trial = stock, batches, trial
        self._judge: Judge | MetricJudge
        if trial.metric is None:
            self._judge = judge = Judge(stock, trial.forward, batches, trial.kind, trial.mask)
            unit = "tokens" if trial.kind in OF_TOKENS else "samples"
            count = judge.rows if trial.kind in OF_TOKENS else judge.samples
            basis = f"estimated from {count:,} {unit}, as for {trial.kind}"
        else:
            own = stock if trial.runtime == "torch" else partial(trial.forward, stock)
            self._judge = MetricJudge(trial.metric, own)
            basis = f"by metric, which gives the stock model {self._judge.stock:.4g}"
        place = "" if trial.runtime == "torch" else f" in {trial.runtime}"
        self.table = Comparison(
            [], f"Loss is {basis}. FLOPs and time{place} are means of a few batches."
        )

        self._devices: set[torch.device] = set()  # of all that has been entered
        self._stock = self.entered(stock, routed=False)(None)
        self._stock.serve(batches[0])
        middle = batches[len(batches) // 2]
        self._seconds = max(seconds(self._stock.serve, middle, self._devices), 1e-6)
        counted = min(max(int(_GLANCE[0] / self._seconds), 1), len(batches), 8)
        self._counted = batches[len(batches) // counted // 2 :: len(batches) // counted][:counted]
        loss = Loss(0) if trial.runtime == "torch" else self._loss(self._stock)
        self.table.rows.append(Row("stock", None, *loss, self._flops(stock), 0, 1))

    @property
    def resolution(self) -> float:
        """The least loss that the sample can vouch for."""
        return self._judge.resolution

    def entered(self, model: nn.Module, routed: bool = True) -> Callable[[Any], _Entrant]:
        """Put `model` in the runtime. The result takes a budget, and leaves the dial there."""
        forward, serve, runtime = self.trial.forward, self.trial.serve, self.trial.runtime
        self._devices.update(devices_of(model))
        session = None if runtime == "torch" else self._exported(model, routed)

        def at(compute: float | None) -> _Entrant:
            if compute is not None:
                set_compute(model, compute)
            if session is None:
                return _Entrant(partial(forward, model), partial(serve, model), model)
            run = partial(session, compute=compute)
            return _Entrant(run, run, run)

        return at

    def measure(self, route: str, model: nn.Module, compute: float, entrant: _Entrant) -> Row:
        """Add the row of a model that `entered` has put at this budget."""
        row = Row(route, compute, *self._loss(entrant), self._flops(model), 0, 1)
        self.table.rows.append(row)
        return self.time(row, entrant, _GLANCE)

    def time(self, row: Row, entrant: _Entrant, effort: tuple[float, int] = _STUDY) -> Row:
        """Time a row of the table, by default with care, and return the one in its place."""
        rows = self.table.rows
        # A batch that takes microseconds needs no seconds of repeats.
        least = min(effort[0], 100 * effort[1] * self._seconds)
        pace = race(self._stock.serve, entrant.serve, self.batches, self._devices, least, effort[1])
        index = rows.index(row)
        rows[index] = row._replace(speed_up=pace.stock / pace.ours)
        # Each race has its own batches and moment, so all rows take the scale of the best one.
        scale = 1e3 * pace.stock if effort == _STUDY else rows[0].milliseconds or 1e3 * pace.stock
        rows[:] = [each._replace(milliseconds=scale / each.speed_up) for each in rows]
        return rows[index]

    def _loss(self, entrant: _Entrant) -> Loss:
        return self._judge(
            entrant.answer if self.trial.metric is None else entrant.subject, self._hopeless
        )

    def _flops(self, model: nn.Module) -> float:
        runs = (partial(self.trial.serve, model, batch) for batch in self._counted)
        return sum(map(count_flops, runs)) / len(self._counted)

    def _exported(self, model: nn.Module, routed: bool) -> Any:
        from bidroute import onnx

        say(f"Exporting the {'routed' if routed else 'stock'} model")
        with ExitStack() as stack:
            path = Path(stack.enter_context(TemporaryDirectory())) / "model.onnx"
            options = {"int8": self.trial.runtime == "onnx-int8", "budget_input": routed}
            with torch.enable_grad():
                onnx.export(model, self.batches[0], path, forward=self.trial.forward, **options)
            return onnx.Session(path)
