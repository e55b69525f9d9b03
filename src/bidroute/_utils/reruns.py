"""Lets a checkpoint's second pass find what its first was given, in any thread and at any time.

Notes hang on torch's own object for a checkpoint, and so last just as long as its graph.
"""

import weakref
from collections.abc import Callable

import torch

from bidroute._torch import (
    backward_id,
    checkpoint_in_second_pass,
    checkpoints_in_first_pass,
    in_checkpoint,
    is_compiled_graph,
    without_dispatch_modes,
)
from bidroute._utils.passes import recomputing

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
