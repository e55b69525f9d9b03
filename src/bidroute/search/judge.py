"""How much of the stock model's quality another model loses, on held-out batches."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.batches import Forward
from bidroute._utils.progress import progress
from bidroute.runtimes.runtime import Run
from bidroute.search.answers import Unjudgeable, answers, with_padding
from bidroute.search.measures import OF_ODDS, OF_TOKENS, OF_VECTORS, Odds, labels

Metric = Callable[[Any], float]

# A rare, large loss may be missing from a sample. So many more answers count as lost.
_UNSEEN = 0.1


class Loss(NamedTuple):
    """A share of the stock model's quality."""

    estimate: float
    allowance: float = 0  # for the size of the sample: a standard error, and `_UNSEEN`

    @property
    def bound(self) -> float:
        return self.estimate + self.allowance


class _Reference(NamedTuple):
    batch: Any
    real: Tensor | None
    samples: Tensor
    stock: Any  # `Odds`, or vectors


class Judge:
    """Runs the stock model on `batches` once, and compares any other's answers with its.

    Attributes:
        samples: How many samples the batches hold.
        rows: How many answers, as for each token of a text.
    """

    def __init__(
        self,
        stock: nn.Module,
        forward: Forward,
        batches: list[Any],
        kind: str,
        mask: str | None = "attention_mask",
    ) -> None:
        self.kind, self.samples, self._probable = kind, 0, False
        found = []
        for batch in progress(batches, len(batches), "judging"):
            output, real = with_padding(stock, forward, batch, mask)
            values, samples = answers(kind, output, real)
            if values.isnan().any():
                raise Unjudgeable("The stock model's output has a NaN in it. Check batches.")
            kept = Odds.of(values) if kind in OF_TOKENS else values
            found.append(_Reference(batch, real, samples + self.samples, kept))
            self.samples += int(samples.max()) + 1 if len(samples) else 0
        if kind in OF_ODDS and kind not in OF_TOKENS:
            # No logits would all lie from 0 to 1, so the model ends in a softmax or a sigmoid.
            self._probable = all(((r.stock >= 0) & (r.stock <= 1)).all() for r in found)
            found = [r._replace(stock=Odds.of(self._logits(r.stock))) for r in found]
        elif kind in OF_VECTORS and len({r.stock.shape[1] for r in found}) > 1:
            found = [
                _Reference(batch, real, samples.repeat_interleave(t.shape[1]), t.reshape(-1, 1))
                for batch, real, samples, t in found
            ]
        self._references = found
        self.rows = sum(len(each.samples) for each in self._references)
        if not self.rows:
            raise Unjudgeable("The held-out batches are all padding.")

    @cached_property
    def resolution(self) -> float:
        """The least loss that it can vouch for."""
        count = self.rows if self.kind in OF_TOKENS else self.samples
        if self.kind == "labels":  # One clip or page may hold hundreds.
            stock = _joined([each.stock for each in self._references])
            count = max(count, int(labels(stock, stock)[1].count_nonzero()))
        return _UNSEEN / count

    def __call__(self, run: Run, hopeless: float = math.inf) -> Loss:
        """It stops after a quarter of the batches if those have clearly lost over `hopeless`."""
        early, ours = self._references[::4], []
        order = [*early, *(each for index, each in enumerate(self._references) if index % 4)]
        for batch, real, _, stock in progress(order, len(order), "judging"):
            ours.append(self._kept(answers(self.kind, run(batch), real)[0], stock))
            if len(ours) == len(early) > 1 and hopeless < math.inf:
                loss = self._loss(early, ours)
                if loss.estimate - loss.allowance > hopeless:
                    return loss
        return self._loss(order, ours)

    def _kept(self, values: Tensor, stock: Any) -> Any:
        """Our answers in the form of the `stock` ones."""
        if self.kind in OF_ODDS:
            return Odds.of(self._logits(values.to(stock.classes.device)), stock.classes)
        return values.to(stock.device).reshape(stock.shape)

    def _loss(self, references: list[_Reference], ours: list[Any]) -> Loss:
        stocks = [each.stock for each in references]
        if self.kind in OF_ODDS:
            lost, had = OF_ODDS[self.kind](_joined(stocks), _joined(ours))
        else:
            lost, had = OF_VECTORS[self.kind](torch.cat(stocks), torch.cat(ours))
        # The rows of one sample rise and fall together, so the error is between samples.
        owners = torch.cat([each.samples for each in references]).cpu()
        lost, had = (owners.bincount(t.cpu().double()) for t in (lost, had))
        total = had.sum().clamp(min=1e-30)
        share = float(lost.sum() / total)
        error = float((lost - share * had).norm() / total)
        if not math.isfinite(share):
            return Loss(math.inf)
        return Loss(share, error + self.resolution)

    def _logits(self, values: Tensor) -> Tensor:
        """A lone value is that of a class beside its own absence."""
        if values.shape[1] == 1:
            return F.pad(values.logit(1e-7) if self._probable else values, (1, 0))
        return values.clamp(min=1e-30).log() if self._probable else values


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

    def __call__(self, model: Any, hopeless: float = math.inf) -> Loss:
        loss = (self.stock - float(self._metric(model))) / abs(self.stock)
        return Loss(math.inf if math.isnan(loss) else loss)


def _joined(odds: list[Odds]) -> Odds:
    """One batch may have fewer classes than another, as the places where a span can start."""
    width = max(each.probabilities.shape[1] for each in odds)
    padded = [F.pad(p, (0, width - p.shape[1])) for _, p in odds]
    return Odds(torch.cat([each.classes[:, :1] for each in odds]), torch.cat(padded))
