"""Measures settings of a model beside the stock one."""

import math
from functools import partial
from statistics import fmean
from typing import Any

from torch import nn

from bidroute._utils.clock import devices_of, seconds
from bidroute._utils.probes import count_flops
from bidroute.search.judge import Judge, MetricJudge
from bidroute.search.parts import Loss
from bidroute.search.races import race, spread
from bidroute.search.report import UNROUTED, Comparison, Row
from bidroute.search.trial import Trial

# A race takes at least so many seconds, and pairs of calls.
_SECONDS, _PAIRS = 1.5, 3
# The batches that are timed take the stock model about so many seconds, and are at most so many.
_TIMED_SECONDS, _MOST_TIMED = 3.0, 12


class Bench:
    """Collects rows in `table`. Use it without gradients, on models in eval mode that have run.

    A machine's speed drifts, so each setting is timed once, in turns with the `pacer`, whose own
    time is known. All are timed on the same batches.

    Attributes:
        pacer: A model and its milliseconds. It starts as the stock one. A faster one saves time.
        weakest: The part of the output that lost most in the last row.
    """

    def __init__(
        self, stock: nn.Module, batches: list[Any], trial: Trial, hopeless: float = math.inf
    ) -> None:
        self._hopeless = hopeless  # a loss that needs no exact figure
        self.stock, self.batches, self.trial, self.weakest = stock, batches, trial, ""
        self._judge: Judge | MetricJudge
        if trial.metric is None:
            self._judge = Judge(stock, trial.forward, batches, trial.kind, trial.mask, trial.answer)
        else:
            self._judge = MetricJudge(trial.metric, stock)
        self.table = Comparison(
            [], f"Loss is {self._judge}. FLOPs and time are means of a few batches."
        )

        clocked = partial(seconds, partial(trial.serve, stock), devices=devices_of(stock))
        self._seconds = max(clocked(spread(batches, 1)[0]), 1e-6)
        count = min(max(int(_TIMED_SECONDS / self._seconds), 1), _MOST_TIMED)
        self.timed = spread(batches, count)
        repeats = range(min(max(int(_SECONDS / count / self._seconds), 1), _PAIRS))
        times = (
            [min(clocked(b) for _ in repeats) for b in self.timed] if count > 1 else [self._seconds]
        )
        self.pacer = stock, 1e3 * fmean(times)
        # Counting is slow, so other settings get only some of the batches, and are scaled.
        counts = [count_flops(partial(trial.serve, stock, batch)) for batch in self.timed]
        self._counted = spread(list(range(len(counts))), -(-len(counts) // 3))
        self._flops_scale = fmean(counts) / max(sum(counts[at] for at in self._counted), 1)
        self.table.rows.append(Row("stock", None, 0, 0, fmean(counts), self.pacer[1], 1))

    @property
    def resolution(self) -> float:
        """The least loss that it can vouch for."""
        return self._judge.resolution

    def milliseconds(self, model: nn.Module) -> float:
        """For a mean batch, at the setting that `model` is in."""
        pacer, known = self.pacer
        theirs, ours = (partial(self.trial.serve, each) for each in (pacer, model))
        # A batch that takes microseconds needs no seconds of repeats.
        least = min(_SECONDS, 200 * self._seconds)
        devices = {*devices_of(pacer), *devices_of(model)}
        pairs = max(_PAIRS - (known > 1e3 * _SECONDS), len(self.timed))
        pace = race(theirs, ours, self.timed, devices, least, pairs)
        return known * pace.ours / pace.stock

    def measure(
        self,
        model: nn.Module,
        route: str,
        compute: float,
        runtime: str,
        milliseconds: float | None = None,
        loss: Loss | None = None,
    ) -> Row:
        """Add the row of a `model` that is in this setting. What is given is not measured again."""
        stock, milliseconds = self.table.rows[0], milliseconds or self.milliseconds(model)
        estimate, allowance, self.weakest = loss or self._loss(model)
        flops = self._flops(model) if route != UNROUTED else stock.flops
        speed_up = stock.milliseconds / milliseconds
        row = Row(route, compute, estimate, allowance, flops, milliseconds, speed_up, runtime)
        self.table.rows.append(row)
        return row

    def _loss(self, model: nn.Module) -> Loss:
        if isinstance(self._judge, MetricJudge):
            return self._judge(model)
        forward, answer = (partial(each, model) for each in (self.trial.forward, self.trial.answer))
        return self._judge(forward, self._hopeless, answer)

    def _flops(self, model: nn.Module) -> float:
        runs = (partial(self.trial.serve, model, self.timed[at]) for at in self._counted)
        return self._flops_scale * sum(map(count_flops, runs))
