"""Lets a checkpoint's second pass find what its first was given, in any thread and at any time.

Notes hang on torch's own object for a checkpoint, and so last just as long as its graph.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import queue_callback

from bidroute._torch import (
    backward_id,
    checkpoint_in_second_pass,
    checkpoints_in_first_pass,
    in_checkpoint,
    is_compiled_graph,
    tree_leaves,
    without_dispatch_modes,
)
from bidroute._utils.passes import recomputing
from bidroute._utils.threads import PerThread

_UNORDERED = (
    "A compiled graph calls one layer several times, and reruns those calls in an order of its "
    "own. Put the checkpoints around the compiled blocks, or leave one of the two out."
)


class _Notes[V]:
    """What the calls within one checkpoint got, in order."""

    def __init__(self) -> None:
        self.values: list[V] = []
        self._backward, self._read = -1, 0

    def next(self) -> V:
        backward = backward_id()
        self._read = self._read + 1 if backward == self._backward else 0
        self._backward = backward
        return self.values[self._read % len(self.values)]


class Repeated[V]:
    """A value for each call of a module, which a checkpoint's second pass gets again."""

    def __init__(self) -> None:
        self._notes: weakref.WeakKeyDictionary[object, _Notes[V]] = weakref.WeakKeyDictionary()

    def get(self, make: Callable[[], V | None]) -> V | None:
        """In a first pass `make()`, and in a second pass what that gave."""
        if not recomputing():
            # A selective checkpoint must see the same operators in both passes.
            with without_dispatch_modes():
                value = make()
        elif (
            self._notes
            and (again := checkpoint_in_second_pass()) is not None
            and again in self._notes
        ):
            notes = self._notes[again]
            if len(notes.values) > 1 and is_compiled_graph(again):
                raise RuntimeError(_UNORDERED)
            value = notes.next()
        else:
            return None
        if value is not None:
            found = checkpoints_in_first_pass()
            if not found and in_checkpoint(torch.is_grad_enabled()):
                raise RuntimeError("This kind of checkpoint is unknown. Use torch's own, or none.")
            for checkpoint in found:
                self._notes.setdefault(checkpoint, _Notes()).values.append(value)
        return value


class PerCall:
    """Holds a mask during a call, in that thread, and again while checkpoints rerun parts of it."""

    def __init__(self) -> None:
        self._open: PerThread[Tensor | None] = PerThread()
        self._replayed: list[Tensor | None] = []  # shared, since backward has threads of its own

    def __reduce__(self) -> tuple[type[PerCall], tuple[()]]:
        return PerCall, ()

    @property
    def values(self) -> list[Tensor | None]:
        """The masks of the calls under way, the innermost last."""
        return self._open.values or (self._replayed if recomputing() else [])

    def during[R](self, mask: Tensor | None, function: Callable[..., R], *args: Any) -> R:
        """Call `function` with `mask` as the last of `values`."""
        output = self._open.during(mask, function, *args)
        if _has_backward():
            # Backward takes later passes first, so each pass's outputs can bring its mask back.
            for tensor in tree_leaves(output):
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._replay, mask))
        return output

    def expect(self, mask: Tensor | None) -> None:
        """Replay `mask` in a backward pass that goes through no call's output."""
        if _has_backward():
            self._replayed = [mask]

    def _replay(self, mask: Tensor | None, _: Tensor) -> None:
        self._replayed = [mask]
        queue_callback(self._replayed.clear)


def _has_backward() -> bool:
    """Whether an eager backward pass may follow. A compiled graph keeps its own mask."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
