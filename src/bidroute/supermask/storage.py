"""Saves a masked model with each mask at one bit a weight."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute.checkpoint.records import FORMAT, check_format
from bidroute.supermask.masks import (
    Mask,
    check_fit,
    fixed_masks,
    load_unmasked,
    maskable,
    plain_state,
    put_mask,
)

_PLACES = torch.arange(8, dtype=torch.uint8, device="cpu")


def save(model: nn.Module, path: str | Path, *, weights: bool = True) -> None:
    """Write the masks of `model` and its state, with shared weights once.

    A learned mask is saved as it is in eval mode. To resume training it, save a `state_dict`.
    With `weights=False` the masked weights are left out, for a model that a seed builds again.
    """
    masks = fixed_masks(model)
    left_out = set() if weights else {weight.key for weight in masks}
    saved = {
        "format": FORMAT,
        "state": {key: t for key, t in plain_state(model).items() if key not in left_out},
        "masks": {
            w.name: (_pack(m.kept), list(m.kept.shape), m.frozen, float(m.scale))
            for w, m in masks.items()
        },
    }
    unfinished = Path(f"{path}.tmp")
    torch.save(saved, unfinished)
    unfinished.replace(path)


def load(model: nn.Module, path: str | Path) -> nn.Module:
    """Give `model`, masked or not, what `save` wrote, with the masks fixed. Returns `model`."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict) or saved.keys() != {"format", "state", "masks"}:
        raise ValueError(
            f"{path} was not written by supermask.save. For a state_dict, use torch.load."
        )
    check_format(saved["format"])
    weights = maskable(model, saved["masks"]) if saved["masks"] else {}
    own, state = plain_state(model), saved["state"]
    keys = {name: weight.key for name, weight in weights.items()}
    shapes = {key: torch.empty(saved["masks"][n][1], device="meta") for n, key in keys.items()}
    check_fit(model, state | shapes, str(path))

    load_unmasked(model, {key: own[key] for key in keys.values()} | state)
    for name, weight in weights.items():
        bits, _, frozen, scale = saved["masks"][name]
        like = own[weight.key]
        put_mask(weight, Mask(_unpack(bits, like), frozen.to(like), scale))
    return model


def _pack(mask: Tensor) -> Tensor:
    bits = F.pad(mask.flatten().cpu(), (0, -mask.numel() % 8)).view(-1, 8)
    return (bits.byte() << _PLACES).sum(1, dtype=torch.uint8)


def _unpack(packed: Tensor, like: Tensor) -> Tensor:
    bits = (packed[:, None] >> _PLACES) & 1
    return bits.flatten()[: like.numel()].view(like.shape).to(like.device, torch.bool)
