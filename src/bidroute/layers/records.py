"""Small JSON records that travel in a `state_dict`, as byte tensors that any format can hold.

A record lets `restore` build its layer again in a stock model. Layers get there in three ways:

- A `ConvertedLayer` replaces linear layers. It is saved as those, with its routing beside them.
- A `MixtureOfExperts` that was put in by hand has no stock form, so its checkpoint is guarded.
- An `Added` layer is only a new child module, and leaves the stock weights as they are. Every entry
  under its own name is routing. Its class puts it back: see `Added.install`.
"""

import json
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bidroute._utils.precision import FullPrecisionBuffers
from bidroute.layers.guard import guard_saving

FORMAT = 2
KEY = "bidroute"
# Records of one kind of layer have one size, so that any can be loaded in place of any other.
_BYTES = 1024


class Recorded(FullPrecisionBuffers):
    """A module whose `state_dict` says how it was built, and in which format.

    Attributes:
        settings: The entries of `record` that must be this module's own in any that it loads.
    """

    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, extra_bytes: int = 0) -> None:
        super().__init__()
        self.register_buffer(KEY, torch.zeros(_BYTES + extra_bytes, dtype=torch.uint8))
        guard_saving(Recorded)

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
        """Bring this module's entries of a `state_dict` to today's format, in place."""
        if (saved := state.get(prefix + KEY)) is not None:
            record = read(saved)
            if record["format"] < FORMAT:
                self.migrate(record, state, prefix)
            state[prefix + KEY] = self._encode(record, saved.device)

    def _encode(self, record: dict[str, Any], device: torch.device) -> Tensor:
        text = json.dumps({**record, "kind": type(self).__name__, "format": FORMAT}).encode()
        size = len(self.get_buffer(KEY))
        if len(text) > size:
            raise ValueError(
                f"The options of a routed layer take {len(text)} bytes as JSON, and can take "
                f"{size}. Keep large settings in buffers."
            )
        return torch.tensor(list(text.ljust(size)), dtype=torch.uint8, device=device)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = self._encode(self.record(), self.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.upgrade(state, prefix)
        if prefix + KEY in state:
            self.load_record(read(state[prefix + KEY]))
        super()._load_from_state_dict(state, prefix, *rest)


class Added(Recorded):
    """A layer that is added to a model as a new child, and holds none of the stock weights.

    Records name their class, so renaming a subclass changes the format.
    """

    kinds: ClassVar[dict[str, type["Added"]]] = {}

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
    """Decode a record, also one that was averaged with copies of itself along with weights."""
    try:
        record: dict[str, Any] = json.loads(bytes(tensor.float().round().byte().tolist()))
    except ValueError as error:
        raise ValueError(
            f"An entry {KEY!r} of this state_dict is damaged. Keep it as it was saved."
        ) from error
    check_format(record["format"])
    return record


def check_format(version: int) -> None:
    """Raise if a later bidroute saved this."""
    if version > FORMAT:
        raise ValueError(
            f"This model was saved in format {version}, and this bidroute reads up to {FORMAT}. "
            "Upgrade bidroute."
        )
