"""Estimates, with no labels, the share of a task's quality that changed answers lose.

Answers are [n, C]: a row for each sample, or for each of its tokens. A measure gives what each row
lost, and what it had to lose. docs/results.md compares the estimates with real tasks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TOP = 64  # Less likely classes count as one, or a language model's answers would fill the memory.
# A model is often right more often than it believes, and then has more to lose.
_CAUTION = 1.25
_MOST_NEIGHBOURS = 4096
# Of the spread of the cosines. That makes it 0.05 for usual encoders, as they are trained with.
_TEMPERATURE = 0.5
# A sample's nearest neighbour is a closer call than a query's true match.
_CLOSE_CALLS = 0.6


class Odds(NamedTuple):
    """[n, k + 1] probabilities of the stock model's k likeliest classes, and of all the others."""

    classes: Tensor
    probabilities: Tensor

    @classmethod
    def of(cls, logits: Tensor, classes: Tensor | None = None) -> Odds:
        every = logits.softmax(-1)
        if classes is None:
            classes = every.topk(min(_TOP, every.shape[-1])).indices
        rest = every.scatter(-1, classes, 0).sum(-1, True)
        return cls(classes, torch.cat([every.gather(-1, classes), rest], -1))


def classes(stock: Odds, ours: Odds) -> tuple[Tensor, Tensor]:
    """Accuracy. Its loss comes from a few changed answers, which a small sample may not hold.

    So this is the squared Hellinger distance, to which every near miss adds. Where the stock model
    is as often right as it believes, both grow alike with the square of the change in the logits.
    """
    p, q = stock.probabilities, ours.probabilities
    return _CAUTION * (p.sqrt() - q.sqrt()).square().sum(-1) / 2, p[:, 0]


def labels(stock: Odds, ours: Odds) -> tuple[Tensor, Tensor]:
    """F1, as for named entities: there is nothing to lose on a token of the commonest label."""
    (lost, had), best = classes(stock, ours), stock.classes[:, 0]
    marked = best != best.bincount().argmax()
    return lost, had * marked if marked.any() else had


def text(stock: Odds, ours: Odds) -> tuple[Tensor, Tensor]:
    """Perplexity. Its log rises by the KL divergence, if the text is as the stock model expects."""
    p, q = stock.probabilities, ours.probabilities.clamp(min=1e-30)
    return (torch.xlogy(p, p) - p * q.log()).sum(-1).clamp(min=0), torch.ones_like(p[:, 0])


def generated(stock: Odds, ours: Odds) -> tuple[Tensor, Tensor]:
    """The words that a model writes. A changed token often changes the next too."""
    lost, had = text(stock, ours)
    return 2 * lost, had


def scores(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Correlation with the truth, which falls as that with the stock model does."""
    spread = stock - stock.mean(0) if len(stock) > 1 else stock
    return (ours - stock).square().sum(-1) / 2, spread.square().sum(-1)


def embeddings(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Retrieval: each sample looks for its nearest neighbour, as among `classes`."""
    lost, had = [], []
    parts = -(-len(stock) // _MOST_NEIGHBOURS)
    for pair in zip(stock.tensor_split(parts), ours.tensor_split(parts), strict=True):
        if len(pair[0]) < 3:
            return scores(stock, ours)
        others = ~torch.eye(len(pair[0]), dtype=torch.bool, device=stock.device)
        units = (F.normalize(each) for each in pair)
        before, after = ((u @ u.T)[others].view(len(u), -1) for u in units)
        temperature = _TEMPERATURE * before.std().clamp(min=1e-6)
        odds = Odds.of(before / temperature)
        found = classes(odds, Odds.of(after / temperature, odds.classes))
        lost.append(_CLOSE_CALLS * found[0])
        had.append(found[1])
    return torch.cat(lost), torch.cat(had)


# Each kind of output, and its measure.
OF_TOKENS = {"text": text, "generated": generated}
OF_ODDS = {"classes": classes, "labels": labels, "spans": classes, **OF_TOKENS}
OF_VECTORS = {"scores": scores, "embeddings": embeddings}
KINDS = ("auto", *OF_ODDS, *OF_VECTORS)
