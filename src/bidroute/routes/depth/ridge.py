"""Ridge regression, which chooses its penalty by leaving some samples out in turn."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# For features of unit variance.
PENALTIES = tuple(10 ** (power / 2) for power in range(1, 13))
# Neighbours are left out together, since they are often alike, as one query's candidates are.
FOLDS = 24
_FLAT = 1e-4  # A feature that varies by less than this share of the usual is only rounding.


class Line(NamedTuple):
    """`x @ weight + bias`."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Ridge:
    """Regresses any targets [N, C] on the features `x` [N, F], from one decomposition of those."""

    def __init__(self, x: Tensor) -> None:
        spread = x.std(0, correction=0)
        self._mean, self._scale = x.mean(0), spread + _FLAT * spread.mean() + 1e-30
        self._z = z = ((x - self._mean) / self._scale).double()
        # The smaller of the two Gram matrices is several times quicker than an SVD.
        wide = len(z) <= z.shape[1]
        variances, axes = torch.linalg.eigh(z @ z.T if wide else z.T @ z)
        kept = variances > 1e-6
        self._variances = variances[kept]
        self._basis = axes[:, kept] if wide else z @ axes[:, kept] / self._variances.sqrt()

    def line(self, y: Tensor, penalty: float) -> Line:
        """The best fit to `y`."""
        mean = y.double().mean(0)
        scores = self._basis.T @ (y - mean) / (self._variances + penalty)[:, None]
        weight = self._z.T @ (self._basis @ scores) / self._scale[:, None]
        return Line(weight.float(), (mean - self._mean.double() @ weight).float())

    def left_out(self, y: Tensor, penalty: float) -> Tensor:
        """What each of `FOLDS` runs of samples would get from a fit to all the others."""
        centred = y - y.double().mean(0)
        shrunk = self._basis * (self._variances / (self._variances + penalty))
        residuals = centred - shrunk @ (self._basis.T @ centred)
        folds = (t.tensor_split(min(FOLDS, len(y))) for t in (shrunk, self._basis, residuals))
        errors = [
            torch.linalg.solve(torch.eye(len(a)).to(a) - a @ b.T - 1 / len(y), own)
            for a, b, own in zip(*folds, strict=True)
        ]
        return (y - torch.cat(errors)).float()

    def best_penalty(self, y: Tensor) -> float:
        """The one that guesses best for samples that are left out. It goes downhill to that."""

        @cache
        def error(at: int) -> float:
            return float((self.left_out(y, PENALTIES[at]) - y).square().sum())

        at = PENALTIES.index(100)
        while True:
            best = min(range(max(at - 1, 0), min(at + 2, len(PENALTIES))), key=error)
            if not error(best) < error(at):
                return PENALTIES[at]
            at = best
