"""State that belongs to a call under way."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from bidroute._torch import allowing_side_effects

_MARK: ContextVar[object] = ContextVar("bidroute.mark")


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
        result: R = allowing_side_effects(self._during, value, function, *args)
        return result

    def _during[R](self, value: V, function: Callable[..., R], *args: Any) -> R:
        self.values.append(value)
        try:
            return function(*args)
        finally:
            self.values.pop()


@dataclass
class _Block[K, V]:
    """One `with` block of a `PerTask`."""

    entries: Mapping[K, V]
    thread: threading.Thread
    open: bool = True


class PerTask[K, V]:
    """A mapping that each thread and asyncio task fills for itself, a `with` block at a time.

    It follows a context that is handed on, as by `asyncio.to_thread`. A new thread starts without
    it, also where threads inherit their context, as in free-threaded Python.
    """

    def __init__(self, name: str) -> None:
        self._block: ContextVar[_Block[K, V] | None] = ContextVar(name, default=None)

    def get(self, key: K) -> V | None:
        block = self._own_block()
        return None if block is None else block.entries.get(key)

    @contextmanager
    def holding(self, entries: Mapping[K, V]) -> Iterator[None]:
        outer = self._own_block()
        block = _Block({**(outer.entries if outer else {}), **entries}, threading.current_thread())
        token = self._block.set(block)
        try:
            yield
        finally:
            block.open = False
            self._block.reset(token)

    def _own_block(self) -> _Block[K, V] | None:
        block = self._block.get()
        if block is None or not sys.flags.thread_inherit_context:
            return block
        thread = threading.current_thread()
        # Only this private name tells the context that a thread started with from one handed to it.
        first: Context | None = thread._context  # type: ignore[attr-defined]
        if block.thread is thread or first is None or first.get(self._block) is not block:
            return block
        return block if block.open and not _is_current(first) else None


def _is_current(context: Context) -> bool:
    with _MARK.set(mark := object()):
        return context.get(_MARK) is mark
