"""Estimates, with no labels, the share of a task's quality that changed answers lose.

Answers are [n, C]: a row for each sample, or for each of its tokens. A measure takes the stock
model's and ours. It gives what each row lost and what it had to lose, as [n], or as [n, C] if each
column must hold by itself. docs/results.md compares the estimates with real tasks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

type Measure = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_TOP = 64  # Less likely words count as one, or a language model's answers would fill the memory.
# Flatter logits, such as cosines, are no odds. They are scaled to this median lead of the best.
_LEAST_LEAD = 1.5
# These factors on the Hellinger distance are fitted to real tasks, on training data.
_CLASSES, _SPANS, _EMBEDDINGS = 1.25, 0.7, 0.3
_MOST_NEIGHBOURS = 1024
# Of the spread of the cosines. That makes it 0.05 for usual encoders, as they are trained with.
_TEMPERATURE = 0.5
_RANKS = 10


class Likeliest(NamedTuple):
    """The stock model's likeliest words [n, k], for which a text's logits are kept."""

    words: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Likeliest:
        return cls(logits.topk(min(_TOP, logits.shape[1])).indices)

    def kept(self, logits: Tensor) -> Tensor:
        """[n, k + 1]: the logits of these words, and one for all the others."""
        words = self.words.to(logits.device)
        rest = logits.scatter(1, words, -torch.inf).logsumexp(1, True)
        return torch.cat([logits.gather(1, words), rest], 1)


def leads(logits: Tensor) -> Tensor:
    """[n], how far each row's best logit is ahead of the next."""
    return -logits.topk(2).values.diff()[:, 0]


def are_probabilities(values: Tensor) -> bool:
    """No logits would all lie from 0 to 1, so such a model ends in a softmax or a sigmoid."""
    return bool(((values >= 0) & (values <= 1)).all())


def as_logits(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Both as logits. A lone value is that of a class beside its own absence."""
    probable = are_probabilities(stock)

    def logits(values: Tensor) -> Tensor:
        if values.shape[1] == 1:
            return F.pad(values.logit(1e-7) if probable else values, (1, 0))
        return values.clamp(min=1e-30).log() if probable else values

    stock, ours = logits(stock), logits(ours)
    scale = (_LEAST_LEAD / leads(stock).median()).nan_to_num(1, 1).clamp(min=1)
    return scale * stock, scale * ours


def classes(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Accuracy. Its loss comes from a few changed answers, which a small sample may not hold.

    So this is the squared Hellinger distance, to which every near miss adds. Where the stock model
    is as often right as it believes, both grow alike with the square of the change in the logits.
    """
    return _hellinger(*as_logits(stock, ours), _CLASSES)


def spans(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """F1 of an answer's words. An end that moves by a word or two loses only a part of it."""
    return _hellinger(*as_logits(stock, ours), _SPANS)


def marked(stock: Tensor) -> Tensor:
    """[n], the rows of some logits whose best label is not the commonest, or else all."""
    best = stock.argmax(1)
    others = best != best.bincount().argmax()
    return others | ~others.any()


def labels(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """F1, as for named entities: there is nothing to lose on a token of the commonest label."""
    stock, ours = as_logits(stock, ours)
    lost, had = _hellinger(stock, ours, _CLASSES)
    return lost, had * marked(stock)


def thresholds(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """`labels`, where each value is a choice of its own."""
    lost, had = labels(stock.reshape(-1, 1), ours.reshape(-1, 1))
    return lost.view_as(stock).sum(1), had.view_as(stock).sum(1)


def text(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Perplexity. Its log rises by the KL divergence, if the text is as the stock model expects."""
    p, q = stock.softmax(-1), ours.softmax(-1).clamp(min=1e-30)
    return (torch.xlogy(p, p) - p * q.log()).sum(-1).clamp(min=0), torch.ones_like(p[:, 0])


def generated(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """The words that a model writes. A changed token often changes the next too."""
    lost, had = text(stock, ours)
    return 2 * lost, had


def scores(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's correlation with the truth, which falls as that with the stock model does."""
    had = (stock - stock.mean(0) if len(stock) > 1 else stock).square()
    # A constant has no spread of its own to compare a change with.
    constant = had.mean(0) <= (1e-5 * stock[0]).square()
    had = had.where(~constant, stock.square().where(stock != 0, had.mean()))
    return (ours - stock).square() / 2, had


def differences(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """`scores` of the steps from column to column, which an offset that they share cannot hide."""
    return scores(stock.diff(), ours.diff())


def ranking(stock: Tensor, ours: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """NDCG of each query's best ten, if a gain is the stock score's lead over the query's median.

    A query's figures stand in its first row.
    """
    if are_probabilities(stock):
        stock, ours = stock.logit(1e-7), ours.logit(1e-7)
    lost, had = torch.zeros(2, len(stock), device=stock.device)
    discounts = 1 / torch.arange(2, _RANKS + 2, device=stock.device).log2()
    for rows in queries.argsort(stable=True).split(queries.bincount().tolist()):
        gains = (stock[rows, 0] - stock[rows, 0].median()).clamp(min=0)
        orders = (each[rows, 0].argsort(descending=True)[:_RANKS] for each in (stock, ours))
        best, found = (gains[order] @ discounts[: len(order)] for order in orders)
        if best > 0:
            lost[rows[0]], had[rows[0]] = 1 - found / best, 1
    return lost, had


def embeddings(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Retrieval by the cosine."""
    return dot_products(F.normalize(stock), F.normalize(ours))


def dot_products(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Retrieval: each sample looks for its nearest neighbour, as among `classes`."""
    if len(stock) < 3:
        return scores(stock, ours)
    found = []
    parts = -(-len(stock) // _MOST_NEIGHBOURS)
    for pair in zip(stock.tensor_split(parts), ours.tensor_split(parts), strict=True):
        others = ~torch.eye(len(pair[0]), dtype=torch.bool, device=stock.device)
        before, after = ((u @ u.T)[others].view(len(u), -1) for u in pair)
        temperature = _TEMPERATURE * before.std().clamp(min=1e-6)
        found.append(_hellinger(before / temperature, after / temperature, _EMBEDDINGS))
    lost, had = zip(*found, strict=True)
    return torch.cat(lost), torch.cat(had)


def exact(stock: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, such as picked labels. Each that changes is lost, of those not the commonest."""
    others = stock != stock.flatten().long().mode().values
    return (stock != ours).float(), (others | ~others.any()).float()


def _hellinger(stock: Tensor, ours: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    p, q = stock.softmax(-1), ours.softmax(-1)
    return factor * (p.sqrt() - q.sqrt()).square().sum(-1) / 2, p.amax(-1)


# The kinds of output that a user can name, and their measures.
MEASURES: dict[str, Measure] = {
    each.__name__: each for each in (classes, labels, spans, text, generated, scores, embeddings)
}
KINDS = ("auto", *MEASURES)
OF_CLASSES, OF_TOKENS = ("classes", "labels", "spans"), ("text", "generated")
