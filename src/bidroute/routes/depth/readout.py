"""How a model turns the positions of its last block into one vector for each sample."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# In "normed mean", a layer norm lies between the last block and the mean.
POOLS = "first", "mean", "last", "normed mean"
PARTS = 3  # of `Readout.features`, each as wide as a token
TEXTS = "token_type_ids"  # the argument with which transformers tells a pair of texts apart


class Marks(NamedTuple):
    """What a call of the model says of its positions, if anything."""

    mask: Any = None  # 1 for real tokens
    texts: Any = None  # 0 for those of the first text

    @classmethod
    def of(cls, arguments: dict[str, Any], mask: str | None) -> Marks:
        return cls(arguments.get(mask or ""), arguments.get(TEXTS))


class Readout(NamedTuple):
    """One of `POOLS`, for tensors [B, positions..., D] or [B, D, positions...].

    Attributes:
        paired: Whether samples are pairs of texts, as a query and a passage are.
    """

    pool: str
    channels_first: bool = False
    paired: bool = False

    def positions(self, x: Tensor) -> Tensor:
        """[B, L, D]."""
        if x.ndim == 2:
            return x[:, None]
        if x.ndim == 3 and not self.channels_first:
            return x
        return (x.movedim(1, -1) if self.channels_first else x).flatten(1, -2)

    def views(self, x: Tensor, marks: Marks) -> Tensor:
        """[B, 2 or 3, L], weights for the first or last position, the mean, and the first text."""
        shape = self.positions(x).shape[:2]
        mask, texts = (
            t.to(x.device) if isinstance(t, Tensor) and t.shape == shape else None for t in marks
        )
        real = x.new_ones(shape, dtype=torch.bool) if mask is None else mask != 0
        places = torch.arange(shape[1], device=x.device).expand(shape)
        found = [places == ((places * real).amax(1, True) if self.pool == "last" else 0), real]
        if self.paired:
            found.append(real if texts is None else real & (texts == 0))
        weights = torch.stack(found, 1).float()
        return weights / weights.sum(2, True).clamp(min=1)

    def features(self, x: Tensor, views: Tensor) -> Tensor:
        """[B, 3 D], what a guess is made from: the `views`, and but for pairs each maximum."""
        tokens, views = self._lined_up(x, views)
        pooled = views @ tokens
        if not self.paired:
            highest = tokens.where(views[:, 1, :, None] > 0, pooled[:, 1:]).amax(1, True)
            pooled = torch.cat([pooled, highest], 1)
        return pooled.flatten(1)

    def read(self, y: Tensor, views: Tensor) -> Tensor:
        """[B, D], all that the model uses of the last block's output `y`."""
        tokens, views = self._lined_up(y, views)
        if self.pool == "normed mean":
            tokens = F.layer_norm(tokens, tokens.shape[2:])
        return (views @ tokens)[:, int("mean" in self.pool)]

    def written(self, vectors: Tensor, like: Tensor) -> Tensor:
        """What `read` gives these `vectors` for. It broadcasts to samples shaped as in `like`."""
        places = like.shape[2:] if self.channels_first else like.shape[1:-1]
        y = vectors.reshape(vectors.shape[0], *[1] * len(places), vectors.shape[1])
        if self.pool == "normed mean":
            # A norm would stretch a mean back to full length. So the positions get that length
            # from a part at right angles to the mean, with signs that cancel.
            across = torch.stack([y[..., 1::2], -y[..., ::2]], -1).flatten(-2)
            missing = (1 / y.square().mean(-1, True).clamp(min=1e-6) - 1).clamp(min=0).sqrt()
            signs = 1 - torch.arange(self.positions(like).shape[1], device=y.device) % 2 * 2
            y = y + across * missing * signs.view(*places, 1)
        return (y.movedim(-1, 1) if self.channels_first else y).to(like.dtype)

    def _lined_up(self, x: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.positions(x).float()
        if views.shape[2] != tokens.shape[1]:  # A stage has changed the positions.
            views = self.views(x, Marks())
        return tokens, views.to(x.device)
