"""Lottery tickets: a mask, and the values that kept and pruned weights start from."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.supermask.criteria import select
from bidroute.supermask.masks import (
    Mask,
    check_fit,
    initial_weight,
    load_unmasked,
    maskable,
    put_mask,
)


@torch.no_grad()
def apply(
    model: nn.Module,
    masks: Mapping[str, Tensor],
    initial: Mapping[str, Tensor],
    *,
    kept: str = "rewind",
    keep_sign: bool = False,
    pruned: str = "zero",
    seed: int = 0,
) -> nn.Module:
    """Take the trained `model` back to `initial`, under `masks`. Returns `model`.

    Args:
        model: The trained model.
        masks: From `select`, or your own.
        initial: The model's `state_dict` before training.
        kept: What kept weights start from. `"rewind"`: their initial values. `"redraw"`: draws from
            all the layer's initial values. `"reshuffle"`: each other's initial values.
            `"constant"`: the deviation of the layer's initial values, with a random sign.
        keep_sign: Whether they take the sign of their own initial value.
        pruned: What the others are frozen at. `"zero"`; `"initial"`; or `"zero_if_shrunk"`, which
            is zero if training moved them toward zero, and else their initial value.
        seed: For the random choices of `kept`.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> initial = copy.deepcopy(model.state_dict())
        >>> int(apply(model, select(model, initial, keep=0.25), initial).weight.count_nonzero())
        1
    """
    checks.choice("kept", kept, ("rewind", "redraw", "reshuffle", "constant"))
    checks.choice("pruned", pruned, ("zero", "initial", "zero_if_shrunk"))
    generator, state, plans = torch.Generator().manual_seed(seed), dict(initial), {}
    for name, weight in maskable(model, masks).items():
        f = weight.value
        i, mask = initial_weight(initial, weight.key, f), masks[name].to(f.device, copy=True)
        if mask.shape != f.shape or mask.dtype != torch.bool:
            raise ValueError(
                f"The mask of {name!r} must be boolean, of shape {list(f.shape)}, got "
                f"{mask.dtype} of shape {list(mask.shape)}"
            )
        start = _start(kept, i.cpu(), mask.cpu(), generator).to(i)
        state[weight.key] = start.copysign(i) if keep_sign else start
        frozen = (
            i.new_zeros(())
            if pruned == "zero"
            else i * ((f.abs() >= i.abs()) | (pruned == "initial"))
        )
        plans[weight] = Mask(mask, frozen)

    check_fit(model, state, "initial")
    load_unmasked(model, state)
    for weight, plan in plans.items():
        put_mask(weight, plan)
    return model


def prune_iteratively(
    model: nn.Module,
    train: Callable[[nn.Module], object],
    *,
    rounds: int,
    rate: float = 0.2,
    **options: Any,
) -> dict[str, Tensor]:
    """Call `train(model)`, prune `rate` of what is left and rewind, `rounds` times over.

    Returns the last masks, and leaves `model` rewound under them, ready for its final training.
    `options` go to `select` and `apply`.
    """
    checks.whole("rounds", rounds)
    left = 1 - checks.number("rate", rate, 0, 1)
    starts = {
        name: options.pop(name) for name in ("kept", "keep_sign", "pruned") if name in options
    }
    options["layers"] = list(maskable(model, options.get("layers")))
    initial = copy.deepcopy(model.state_dict())
    # A dry run, so that a mistake in the options shows before any training.
    apply(copy.deepcopy(model), select(model, initial, 1, **options), initial, **starts)
    for done in range(1, rounds + 1):
        train(model)
        masks = select(model, initial, left**done, **options)
        apply(model, masks, initial, **starts, seed=options.get("seed", 0) + done)
    return masks


def _start(kept: str, i: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
    draw: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if kept == "redraw":
        return i.take(torch.randint(i.numel(), i.shape, **draw))
    if kept == "reshuffle":
        return i.masked_scatter(mask, i[mask][torch.randperm(int(mask.sum()), **draw)])
    if kept == "constant":
        return i.std(correction=0) * (2 * torch.randint(2, i.shape, **draw) - 1)
    return i
