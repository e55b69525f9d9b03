"""The one writer and the one reader of records: JSON that says how a layer was built.

A record is an entry of the `state_dict`, beside its layer's tensors, so every saver takes it along.
Each byte is two floats from 0 to 15. That way it survives what people do to all entries of a
`state_dict`: sums, means and moving averages, also in 16 bits.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

type State = Mapping[str, Tensor]
type Records = Mapping[str, dict[str, Any]]  # by their modules' names

FORMAT = 3
KEY = "bidroute"
NOTES = "bidroute.notes"  # the entry of a record for `Recorded.notes`
DAMAGED = (
    f"An entry {KEY!r} of this state_dict is damaged. Keep it as it was saved, and average only "
    "models that were built alike, or that come from one call of convert or of time_experts."
)


def write(record: Mapping[str, Any], size: int = 0) -> Tensor:
    """Encode a record on the CPU, in at least `size` bytes."""
    codes = torch.tensor(list(json.dumps(record).encode().ljust(size)), device="cpu")
    return torch.stack([codes // 16, codes % 16], 1).float()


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
    return write(read(tensor) | changes, len(tensor))


def read_all(state: State) -> dict[str, dict[str, Any]]:
    """The records in a `state_dict`, by their modules' names."""
    keys = (key for key in state if key.rpartition(".")[2] == KEY)
    return {key.rpartition(".")[0]: read(state[key]) for key in keys}


def check_format(version: int) -> None:
    """Raise if a later bidroute saved this."""
    if version > FORMAT:
        raise ValueError(
            f"This model was saved in format {version}, and this bidroute reads up to {FORMAT}. "
            "Upgrade bidroute."
        )


def under(state: State, prefix: str) -> dict[str, Tensor]:
    """The entries that start with `prefix`, without it."""
    return {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}


def prefixed(prefix: str, state: State) -> dict[str, Tensor]:
    """The entries, with `prefix` before each key."""
    return {prefix + key: tensor for key, tensor in state.items()}


def relative(name: str, origin: str) -> str:
    """A module's `name` as seen from another, with one dot for each level above that.

    Records name modules this way, so they hold in any wrapper around the model.

    Examples:
        >>> relative("layer.intermediate.dense", "layer.output.dense")
        '..intermediate.dense'
    """
    ours, theirs = name.split("."), origin.split(".")
    shared = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return "." * (len(theirs) - shared) + ".".join(ours[shared:])


def absolute(name: str, origin: str) -> str:
    """The inverse of `relative`."""
    levels = len(name) - len(name.lstrip("."))
    return ".".join([*origin.split(".")[:-levels], name[levels:]])


def baked_in(state: State) -> set[str]:
    """The stock names of parametrized weights. A supermask saves its weight's value under those."""
    originals = (re.fullmatch(r"(.*)parametrizations\.(\w+)\.original", key) for key in state)
    return {match[1] + match[2] for match in originals if match}
