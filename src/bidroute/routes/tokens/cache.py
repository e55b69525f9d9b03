"""Fills a cache of keys and values from a prompt whose tokens were joined.

Each place gets its carrier's key and value. s copies count s times in attention, so later steps
need no bias, and the cache has the shape that beams, windows and padding masks expect.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Keys:
    """Stands in for an empty cache during one call of a block, and keeps what it is given."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor, tuple[Any, ...], dict[str, Any]]] = []

    def update(self, keys: Tensor, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        self.updates.append((keys, values, args, kwargs))
        return keys, values


def is_cache(value: Any) -> bool:
    """Whether `value` acts as transformers' `Cache`."""
    return hasattr(type(value), "update") and hasattr(type(value), "get_seq_length")


def standing_in(named: dict[str, Any]) -> tuple[dict[str, Any], Keys]:
    """A call's arguments, with new `Keys` in the place of any cache."""
    keys = Keys()
    return {name: keys if is_cache(value) else value for name, value in named.items()}, keys


def forget(named: dict[str, Any]) -> None:
    """Empty the `Keys` among these arguments, for a call that is made again."""
    for value in named.values():
        if isinstance(value, Keys):
            value.updates.clear()


def fill(cache: Any, calls: list[Keys], spread: Callable[[list[Tensor]], Tensor]) -> None:
    """Update `cache` once for all `calls`. `spread` goes from each [b, n, ...] to [B, L, ...]."""
    for updates in zip(*(call.updates for call in calls), strict=True):
        keys, values, args, kwargs = zip(*updates, strict=True)
        whole = (spread([t.transpose(1, 2) for t in each]) for each in (keys, values))
        cache.update(*(t.transpose(1, 2) for t in whole), *args[0], **kwargs[0])
