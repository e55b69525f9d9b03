"""`convert`: find, split, check, fit."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probing import evaluating
from bidroute.conversion.replacing import replace_layers
from bidroute.conversion.surgery import unfuse
from bidroute.conversion.tuning import Tuner
from bidroute.fitting.loop import fit
from bidroute.fitting.losses import DISTANCES, main_tensor
from bidroute.pricing.calibration import CALIBRATION_BATCHES

_STATISTICS_BATCHES = 16


def convert(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    steps: int = 200,
    tune_steps: int = 0,
    tune_lr: float = 1e-4,
    layers: Sequence[str] | None = None,
    num_experts: int = 24,
    loss: str = "auto",
    forward: Forward = call,
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Turn the feed-forward layers of a trained `model` into bidding experts. Returns `model`.

    It works in place and needs no labels. The result is calibrated, with its dial at
    `target_compute`. After an error or Ctrl-C the model is as it was.

    Args:
        model: Any module whose MLPs are made of linear layers.
        batches: A few thousand samples, in tensors, tuples of positional arguments or dicts of
            keyword arguments. They are shuffled, and repeated as needed.
        target_compute: The budget to fit for.
        steps: How many batches to fit the bids on.
        tune_steps: How many more to also tune the experts on, which helps at low budgets. With
            none, compute 1 gives the original's outputs.
        tune_lr: The peak learning rate of that tuning.
        layers: Names or `*` patterns of the modules to convert within. By default, all.
        num_experts: About how many experts to cut each layer into.
        loss: `"kl"`, `"mse"` or `"auto"`, as in `fit_bids`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Examples:
        >>> from bidroute import set_compute
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> x = torch.randn(100, 16)
        >>> before = model(x)
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> set_compute(model, 1.0)
        >>> torch.allclose(model(x), before, atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    target = checks.number("target_compute", target_compute, 0, 1)
    checks.whole("steps", steps, 2)
    checks.whole("tune_steps", tune_steps, 0)
    checks.whole("num_experts", num_experts)
    checks.number("tune_lr", tune_lr)
    checks.choice("loss", loss, DISTANCES)
    data = Batches(batches, max(steps + tune_steps, CALIBRATION_BATCHES))
    sample = data.sample(_STATISTICS_BATCHES)

    def run(batch: Any) -> Any:
        with torch.no_grad(), evaluating(model.modules()):
            return forward(model, batch)

    with ExitStack() as undo:
        unfuse(model, undo)
        teacher = _twin(model) if tune_steps else None
        splits = replace_layers(model, run, sample, layers, num_experts, target, mask, undo)
        if tune_steps and any(layer.bias.element_size() < 4 for layer, _ in splits):
            raise ValueError(
                "Tuning's small updates would vanish in 16-bit weights. Convert model.float(), "
                "under torch.autocast if you like, and cast it back afterwards."
            )
        total, outputs = steps + tune_steps, main_tensor(run(sample[0])).shape[-1]
        tuner = Tuner(splits, steps, tune_steps, tune_lr, outputs)
        fit(model, data, target, total, loss, forward, teacher=teacher, companion=tuner)
        undo.pop_all()
    return model


def _twin(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the model's tensors."""
    return copy.deepcopy(
        model, {id(t): t for t in chain(model.parameters(), model.buffers())}
    ).eval()
