"""Small JSON records that travel in a `state_dict`, as tensors that any format can hold.

A record lets `restore` build its layer again in a stock model. Layers get there in three ways:

- A `ConvertedLayer` replaces linear layers. It is saved as those, with its routing beside them.
- A `MixtureOfExperts` that was put in by hand has no stock form, so its checkpoint is guarded.
- An `Added` layer is only a new child module, and leaves the stock weights as they are. Every entry
  under its own name is routing. Its class puts it back: see `Added.install`.

Each byte of JSON is two floats from 0 to 15. So a record survives what people do to all entries of
a `state_dict`: sums, means and moving averages, also in 16 bits.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bidroute._utils.options import find, kind_of
from bidroute._utils.tensors import FullPrecisionBuffers
from bidroute.checkpoint import patches

FORMAT = 2
KEY = "bidroute"
# Records of one kind of layer have one size, so that any can be loaded in place of any other.
_BYTES = 1024
DAMAGED = (
    f"An entry {KEY!r} of this state_dict is damaged. Keep it as it was saved, and average only "
    "models that were built alike, or that come from one call of convert or of time_experts."
)


class Recorded(FullPrecisionBuffers):
    """A module whose `state_dict` says how it was built, and in which format.

    Attributes:
        settings: The entries of `record` that must be this module's own in any that it loads.
    """

    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, extra_bytes: int = 0) -> None:
        super().__init__()
        # It only keeps the place, since loaders look up each entry of a state_dict in its module.
        self.register_buffer(KEY, torch.zeros(_BYTES + extra_bytes, 2, dtype=torch.uint8))
        patches.apply(Recorded)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        patches.apply(Recorded)

    @property
    def device(self) -> torch.device:
        """Where this module's buffers are."""
        return self.get_buffer(KEY).device

    def move_record(self, device: torch.device) -> None:
        """Keep the record where the weights are, and leave all else where it is."""
        setattr(self, KEY, torch.zeros_like(self.get_buffer(KEY), device=device))

    def record(self) -> dict[str, Any]:
        """What it takes to build this module again."""
        raise NotImplementedError

    def migrate(self, record: dict[str, Any], state: dict[str, Any], prefix: str) -> None:
        """Bring a `record` of an earlier format, and the `state` around it, to today's in place."""

    def load_record(self, record: dict[str, Any]) -> None:
        """Take over what a saved record holds."""

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        """Check this module's entries of a `state_dict`, and bring them to today's format."""
        if (saved := state.get(prefix + KEY)) is None or saved.is_meta:
            return
        record, ours = read(saved), json.loads(json.dumps(self.record()))
        odd = [each for n in self.settings for each in _differences(n, record.get(n), ours[n])]
        if odd:
            raise ValueError(
                f"{prefix[:-1] or type(self).__name__} was saved with other settings: "
                f"{'; '.join(odd)}. Build it as it was saved, or let bidroute.restore build it."
            )
        if record["format"] < FORMAT:
            self.migrate(record, state, prefix)
        state[prefix + KEY] = self.encode(record).to(saved.device)

    def encode(self, record: dict[str, Any]) -> Tensor:
        """A `record` of this module as an entry of a `state_dict`, on the CPU."""
        record = {**record, "kind": kind_of(self), "format": FORMAT}
        return _encode(record, len(self.get_buffer(KEY)))

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        state[prefix + KEY] = self.encode(self.record()).to(self.device)

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        self.upgrade(state, prefix)
        if (saved := state.get(prefix + KEY)) is not None:
            if not saved.is_meta:
                self.load_record(read(saved))
            state[prefix + KEY] = torch.zeros_like(self.get_buffer(KEY), device=saved.device)
        super()._before_loading(state, prefix)


class Added(Recorded):
    """A layer that is added to a model as a new child, and holds none of the stock weights.

    Records name their class, so renaming a subclass changes the format.
    """

    kinds: ClassVar[dict[str, type[Added]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Added.kinds[cls.__name__] = cls

    @classmethod
    def install(cls, model: nn.Module, name: str, record: dict[str, Any], undo: ExitStack) -> None:
        """Build a layer from its `record`, and add it to `model` at `name`, with any hooks.

        The caller loads its state afterwards. Closing `undo` must take it out again. `model` may
        have another head or wrapper than the saved one, so a record names modules relatively.
        Layers are installed in the order in which they were saved, after those of other kinds.
        """
        raise NotImplementedError


def read(tensor: Tensor) -> dict[str, Any]:
    """Decode a record."""
    codes = tensor.cpu().float().round().long()
    if codes.ndim == 2:  # Format 1 had whole bytes.
        codes = 16 * codes[:, 0] + codes[:, -1]
    try:
        record: dict[str, Any] = json.loads(bytes(codes.tolist()))
    except (ValueError, TypeError) as error:
        raise ValueError(DAMAGED) from error
    check_format(record["format"])
    return record


def amended(tensor: Tensor, **changes: Any) -> Tensor:
    """An encoded record, with these entries changed."""
    return _encode(read(tensor) | changes, len(tensor))


def read_all(state: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """The records in a `state_dict`, by their modules' names."""
    keys = (key for key in state if key.rpartition(".")[2] == KEY)
    return {key.rpartition(".")[0]: read(state[key]) for key in keys}


def upgraded(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state_dict` in today's format, for a `model` that has its routed layers."""
    state = dict(state_dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Recorded):
            module.upgrade(state, f"{name}." if name else "")
    return state


def check_format(version: int) -> None:
    """Raise if a later bidroute saved this."""
    if version > FORMAT:
        raise ValueError(
            f"This model was saved in format {version}, and this bidroute reads up to {FORMAT}. "
            "Upgrade bidroute."
        )


def _encode(record: dict[str, Any], size: int) -> Tensor:
    text = json.dumps(record).encode()
    if len(text) > size:
        raise ValueError(
            f"The options of a routed layer take {len(text)} bytes as JSON, and can take {size}. "
            "Keep large settings in buffers."
        )
    codes = torch.tensor(list(text.ljust(size)), device="cpu")
    return torch.stack([codes // 16, codes % 16], 1).float()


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
