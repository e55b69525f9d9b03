"""Notices any change to a model's modules or weights, quickly enough to ask before each call."""

import ctypes
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any, ClassVar

from torch import Tensor, nn

from bidroute._torch import await_writes, buffers_of, children_of, is_unwritten, parameters_of
from bidroute.checkpoint.recorded import Recorded
from bidroute.core.auction import Auction
from bidroute.experts.int8 import Int8Stacks

_END = object()
_FREE = "training", "forward", "save_pretrained"  # `Watch` has the first two, and the last is ours.
_TRAINING, _OWN_FORWARD = attrgetter("training"), methodcaller("get", "forward")


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of all their bytes, in order."""
    value = 0
    for tensor in tensors:
        own = tensor.detach().cpu().contiguous()
        if own.nbytes:
            value = zlib.crc32(
                (ctypes.c_char * own.nbytes).from_address(own.const_data_ptr()), value
            )
    return value


def unwatchable(model: nn.Module) -> str | None:
    """Why a write to the model's weights could go unnoticed."""
    for weight in model.parameters():
        if type(weight) is not nn.Parameter or weight.is_meta or weight.is_sparse:
            return "the model's weights are offloaded, sharded or quantised"
        storage = weight.untyped_storage()
        if weight.is_cpu and storage.is_shared() and (storage.resizable() or storage.filename):
            return "the model's weights are shared with other processes"
    return None


class Watch:
    """A model as it is now.

    Attributes:
        weights: The `checksum` of its parameters.
        rest: What else a runtime may rest on. It is equal for two watches if that is.
    """

    # Models may share weights. A new watch on them hides an earlier write from the others.
    generation: ClassVar[int] = 0

    def __init__(self, model: nn.Module, buffers: bool) -> None:
        self._parts = list(model.modules())
        tables: list[Any] = [*map(children_of, self._parts), *map(parameters_of, self._parts)]
        others: list[Tensor] = []
        for module in self._parts:
            if buffers and isinstance(module, Auction):
                # Its price is an input, and its dial has no part.
                others += module.boost, module.tiebreak
            elif buffers or isinstance(module, Int8Stacks):
                tables.append(buffers_of(module))
                others += module.buffers(recurse=False)
        self._tables = [table.values() for table in tables]
        self._attributes = list(map(vars, self._parts))
        self._entries = list(self._current())
        self._tensors = [t for t in (*model.parameters(), *others) if t.numel()]
        for tensor in self._tensors:
            if not is_unwritten(tensor):
                Watch.generation += 1
                await_writes(tensor)
        self._generation = Watch.generation
        self._views = [tensor.detach() for tensor in self._tensors]
        self.weights = checksum(model.parameters())
        self.rest = list(map(id, self._entries)), checksum(others)

    def _current(self) -> Iterator[object]:
        """Every child, parameter and `forward` of an instance. The end is marked too."""
        return chain(*self._tables, map(_OWN_FORWARD, self._attributes), [_END])

    @property
    def training(self) -> bool:
        """Whether any module is in train mode."""
        return any(map(_TRAINING, self._parts))

    @property
    def holds(self) -> bool:
        """True if nothing has changed. Some reads make it false too."""
        return (
            self._generation == Watch.generation
            and all(map(is_unwritten, self._tensors))
            and all(map(Tensor.is_set_to, self._tensors, self._views, strict=True))
            and all(map(is_, self._current(), self._entries, strict=False))
        )


class Attributes:
    """The public attributes of some modules, and their configs, on which their code may branch."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        ours = {part for m in modules if isinstance(m, Recorded) for part in m.modules()}
        self._owners = [vars(module) for module in modules if module not in ours]
        configs = {id(c): c for own in self._owners if hasattr(c := own.get("config"), "__dict__")}
        self._configs = list(map(vars, configs.values()))
        self._tables = [*self._owners, *self._configs]
        self._first, self._copies = self._public(), list(map(dict, self._tables))

    @property
    def holds(self) -> bool:
        """Whether they are as they were at first."""
        with suppress(RuntimeError, ValueError):  # A new tensor cannot say if it is equal.
            if self._tables == self._copies:
                return True
        for before, after in zip(self._first, self._public(), strict=True):
            if before.keys() != after.keys() or not all(_same(before[n], after[n]) for n in before):
                return False
        self._copies = list(map(dict, self._tables))
        return True

    def _public(self) -> list[dict[str, Any]]:
        owners = (
            {name: value for name, value in own.items() if name[0] != "_" and name not in _FREE}
            for own in self._owners
        )
        return [*owners, *map(dict, self._configs)]


def _same(before: object, after: object) -> bool:
    return before is after or (type(before) in (int, float, str) and before == after)
