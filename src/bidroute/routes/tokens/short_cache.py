"""One layer of a cache for cross-attention, which holds each joined token once.

It imports transformers, so only a call that has one of its caches loads it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import LongTensor, Tensor
from transformers import DynamicCache, DynamicLayer


class ShortLayer(DynamicLayer):
    """To all but the decoder it has the stock shape, with its carrier's key at each place.

    Callers rely on that, as Whisper does when it stacks the caches of several calls. Those copies
    are made only when someone reads them, and from then on it is a stock layer.

    Attributes:
        short: The layer that the decoder has filled.
        owners: [B, L], which of its keys each place has.
    """

    def __init__(self, short: DynamicLayer, owners: Tensor) -> None:
        self.short, self.owners = short, owners
        self.device, self.is_initialized = short.device, True

    keys: Any = cached_property(lambda self: self._spread(self.short.keys))
    values: Any = cached_property(lambda self: self._spread(self.short.values))

    @property
    def is_short(self) -> bool:
        """Whether no one has read or written its keys and values."""
        return vars(self).keys().isdisjoint(["keys", "values"])

    def get_seq_length(self) -> int:
        return self.owners.shape[1] if self.is_short else super().get_seq_length()

    def reorder_cache(self, beam_idx: LongTensor) -> None:
        if self.is_short:
            self.short.reorder_cache(beam_idx)
            self.owners = self.owners[beam_idx]
        else:
            super().reorder_cache(beam_idx)

    def _spread(self, short: Tensor) -> Tensor:
        """It copies whole rows, which is several times as fast as `gather`."""
        samples, heads, count, dim = short.shape
        rows = count * torch.arange(samples * heads).view(samples, heads, 1) + self.owners[:, None]
        return short.reshape(-1, dim).index_select(0, rows.flatten()).view(samples, heads, -1, dim)


def is_plain(cache: Any) -> bool:
    """Whether it keeps every key that it is given, as it is."""
    return type(cache) is DynamicCache and not any(cache.is_sliding)


def short_layer(cache: DynamicCache, index: int) -> ShortLayer | None:
    """A filled layer, if it is still short."""
    layer = cache.layers[index]
    return layer if isinstance(layer, ShortLayer) and layer.is_short else None


@contextmanager
def opened(cache: DynamicCache, index: int, owners: Tensor) -> Iterator[None]:
    """Let a block fill or read the short keys of a layer that is empty or still short."""
    layers: list[Any] = cache.layers
    if cache.get_seq_length(index):
        layers[index] = layers[index].short
    try:
        yield
    finally:
        if cache.get_seq_length(index):
            layers[index] = ShortLayer(layers[index], owners)
