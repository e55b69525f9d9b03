"""Lets a checkpoint's second pass find what its first was given, in any thread and at any time.

Notes hang on torch's own object for a checkpoint, and so last just as long as its graph. torch has
no public way to that object, so it is read from the stack and from the hooks on saved tensors.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from bidroute._utils.passes import in_checkpoint, recomputing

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
        backward = torch._C._current_graph_task_id()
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
            with _disable_current_modes():
                value = make()
        elif self._notes and (again := _rerunning()) is not None and again in self._notes:
            notes = self._notes[again]
            if len(notes.values) > 1 and type(again).__name__ == "CompiledFunctionBackward":
                raise RuntimeError(_UNORDERED)
            value = notes.next()
        else:
            return None
        if value is not None:
            found = [*_reentrant(), *_hooked()]
            if not found and in_checkpoint(torch.is_grad_enabled()):
                raise RuntimeError("This kind of checkpoint is unknown. Use torch's own, or none.")
            for checkpoint in found:
                self._notes.setdefault(checkpoint, _Notes()).values.append(value)
        return value


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _node(frame: FrameType, method: str) -> BackwardCFunction | None:
    """The `ctx` of a frame that runs this method of an `autograd.Function`."""
    if frame.f_code.co_name != method or frame.f_code.co_varnames[:1] != ("ctx",):
        return None
    node = frame.f_locals["ctx"]
    return node if isinstance(node, BackwardCFunction) else None


def _rerun_by(frame: FrameType) -> object | None:
    if frame.f_code.co_name == "unpack_hook" and "frame" in frame.f_code.co_freevars:
        return frame.f_locals["frame"]  # type: ignore[no-any-return]
    return _node(frame, "backward")


def _rerunning() -> object | None:
    """The innermost checkpoint whose second pass is under way."""
    return next((found for found in map(_rerun_by, _stack()) if found is not None), None)


def _reentrant() -> Iterator[object]:
    """The reentrant checkpoints and compiled graphs whose first pass is under way."""
    for frame in _stack():
        if _rerun_by(frame) is not None:
            return
        if (node := _node(frame, "forward")) is not None:
            yield node


def _hooked() -> list[object]:
    """The other checkpoints whose first pass is under way. torch shows only the top hooks."""
    autograd, hooks = torch._C._autograd, []
    while (top := autograd._top_saved_tensors_default_hooks(False)) is not None:
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
    packs = (pack for pack, _ in hooks if "_checkpoint_hook" in getattr(pack, "__qualname__", ""))
    return [inspect.getclosurevars(pack).nonlocals["frame"] for pack in packs]
