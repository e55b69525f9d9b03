"""Small JSON records that travel in a `state_dict`, as byte tensors that any format can hold."""

import json
from typing import Any

import torch
from torch import Tensor

from bidroute._utils.precision import FullPrecisionBuffers
from bidroute.layers.guard import guard_saving

FORMAT = 2
KEY = "bidroute"
# Records of one kind of layer have one size, so that any can be loaded in place of any other.
_BYTES = 1024


class Recorded(FullPrecisionBuffers):
    """A module whose `state_dict` says how it was built, and in which format."""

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
        text = json.dumps({**record, "format": FORMAT}).encode()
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
