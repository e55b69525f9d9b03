"""State that belongs to a call under way."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from bidroute._torch import allowing_side_effects


class PerThread[V](threading.local):
    """Values that one module leaves for another, within a pass. A copy starts empty."""

    def __init__(self) -> None:
        # A list to change in place: torch.compile loses assignments to a thread-local.
        self.values: list[V] = []

    def __reduce__(self) -> tuple[type[PerThread[V]], tuple[()]]:
        return PerThread, ()

    def during[R](self, value: V, function: Callable[..., R], *args: Any) -> R:
        """Call `function` with `value` as the last of `values`."""
        if not torch.compiler.is_compiling():
            return self._during(value, function, *args)
        return allowing_side_effects(self._during, value, function, *args)

    def _during[R](self, value: V, function: Callable[..., R], *args: Any) -> R:
        self.values.append(value)
        try:
            return function(*args)
        finally:
            self.values.pop()


class PerTask[K, V]:
    """A mapping that each thread and asyncio task fills for itself, a `with` block at a time."""

    def __init__(self, name: str) -> None:
        self._entries: ContextVar[Mapping[K, V]] = ContextVar(name, default={})  # noqa: B039

    def get(self, key: K) -> V | None:
        return self._entries.get().get(key)

    @contextmanager
    def holding(self, entries: Mapping[K, V]) -> Iterator[None]:
        token = self._entries.set({**self._entries.get(), **entries})
        try:
            yield
        finally:
            self._entries.reset(token)
