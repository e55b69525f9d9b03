"""A few numbers that tell whether a model's weights are still those that its dial was found for.

A hash would not do, since a cast to 16 bits must pass. So each parameter adds a few random
projections of a sample of its entries, and the sums may move by as much as rounding explains.
Quantising to 8 bits is rounding too, so quantised weights are read as the values they stand for.

The allowance for rounding hides small changes: under about 1% in 16 bits, and more in 8. With one
scale for a whole matrix, it can hide a replaced layer. Sharded and offloaded weights aren't read,
so there only a controller's step outdates the dial.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bidroute._utils import quantizers
from bidroute._utils.tensors import gathered, sharded, take
from bidroute.core.auction import FINGERPRINT_SIZE
from bidroute.core.layer import RoutedLayer, routed_layers
from bidroute.experts.base import Experts
from bidroute.experts.int8 import as_stored, int8_of, weight_names
from bidroute.moe.mixture import MixtureOfExperts

_ENTRIES = 256
# Smaller samples count for less, since float16 flushes them to zero.
_SMALL = 0.01
# How far one parameter may move the sums: by rounding to 16 bits, and otherwise.
_HALF_ROUNDING = 0.005
_ROUNDING = 1e-5
# The most that a grid moves a projection, in steps for each entry: 1.5 times the usual 12 ** -0.5.
_GRID_ROUNDING = 0.43


class _Sample(NamedTuple):
    """Some entries of a weight."""

    entries: Tensor
    step: float = 0  # of the grid that they were rounded to, if they are quantised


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
            if any(p.is_meta or sharded(p) for p in scope.parameters()):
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
    blank = _Sample(torch.zeros(_ENTRIES, device="cpu").float())
    samples = [*_samples(model), *_timings(model), blank]
    rows = pad_sequence([each.entries for each in samples], batch_first=True)
    signs, angles = _directions()
    norms = rows.norm(dim=1, keepdim=True) + _SMALL
    # Dividing by the norm makes every parameter count the same, and hides a change of scale. So
    # each projection is also weighted by a cosine of that scale, and of the parameter's place.
    turns = norms.log() + angles * torch.arange(1, len(rows) + 1, device="cpu")[:, None]
    sums = ((rows[:, None] * signs).sum(-1) / norms * turns.cos()).sum(0)
    grids = rows.new_tensor([each.step * len(each.entries) ** 0.5 for each in samples])
    slack = torch.where(_fits_16_bits(rows) | (grids > 0), _HALF_ROUNDING, _ROUNDING) * rows.any(1)
    slack = slack + _GRID_ROUNDING * grids / norms[:, 0]
    return sums, float(slack.float().norm())


def _samples(model: nn.Module) -> Iterator[_Sample]:
    """Of the floating-point parameters, in the order that they had before any was quantised."""
    seen: set[Tensor] = _idle_adapters(model)
    tables: dict[torch.Size, list[Tensor]] = {}  # the entries of embeddings, by their shapes
    sliced = {m for m in model.modules() if isinstance(m, Experts) and m.sources}
    lent = {source for experts in sliced for source in experts.sources}
    for module in model.modules():
        if module in sliced:
            yield from _stacked_samples(module)
            continue
        for name, weight in quantizers.parameters_of(module).items():
            if module in lent and name in ("weight", "bias"):
                continue
            if weight is None:
                yield from _int8_sample(module, name)
            elif quantizers.made(weight):
                values, step = quantizers.read(weight)
                entries = _entries(values)
                # A quantiser gives an output layer its own copy of an embedding that it shared.
                if all(_rms(entries - each) > step for each in tables.get(values.shape, [])):
                    yield _Sample(entries, step)
            elif weight.is_floating_point() and weight not in seen:
                seen.add(weight)
                yield _Sample(entries := _entries(weight))
                if isinstance(module, nn.Embedding):
                    tables.setdefault(weight.shape, []).append(entries)


def _stacked_samples(experts: Any) -> Iterator[_Sample]:
    """Of sliced experts, just as if they had stacks of their own. So the dial survives stacking."""
    steps = [0.0]

    def values(weight: Tensor) -> Tensor:
        if quantizers.made(weight):
            weight, step = quantizers.read(weight)
            steps.append(step)
        return gathered(weight)

    for parts in experts.as_if_stacked(values):
        yield _Sample(_entries(*parts), max(steps) if parts[0].ndim == 3 else 0)


def _timings(model: nn.Module) -> Iterator[_Sample]:
    """Of the costs that don't follow from the weights. A budget is a share of all layers' costs."""
    for layer in model.modules():
        if isinstance(layer, MixtureOfExperts) and layer.meter.timed is not None:
            yield _Sample(_entries(layer.costs))


def _int8_sample(module: nn.Module, name: str) -> Iterator[_Sample]:
    """Of the weight that `module` had under this `name`, if `quantize_experts` took it."""
    if (int8 := int8_of(module)) is not None and name in (names := weight_names(module)):
        rows, scales = int8.pairs[names.index(name)]
        both = (as_stored(module, t) for t in (rows, scales.unsqueeze(-1).expand_as(rows)))
        codes, steps = map(_entries, both)
        yield _Sample(codes * steps, _rms(steps))


def _idle_adapters(model: nn.Module) -> set[Tensor]:
    """The parameters of LoRA adapters that add nothing yet."""
    return {
        parameter
        for module in model.modules()
        if hasattr(module, "lora_B") and not any(p.any() for p in module.lora_B.parameters())  # type: ignore[union-attr]
        for factors in (module.lora_A, module.lora_B)
        for parameter in factors.parameters()  # type: ignore[union-attr]
    }


def _entries(*parts: Tensor) -> Tensor:
    """Evenly spaced entries of a weight, or of `torch.cat(parts, 1)` without making it."""
    total, device = len(parts) * parts[0].numel(), parts[0].device
    stride = total // _ENTRIES | 1  # An odd one doesn't stay in one column.
    places = torch.arange(0, total, stride, device=device)[:_ENTRIES]
    run = max(parts[0].shape[1:].numel(), 1)
    turn = places // run
    own = turn // len(parts) * run + places % run
    entries = torch.stack([take(gathered(part), own) for part in parts])
    entries = entries.gather(0, turn[None] % len(parts))[0]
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


def _parts(name: str) -> list[str]:
    """Without the level that PEFT's wrapper around a linear layer adds."""
    return [part for part in name.split(".") if part not in ("", "base_layer")]


def _wrappers(model: nn.Module) -> int:
    """How many modules, such as DDP's or a SentenceTransformer, add no weights to the model."""
    children = [child for child in model.children() if any(map(_counts, child.modules()))]
    return 1 + _wrappers(children[0]) if len(children) == 1 and not _has_weights(model) else 0


def _counts(module: nn.Module) -> bool:
    """A routed layer may have only buffers, and must lie within what it is stamped for."""
    return isinstance(module, RoutedLayer) or _has_weights(module)


def _has_weights(module: nn.Module) -> bool:
    own = next(module.parameters(recurse=False), None)
    return own is not None or quantizers.changed(module) or int8_of(module) is not None
