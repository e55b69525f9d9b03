"""One tensor of a model's output over all held-out batches, and what another one loses."""

import math
from collections.abc import Iterable
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.search import measures
from bidroute.search.answers import UNKNOWN, Answers, Unjudgeable
from bidroute.search.measures import MEASURES, OF_CLASSES, OF_TOKENS, Likeliest, Measure

# A rare, large loss may be missing from a sample. So many more answers count as lost.
_UNSEEN = 0.1
# A tensor of unknown kind takes several measures, so a large one is thinned to this.
_MOST_VALUES, _FEWEST_ROWS = 2_000_000, 2000
_FEWEST_FEATURES, _FEWEST_WORDS = 8, 32
# In a close call, the best class leads by less than this share of the median lead.
_CLOSE = 0.5
_OF_DISTANCES = "scores", "differences", "embeddings", "dot products"
_LONG = 2  # A generation is long if it has so many times the median's tokens.


class Loss(NamedTuple):
    """A share of the stock model's quality."""

    estimate: float
    allowance: float = 0  # for the size of the sample: a standard error, and `_UNSEEN`
    part: str = ""  # what loses that much

    @property
    def bound(self) -> float:
        return self.estimate + self.allowance


def worst(losses: Iterable[Loss]) -> Loss:
    """The one with the highest bound."""
    return max(losses, key=lambda loss: loss.bound)


class _Kept(NamedTuple):
    """The stock model's answers to one batch."""

    values: Tensor
    samples: Tensor
    shape: torch.Size  # before any were left out
    stride: int
    likeliest: Likeliest | None
    queries: list[Any] | None


class Part:
    """Keeps the stock model's answers of one name, by the index of their batch."""

    def __init__(self, name: str, kind: str, batches: int) -> None:
        self.name, self.kind, self._batches = name, kind, batches
        self.samples = self.rows = 0
        self._stock: dict[int, _Kept] = {}

    def add(self, index: int, answers: Answers, queries: list[Any] | None = None) -> None:
        """Note the stock model's `answers` to a batch. Scores may have a query for each row."""
        _, values, samples = answers
        if not values.numel():
            return
        if values.isnan().any():
            raise Unjudgeable(f"The stock model's {self.name} has a NaN in it. Check batches.")
        rows = max(_MOST_VALUES / values.shape[1], _FEWEST_ROWS) / self._batches
        stride = math.ceil(len(values) / rows) if self.kind == UNKNOWN else 1
        likeliest = Likeliest.of(values) if self.kind in OF_TOKENS else None
        ranked = self.kind == "scores" and values.shape == (len(queries or ()), 1)
        owners = samples[::stride].cpu() + self.samples
        kept = _Kept(values, owners, values.shape, stride, likeliest, queries if ranked else None)
        self._stock[index] = kept
        self._stock[index] = kept._replace(values=self.kept(index, answers))
        self.samples, self.rows = self.samples + int(samples.max()) + 1, self.rows + len(owners)

    def kept(self, index: int, answers: Answers | None) -> Tensor:
        """What the measures need of some `answers` to a batch. Missing ones count as broken."""
        if (stock := self._stock.get(index)) is None:
            return torch.empty(0)
        if answers is None or answers.values.shape != stock.shape:
            return torch.full(stock.values.shape, torch.nan, device="cpu")
        values = answers.values[:: stock.stride]
        return (values if stock.likeliest is None else stock.likeliest.kept(values)).cpu().clone()

    def loss(self, ours: dict[int, Tensor], resolution: float) -> Loss:
        """The greatest that any measure finds in what was `kept` of some batches."""
        indices = [index for index in ours if index in self._stock]
        if not indices:
            return Loss(0)
        whole = self._loss(ours, indices, self.name, resolution)
        if self.kind != "generated":
            return whole
        # A window full of speech loses ten times what a short clip does, and must not hide.
        rows = {index: len(self._stock[index].samples) for index in indices}
        long = [index for index in indices if rows[index] > _LONG * median_low(rows.values())]
        if not long:
            return whole
        unseen = _UNSEEN / sum(rows[index] for index in long)
        return worst([whole, self._loss(ours, long, f"{self.name} of the long ones", unseen)])

    def _loss(self, ours: dict[int, Tensor], indices: list[int], title: str, unseen: float) -> Loss:
        stocks = [self._stock[index] for index in indices]
        sides = [each.values for each in stocks], [ours[index] for index in indices]
        losses = []
        for name, measure in self._measures(stocks).items():
            stock, other = (_joined(side, name) for side in sides)
            if stock.isinf().any():  # They mask what is ruled out, and mean no distance.
                masked, never = stock.isinf() & (stock == other), 1e4 * (name not in _OF_DISTANCES)
                stock, other = (t.where(~masked, never * stock.sign()) for t in (stock, other))
            owners = torch.cat([each.samples for each in stocks])
            if len(owners) != len(stock):
                counts = [each.values.shape[1] for each in stocks for _ in each.samples]
                owners = owners.repeat_interleave(owners.new_tensor(counts))
            share, error = _share(*measure(stock, other), owners)
            if other.isnan().any() or not math.isfinite(share):
                return Loss(math.inf, 0, title)
            losses.append(
                Loss(share, error + unseen, name if title == name else f"{title}, as {name}")
            )
        return worst(losses)

    @property
    def resolution(self) -> float:
        """The least loss that it can vouch for."""
        count = self.rows if self.kind in OF_TOKENS else self.samples
        if self.kind == "labels":  # One clip or page may hold hundreds.
            count = max(count, int(measures.marked(self._logits()).sum()))
        return _UNSEEN / count

    @property
    def close_calls(self) -> float | None:
        """The share of the stock model's choices that were close, if it may make choices."""
        choices = self.kind == UNKNOWN and "classes" in self._measures(list(self._stock.values()))
        if self.kind not in OF_CLASSES and not choices:
            return None
        logits = self._logits()
        leads = measures.leads(logits[measures.marked(logits)] if self.kind == "labels" else logits)
        return float((leads < _CLOSE * leads.median()).float().mean())

    @property
    def measure_names(self) -> list[str]:
        """What it is judged as."""
        return list(self._measures(list(self._stock.values())))

    def _logits(self) -> Tensor:
        stock = _joined([each.values for each in self._stock.values()], "classes")
        return measures.as_logits(stock, stock)[0]

    def _measures(self, stocks: list[_Kept]) -> dict[str, Measure]:
        if self.kind == "exact":
            return {"exact values": measures.exact}
        if self.kind == UNKNOWN:
            widths = {each.values.shape[1] for each in stocks}
            return _possible(min(widths), len(widths) == 1, self.rows > self.samples)
        found = {self.kind: MEASURES[self.kind]}
        if self.kind == "embeddings":
            lengths = torch.cat([each.values.norm(dim=1) for each in stocks])
            if lengths.max() > 1.02 * lengths.min():
                found["dot products"] = measures.dot_products
        numbers: dict[Any, int] = {}
        queries = [numbers.setdefault(q, len(numbers)) for s in stocks for q in s.queries or ()]
        if all(each.queries for each in stocks) and 1 < len(numbers) <= len(queries) / 2:
            ids = torch.tensor(queries, device="cpu")
            found["rankings"] = partial(measures.ranking, queries=ids)
        return found


def _possible(width: int, regular: bool, by_token: bool) -> dict[str, Measure]:
    """The measure of each kind that rows of this `width` could be."""
    return {
        name: measure
        for name, measure, possible in [
            ("scores", measures.scores, True),
            ("classes", measures.classes, width > 1),
            ("labels", measures.labels, width > 1 and by_token),
            ("separate labels", measures.thresholds, regular),
            ("differences", measures.differences, regular and width > 1),
            ("embeddings", measures.embeddings, regular and width >= _FEWEST_FEATURES),
            ("text", measures.text, regular and width >= _FEWEST_WORDS and by_token),
        ]
        if possible
    }


def _joined(batches: list[Tensor], measure: str) -> Tensor:
    """All rows. If their widths differ, missing classes never win, and scores form one column."""
    width = max(each.shape[1] for each in batches)
    if all(each.shape[1] == width for each in batches):
        return torch.cat(batches)
    if measure not in OF_CLASSES:
        return torch.cat([each.reshape(-1, 1) for each in batches])
    never = 0.0 if all(map(measures.are_probabilities, batches)) else -1e4
    return torch.cat([F.pad(each, (0, width - each.shape[1]), value=never) for each in batches])


def _share(lost: Tensor, had: Tensor, owners: Tensor) -> tuple[float, float]:
    """The share that the worst column lost, and its standard error.

    The rows of one sample rise and fall together, so the error is between samples.
    """
    lost, had = (t.double().view(len(t), -1) for t in (lost, had))
    lost, had = (
        t.new_zeros(int(owners.max()) + 1, t.shape[1]).index_add_(0, owners, t) for t in (lost, had)
    )
    total = had.sum(0).clamp(min=1e-30)
    shares = lost.sum(0) / total
    errors = (lost - shares * had).norm(dim=0) / total
    column = (shares + errors).argmax()
    return float(shares[column]), float(errors[column])
