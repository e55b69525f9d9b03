"""A few numbers that tell whether a model's weights are still those that its dial was found for.

A hash would not do, since a cast to 16 bits must pass. So each parameter adds a few random
projections of a sample of its entries, and the sums may move by as much as rounding explains.
"""

import functools
import sys

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bidroute.layers.base import routed_layers
from bidroute.routers.auction import FINGERPRINT_SIZE

_ENTRIES = 256
# Smaller samples count for less, since float16 flushes them to zero.
_SMALL = 0.01
# How far one parameter may move the sums: by rounding to 16 bits, and otherwise.
_HALF_ROUNDING = 0.005
_ROUNDING = 1e-5


def stamp(model: nn.Module) -> None:
    """Note in each auction of `model` that its dial is for these weights."""
    sums, _ = _project(model)
    for name, layer in routed_layers(model).items():
        if layer.auction is not None:
            layer.auction.fingerprint.copy_(sums)
            layer.auction.fingerprint_depth.fill_(len(_parts(name)) - _wrappers(model))


def outgrown(model: nn.Module) -> bool:
    """Whether the weights have changed since `stamp`, as far as this rank can read them."""
    found: dict[nn.Module, tuple[Tensor, float]] = {}
    for name, layer in routed_layers(model).items():
        if layer.auction is None or not layer.auction.fingerprint.any():
            continue
        above = len(_parts(name)) - round(layer.auction.fingerprint_depth.item())
        if above < 0:  # `model` is only a part of what was calibrated.
            continue
        scope = model.get_submodule(".".join(_parts(name)[:above]))
        if scope not in found:
            if any(p.is_meta or _sharded(p) for p in scope.parameters()):
                return False
            found[scope] = _project(scope)
        (sums, slack), saved = found[scope], layer.auction.fingerprint.cpu()
        if _fits_16_bits(saved):
            slack += _HALF_ROUNDING * _rms(saved)
        if not _rms(sums - saved) <= slack:
            return True
    return False


@torch.no_grad()
def _project(model: nn.Module) -> tuple[Tensor, float]:
    """The sums, and how far rounding can have moved them. Offloaded weights give zeros."""
    if any(p.is_meta for p in model.parameters()):
        return torch.zeros(FINGERPRINT_SIZE, device="cpu"), 0
    samples = [_sample(p) for p in _weights(model)]
    rows = pad_sequence([*samples, torch.zeros(_ENTRIES, device="cpu").float()], batch_first=True)
    signs, angles = _directions()
    norms = rows.norm(dim=1, keepdim=True) + _SMALL
    # Dividing by the norm makes every parameter count the same, and hides a change of scale. So
    # each projection is also weighted by a cosine of that scale, and of the parameter's place.
    turns = norms.log() + angles * torch.arange(1, len(rows) + 1, device="cpu")[:, None]
    sums = ((rows[:, None] * signs).sum(-1) / norms * turns.cos()).sum(0)
    slack = torch.where(_fits_16_bits(rows), _HALF_ROUNDING, _ROUNDING) * rows.any(1)
    return sums, float(slack.float().norm())


def _weights(model: nn.Module) -> list[Tensor]:
    """The floating-point parameters, less those of LoRA adapters that add nothing yet."""
    idle = {
        parameter
        for module in model.modules()
        if hasattr(module, "lora_B") and not any(p.any() for p in module.lora_B.parameters())  # type: ignore[union-attr]
        for factors in (module.lora_A, module.lora_B)
        for parameter in factors.parameters()  # type: ignore[union-attr]
    }
    return [p for p in model.parameters() if p.is_floating_point() and p not in idle]


def _sample(parameter: Tensor) -> Tensor:
    whole = parameter.full_tensor() if _sharded(parameter) else parameter  # type: ignore[attr-defined]
    stride = whole.numel() // _ENTRIES | 1  # An odd one doesn't stay in one column.
    entries: Tensor = whole.flatten()[::stride][:_ENTRIES]
    return entries.to("cpu", torch.float32).nan_to_num(0, 0, 0)


@functools.cache
def _directions() -> tuple[Tensor, Tensor]:
    """Signs [sums, entries] and angles [sums], from a formula that no release of torch changes."""
    squares = torch.arange(FINGERPRINT_SIZE * _ENTRIES, device="cpu") ** 2
    signs = torch.where(squares * 7919 % 10007 % 2 == 0, 1, -1).view(FINGERPRINT_SIZE, _ENTRIES)
    return signs.float(), torch.arange(2, FINGERPRINT_SIZE + 2, device="cpu").float().sqrt()


def _fits_16_bits(rows: Tensor) -> Tensor:
    return (rows.half() == rows).all(-1) | (rows.bfloat16() == rows).all(-1)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _sharded(parameter: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(parameter, module.DTensor)


def _parts(name: str) -> list[str]:
    return name.split(".") if name else []


def _wrappers(model: nn.Module) -> int:
    """How many modules, such as DDP's or a SentenceTransformer, add no weights to the model."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    bare = len(children) == 1 and next(model.parameters(recurse=False), None) is None
    return 1 + _wrappers(children[0]) if bare else 0
