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
from bidroute.search.answers import UNKNOWN, kind_of
from bidroute.search.judge import Judge, Metric, MetricJudge
from bidroute.search.parts import Loss
from bidroute.search.races import race
from bidroute.search.report import Comparison, Row

# Seconds and pairs of calls, for a row of the table and for a row that a choice rests on.
_GLANCE, _STUDY = (1.0, 2), (5.0, 6)


class Trial(NamedTuple):
    """How a model is run, and what counts as its quality."""

    forward: Forward
    serve: Forward  # what is timed
    answer: Forward  # what is judged
    kind: str
    metric: Metric | None = None
    runtime: str = "torch"
    mask: str | None = "attention_mask"


def resolved(kind: str, stock: nn.Module, output: Any) -> str:
    """The kind that `"auto"` stands for."""
    if kind == "auto" and (kind := kind_of(stock, output)) == UNKNOWN:
        say(
            "The output doesn't say what it is, so it must pass as every kind that it could be. "
            'kind=, such as "classes" or "embeddings", finds more speed.'
        )
    return kind


class Bench:
    """Collects rows in `table`. Use it without gradients, on models in eval mode."""

    def __init__(
        self, stock: nn.Module, batches: list[Any], trial: Trial, hopeless: float = math.inf
    ) -> None:
        self._hopeless = hopeless  # a loss that needs no exact figure
        self.stock, self.batches, self.trial = stock, batches, trial
        self.weakest = ""  # the part of the output that lost most in the last row
        exact = RUNTIMES[trial.runtime].exact
        self._judge: Judge | MetricJudge
        if trial.metric is None:
            self._judge = Judge(stock, trial.forward, batches, trial.kind, trial.mask, trial.answer)
        else:
            own = stock if exact else partial(trial.forward, stock)
            self._judge = MetricJudge(trial.metric, own)
        place = "" if exact else f" in {trial.runtime}"
        self.table = Comparison(
            [], f"Loss is {self._judge}. FLOPs and time{place} are means of a few batches."
        )

        self._devices: set[torch.device] = set()  # of all that has been loaded
        self._stock = self.loaded(stock, routed=False)(None)
        self._stock.serve(batches[0])
        middle = batches[len(batches) // 2]
        self._seconds = max(seconds(self._stock.serve, middle, self._devices), 1e-6)
        counted = min(max(int(_GLANCE[0] / self._seconds), 1), len(batches), 8)
        self._counted = batches[len(batches) // counted // 2 :: len(batches) // counted][:counted]
        loss = Loss(0) if exact else self._loss(self._stock)
        self.table.rows.append(Row("stock", None, *loss[:2], self._flops(stock), 0, 1))

    @property
    def resolution(self) -> float:
        """The least loss that the sample can vouch for."""
        return self._judge.resolution

    def loaded(self, model: nn.Module, routed: bool = True) -> Callable[[Any], Running]:
        """Put `model` in the runtime. The result takes a budget, and leaves the dial there."""
        self._devices.update(devices_of(model))
        calls = Calls(*self.trial[:3])
        running = RUNTIMES[self.trial.runtime].load(model, calls, self.batches[0], routed)

        def at(compute: float | None) -> Running:
            if compute is not None:
                set_compute(model, compute)
            return running(compute)

        return at

    def measure(self, route: str, model: nn.Module, compute: float, running: Running) -> Row:
        """Add the row of a model that `loaded` has put at this budget."""
        estimate, allowance, self.weakest = self._loss(running)
        row = Row(route, compute, estimate, allowance, self._flops(model), 0, 1)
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
        if isinstance(self._judge, MetricJudge):
            return self._judge(running.subject)
        return self._judge(running.forward, self._hopeless, running.answer)

    def _flops(self, model: nn.Module) -> float:
        runs = (partial(self.trial.serve, model, batch) for batch in self._counted)
        return sum(map(count_flops, runs)) / len(self._counted)
