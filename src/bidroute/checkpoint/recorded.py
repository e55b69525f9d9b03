"""Modules that save how they were built, so that `restore` can build them again."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bidroute._utils.options import find, kind_of
from bidroute._utils.tensors import FullPrecisionBuffers
from bidroute.checkpoint import migration, records
from bidroute.checkpoint.records import FORMAT, KEY, NOTES, Records, State

# Records of one kind of layer have one size, so that any can be loaded in place of any other.
_BYTES = 1024


class Recorded(FullPrecisionBuffers):
    """A module whose `state_dict` has a record of how it was built, and in which format.

    A record names its module's class, so renaming a subclass changes the format.

    Attributes:
        kinds: Every subclass, by its name.
        settings: The entries of `record` that must be this module's own in any that it loads.
        notes: What is saved with the record, but has no part in building the module.
    """

    kinds: ClassVar[dict[str, type[Recorded]]] = {}
    settings: ClassVar[tuple[str, ...]] = ()
    notes: dict[str, Any] | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Recorded.kinds[cls.__name__] = cls

    def __init__(self, extra_bytes: int = 0) -> None:
        super().__init__()
        # It only keeps the place, since loaders look up each entry of a state_dict in its module.
        self.register_buffer(KEY, torch.zeros(_BYTES + extra_bytes, 2, dtype=torch.uint8))

    @property
    def device(self) -> torch.device:
        """Where this module's buffers are."""
        return self.get_buffer(KEY).device

    def record(self) -> dict[str, Any]:
        """What it takes to build this module again, as JSON can hold it."""
        return {}

    def load_record(self, record: dict[str, Any]) -> None:
        """Take over what a saved record holds."""

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        """Build the module that the records `found` have at `name`, and put it there.

        The caller loads its state afterwards. Closing `undo` must take it out again.
        """
        raise NotImplementedError

    def _move_record(self, device: torch.device, extra_bytes: int | None = None) -> None:
        size = len(self.get_buffer(KEY)) if extra_bytes is None else _BYTES + extra_bytes
        setattr(self, KEY, torch.zeros(size, 2, dtype=torch.uint8, device=device))

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        size = len(self.get_buffer(KEY))
        record = self.record() | {"kind": kind_of(self), "format": FORMAT}
        entry = records.write(record | ({NOTES: self.notes} if self.notes else {}), size)
        if len(entry) > size:
            raise ValueError(
                f"The options of a routed layer take {len(entry)} bytes as JSON, and can take "
                f"{size}. Keep large settings in buffers."
            )
        state[prefix + KEY] = entry.to(self.device)

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        if record := _checked(self, state, prefix):
            self.notes = record.pop(NOTES, None)
            self.load_record(record)
        if (saved := state.get(prefix + KEY)) is not None:
            state[prefix + KEY] = torch.zeros_like(self.get_buffer(KEY), device=saved.device)
        super()._before_loading(state, prefix)


def upgraded(model: nn.Module, state_dict: State) -> dict[str, Tensor]:
    """`state_dict` in today's format, for a `model` that has its routed layers."""
    state = migration.current(state_dict, model)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Recorded):
            _checked(module, state, f"{name}." if name else "")
    return state


def _checked(module: Recorded, state: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    """The module's saved record, if its settings agree. Its entries get today's format."""
    if (saved := state.get(prefix + KEY)) is None or saved.is_meta:
        return None
    record, ours = records.read(saved), json.loads(json.dumps(module.record()))
    odd = [each for n in module.settings for each in _differences(n, record.get(n), ours[n])]
    if odd:
        raise ValueError(
            f"{prefix[:-1] or type(module).__name__} was saved with other settings: "
            f"{'; '.join(odd)}. Build it as it was saved, or let bidroute.restore build it."
        )
    if record["format"] < 3:
        migration.without_a_lead(module, state, prefix)
    if "longest" not in record:
        migration.without_novelty(module, state, prefix)
    if record["format"] == 1:
        migration.mixture_of_format_1(module, record, state, prefix)
        state[prefix + KEY] = records.write(record, len(module.get_buffer(KEY)))
    return record


def _differences(name: str, saved: Any, ours: Any) -> Iterator[str]:
    if not (isinstance(saved, dict) and isinstance(ours, dict)):
        yield from [f"{name} was {saved!r} and is {ours!r}"] if saved != ours else []
    # A module with no options has only its class's name, which may have changed.
    elif saved != ours and min(len(saved), len(ours)) > 1:
        a, b = find(saved.get("kind", "")), find(ours.get("kind", ""))
        related = a and b and (issubclass(a, b) or issubclass(b, a))
        free = {"dropout", "kind"} if related else {"dropout"}  # Dropout changes no answer.
        for key in sorted(saved.keys() & ours.keys() - free):
            yield from _differences(f"{name}.{key}", saved[key], ours[key])
