"""Raises the bids of a sample that is unlike those that they were fitted on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from bidroute._utils.tensors import FullPrecisionBuffers
from bidroute.routers.base import linear

_DIRECTIONS = 16
_FOLDS, _FEWEST_SAMPLES = 4, 8
# A sample is usual up to this quantile of the distances, and at least up to so many medians.
_USUAL_QUANTILE, _USUAL_MEDIANS = 0.97, 1.5
# Text of another domain is only about 1.3 times as far as a usual sample may be.
_STRANGE_POWER = 8
_LONG_POWER = 2
_MOST = 1e6


class Novelty(FullPrecisionBuffers):
    """A factor on each sample's bids: 1 for a usual one, and more if it is long or strange.

    The longer a sample, the nearer each token's nearest partner, and so the lower its bids. A
    sample is strange if its mean token lies far from the directions in which those of the fitted
    samples vary. Until it is fitted, every sample is usual.

    Attributes:
        center: [D], of the normalised mean tokens.
        scale: [D], which brings a usual sample within a distance of 1.
        directions: [k, D], orthonormal or zero.
        longest: The most tokens of any sample that it was fitted on, or 0 until then.
    """

    center: Tensor
    scale: Tensor
    directions: Tensor

    def __init__(self, dim: int, device: Device = None) -> None:
        super().__init__()
        self.longest = 0
        shapes = {"center": [dim], "scale": [dim], "directions": [_DIRECTIONS, dim]}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, device=device, dtype=torch.float32))

    def reset_parameters(self) -> None:
        """Find every sample usual."""
        for buffer in self.buffers():
            buffer.zero_()
        self.longest = 0

    def flops(self, tokens: Tensor) -> Tensor:
        """For samples of so many tokens."""
        return 2 * len(self.center) * (tokens + _DIRECTIONS) * (self.longest > 0)

    def factors(self, x: Tensor, sizes: Tensor) -> Tensor | float:
        """[b, 1], for float32 tokens `x` [b, n, D] that carry so many [b, n] of the input's."""
        if not self.longest:
            return 1
        lengths = sizes.sum(1, True)
        means = (sizes.unsqueeze(1) @ x).squeeze(1) / lengths.clamp(min=1)
        distances = _distances(_normalised(means), self.center, self.scale, self.directions)
        long = (lengths / self.longest).clamp(min=1) ** _LONG_POWER
        return (long * distances.clamp(1, 100) ** _STRANGE_POWER).clamp(max=_MOST)

    def fit(self, means: Tensor, longest: int) -> None:
        """Learn what is usual from the mean tokens [samples, D]."""
        self.reset_parameters()
        self.longest = longest
        if len(means) < _FEWEST_SAMPLES:
            return
        means = _normalised(means.cpu())
        folds = torch.arange(len(means), device="cpu") % _FOLDS
        # A sample lies closer to directions that it helped to find than a new one would.
        unseen = torch.cat(
            [_distances(means[folds == f], *_spread(means[folds != f])) for f in range(_FOLDS)]
        )
        usual = float(unseen.quantile(_USUAL_QUANTILE).maximum(_USUAL_MEDIANS * unseen.median()))
        if usual > 1e-3:  # Or all are alike, as a list of learned queries is.
            center, scale, directions = _spread(means)
            self.center.copy_(center)
            self.scale.copy_(scale / math.sqrt(usual))
            self.directions[: len(directions)] = directions


def _normalised(means: Tensor) -> Tensor:
    return F.layer_norm(means, means.shape[1:])


def _spread(means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The center, scale and main directions of these."""
    center, variances = means.mean(0), means.var(0)
    scale = (variances + 0.1 * variances.mean() + 1e-8).rsqrt()
    rank = min(_DIRECTIONS, min(means.shape) // 4)
    return center, scale, torch.linalg.svd((means - center) * scale, full_matrices=False).Vh[:rank]


def _distances(means: Tensor, center: Tensor, scale: Tensor, directions: Tensor) -> Tensor:
    """[b, 1], the squared distance of each from the span of the `directions`."""
    z = (means - center) * scale
    return z.square().sum(1, True) - linear(z, directions).square().sum(1, True)
