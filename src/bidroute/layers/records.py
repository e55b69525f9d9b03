"""Small JSON records that travel in a `state_dict`, as byte tensors that any format can hold."""

import json
from typing import Any

import torch
from torch import Tensor

from bidroute._utils.precision import FullPrecisionBuffers
from bidroute.layers.guard import guard_saving

FORMAT = 1
KEY = "bidroute"
# One size for all, so that any record can be loaded in place of any other.
_BYTES = 512


class Recorded(FullPrecisionBuffers):
    """A module whose `state_dict` says how it was built, and in which format."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(KEY, torch.zeros(_BYTES, dtype=torch.uint8))
        guard_saving(Recorded)

    def record(self) -> dict[str, Any]:
        """What it takes to build this module again."""
        raise NotImplementedError

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = json.dumps({"format": FORMAT, **self.record()}).encode().ljust(_BYTES)
        destination[prefix + KEY] = self.get_buffer(KEY).new_tensor(list(text))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + KEY in state_dict:
            read(state_dict[prefix + KEY])
        super()._load_from_state_dict(state_dict, prefix, *rest)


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
