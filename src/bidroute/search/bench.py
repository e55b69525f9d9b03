"""Measures a routed model beside the stock one, in the runtime that will serve it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from bidroute._utils.batches import Forward
from bidroute._utils.clock import devices_of, seconds
from bidroute._utils.probes import count_flops
from bidroute._utils.progress import say
from bidroute.pricing import set_compute
from bidroute.runtimes import RUNTIMES
from bidroute.runtimes.runtime import Calls, Running
from bidroute.search.answers import kind_of
from bidroute.search.judge import Judge, Loss, Metric, MetricJudge
from bidroute.search.measures import OF_TOKENS
from bidroute.search.races import race
from bidroute.search.report import Comparison, Row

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
        exact = RUNTIMES[trial.runtime].exact
        self._judge: Judge | MetricJudge
        if trial.metric is None:
            self._judge = judge = Judge(stock, trial.forward, batches, trial.kind, trial.mask)
            unit = "tokens" if trial.kind in OF_TOKENS else "samples"
            count = judge.rows if trial.kind in OF_TOKENS else judge.samples
            basis = f"estimated from {count:,} {unit}, as for {trial.kind}"
        else:
            own = stock if exact else partial(trial.forward, stock)
            self._judge = MetricJudge(trial.metric, own)
            basis = f"by metric, which gives the stock model {self._judge.stock:.4g}"
        place = "" if exact else f" in {trial.runtime}"
        self.table = Comparison(
            [], f"Loss is {basis}. FLOPs and time{place} are means of a few batches."
        )

        self._devices: set[torch.device] = set()  # of all that has been loaded
        self._stock = self.loaded(stock, routed=False)(None)
        self._stock.serve(batches[0])
        middle = batches[len(batches) // 2]
        self._seconds = max(seconds(self._stock.serve, middle, self._devices), 1e-6)
        counted = min(max(int(_GLANCE[0] / self._seconds), 1), len(batches), 8)
        self._counted = batches[len(batches) // counted // 2 :: len(batches) // counted][:counted]
        loss = Loss(0) if exact else self._loss(self._stock)
        self.table.rows.append(Row("stock", None, *loss, self._flops(stock), 0, 1))

    @property
    def resolution(self) -> float:
        """The least loss that the sample can vouch for."""
        return self._judge.resolution

    def loaded(self, model: nn.Module, routed: bool = True) -> Callable[[Any], Running]:
        """Put `model` in the runtime. The result takes a budget, and leaves the dial there."""
        self._devices.update(devices_of(model))
        calls = Calls(self.trial.forward, self.trial.serve)
        running = RUNTIMES[self.trial.runtime].load(model, calls, self.batches[0], routed)

        def at(compute: float | None) -> Running:
            if compute is not None:
                set_compute(model, compute)
            return running(compute)

        return at

    def measure(self, route: str, model: nn.Module, compute: float, running: Running) -> Row:
        """Add the row of a model that `loaded` has put at this budget."""
        row = Row(route, compute, *self._loss(running), self._flops(model), 0, 1)
        self.table.rows.append(row)
        return self.time(row, running, _GLANCE)

    def time(self, row: Row, running: Running, effort: tuple[float, int] = _STUDY) -> Row:
        """Time a row of the table, by default with care, and return the one in its place."""
        rows = self.table.rows
        # A batch that takes microseconds needs no seconds of repeats.
        least = min(effort[0], 100 * effort[1] * self._seconds)
        pace = race(self._stock.serve, running.serve, self.batches, self._devices, least, effort[1])
        index = rows.index(row)
        rows[index] = row._replace(speed_up=pace.stock / pace.ours)
        # Each race has its own batches and moment, so all rows take the scale of the best one.
        scale = 1e3 * pace.stock if effort == _STUDY else rows[0].milliseconds or 1e3 * pace.stock
        rows[:] = [each._replace(milliseconds=scale / each.speed_up) for each in rows]
        return rows[index]

    def _loss(self, running: Running) -> Loss:
        return self._judge(
            running.answer if self.trial.metric is None else running.subject, self._hopeless
        )

    def _flops(self, model: nn.Module) -> float:
        runs = (partial(self.trial.serve, model, batch) for batch in self._counted)
        return sum(map(count_flops, runs)) / len(self._counted)
