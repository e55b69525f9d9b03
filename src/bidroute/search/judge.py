"""How much of the stock model's quality another model loses, on held-out batches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from bidroute._utils.batches import Forward, Run
from bidroute._utils.progress import progress
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute.routes.outputs import with_padding
from bidroute.search.answers import Unjudgeable, answers_in, queries_in
from bidroute.search.measures import OF_TOKENS
from bidroute.search.parts import Loss, Part, worst
from bidroute.search.recombination import recombined

Metric = Callable[[Any], float]

# New data has about this share of close calls, or more. Training data may have almost none.
_CLOSE_CALLS = 0.1


class Sample:
    """Runs the stock model on `batches` once, and compares any other's answers with its.

    Attributes:
        parts: Each tensor of the output. The first is the main one.
        resolution: The least loss that it can vouch for.
    """

    def __init__(
        self, stock: nn.Module, forward: Forward, batches: list[Any], kind: str, mask: str | None
    ) -> None:
        self._kind, self._batches = kind, batches
        self._real: list[Tensor | None] = []
        parts: dict[str, Part] = {}
        for index, batch in enumerate(progress(batches, len(batches), "judging")):
            output, real = with_padding(stock, forward, batch, mask)
            self._real.append(real)
            queries = queries_in(output, batch, real) if kind == "scores" else None
            for name, answers in answers_in(output, kind, real).items():
                if name not in parts:
                    parts[name] = Part(name, answers.kind, len(batches))
                parts[name].add(index, answers, queries)
        self.parts = [part for part in parts.values() if part.rows]
        if not self.parts:
            raise Unjudgeable("The held-out batches are all padding.")
        self.resolution = min(part.resolution for part in self.parts)

    def __call__(self, run: Run, hopeless: float = math.inf) -> Loss:
        """It stops after a quarter of the batches if those have clearly lost over `hopeless`."""
        order = sorted(range(len(self._batches)), key=lambda index: index % 4 > 0)
        ours: dict[Part, dict[int, Tensor]] = {part: {} for part in self.parts}

        def so_far() -> Loss:
            return worst(part.loss(ours[part], self.resolution) for part in ours)

        for done, index in enumerate(progress(order, len(order), "judging"), 1):
            found = answers_in(run(self._batches[index]), self._kind, self._real[index])
            for part in ours:
                ours[part][index] = part.kept(index, found.get(part.name))
            if done == len(order[::4]) > 1 and hopeless < math.inf:
                loss = so_far()
                if loss.estimate - loss.allowance > hopeless:
                    return loss
        return so_far()

    def __str__(self) -> str:
        main, masks = self.parts[0], [real for real in self._real if real is not None]
        size = f"{main.rows:,} tokens" if self._kind in OF_TOKENS else f"{main.samples:,} samples"
        if masks and self._kind not in OF_TOKENS:
            lengths = [length for real in masks for length in real.sum(-1).view(-1).tolist()]
            size += f" of {min(lengths)} to {max(lengths)} tokens"
        ways = (f"{part.name} judged as {', '.join(part.measure_names)}" for part in self.parts)
        plain = [[main.name]] == [part.measure_names for part in self.parts]
        return size if plain else f"{size}, with {'; '.join(ways)}"


class Judge:
    """Estimates the loss on new data: that of the part of the output that loses most.

    A model's answers to its training data hardly change when it gets less compute. If the samples
    have too few close calls, recombined ones make up the rest.

    Args:
        forward: The model's pass, which can take any tensors.
        answer: Gives what is judged of `batches`, if that is not the output of `forward`.
    """

    def __init__(
        self,
        stock: nn.Module,
        forward: Forward,
        batches: list[Any],
        kind: str,
        mask: str | None = "attention_mask",
        answer: Forward | None = None,
    ) -> None:
        self._given = Sample(stock, answer or forward, batches, kind, mask)
        self._made: Sample | None = None
        self._weight = 0.0  # of the recombined samples
        close = self._given.parts[0].close_calls
        if close is None or close >= _CLOSE_CALLS:
            return
        with Rejection():  # A model need not take what it never got from the user.
            made = recombined(batches, mask)
            self._made = Sample(stock, partial(call_theirs, forward), made, kind, mask)
            more = (self._made.parts[0].close_calls or 0) - close
            self._weight = (_CLOSE_CALLS - close) / max(more, _CLOSE_CALLS - close)

    @property
    def resolution(self) -> float:
        """The least loss that it can vouch for."""
        return self._given.resolution

    def __call__(self, run: Run, hopeless: float = math.inf, answer: Run | None = None) -> Loss:
        """The loss of a model whose `forward` is `run`. Above `hopeless`, it may be rough."""
        given = self._given(answer or run, hopeless)
        if self._made is None or given.estimate > hopeless:
            return given
        made, weight = self._made(run, hopeless / self._weight), self._weight
        estimate = given.estimate + weight * (made.estimate - given.estimate)
        allowance = math.hypot((1 - weight) * given.allowance, weight * made.allowance)
        mixed = Loss(estimate, max(allowance, self.resolution), made.part)
        return worst([given, mixed])

    def __str__(self) -> str:
        if self._made is None:
            return f"estimated from {self._given}"
        return (
            f"estimated from {self._given}. The model is as sure of these as of training data, so "
            f"recombined ones count for {self._weight:.0%}"
        )


class MetricJudge:
    """Takes the loss from the user's own metric, which `stock` sets the scale of."""

    resolution = 0.0

    def __init__(self, metric: Metric, stock: Any) -> None:
        self._metric = metric
        self.stock = float(metric(stock))
        if not math.isfinite(self.stock) or not self.stock:
            raise ValueError(
                f"metric gives the stock model {self.stock}, of which no share can be taken. It "
                "must return a finite number other than 0, where higher is better."
            )

    def __call__(self, model: Any) -> Loss:
        loss = (self.stock - float(self._metric(model))) / abs(self.stock)
        return Loss(math.inf if math.isnan(loss) else loss)

    def __str__(self) -> str:
        return f"by metric, which gives the stock model {self.stock:.4g}"
