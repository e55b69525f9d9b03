"""The one loop that fits parameters, and distillation on top of it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.progress import progress
from bidroute.pricing.demand import demand_at
from bidroute.pricing.market import Market
from bidroute.routes.losses import distances
from bidroute.routes.task import Task

type Gradients = dict[Tensor, Tensor]

# Distances have a heavy tail, so the loss is their root. Below this share of the mean it is linear.
_FLOOR = 0.03


class Group(NamedTuple):
    """Parameters that train at one rate, and whose gradient is clipped to a norm of 1."""

    parameters: list[Tensor]
    lr: float  # at its peak
    start: int = 0  # the first step
    weight_decay: float = 0


def train[Batch](
    groups: Sequence[Group],
    batches: Iterable[Batch],
    steps: int,
    gradients: Callable[[int, Batch, list[Tensor]], Gradients],
    *,
    warmup: int,
    decay: float,
) -> int:
    """Take a step of AdamW for each batch. Returns how many had gradients.

    Args:
        groups: What to train. The caller resets `requires_grad` afterwards.
        batches: One for each step.
        steps: How many there are.
        gradients: Given the step, its batch and the parameters that train by now.
        warmup: Over how many steps a group's rate rises.
        decay: Over which share of all steps, at the end, the rates fall.
    """
    # 16 bits would round the updates away. Aliases also keep the user's own `grad` as it is.
    precise = {
        p: p.detach().to(torch.promote_types(p.dtype, torch.float32))
        for group in groups
        for p in group.parameters
    }
    optimizer = torch.optim.AdamW(
        [
            {"params": [precise[p] for p in group.parameters], "weight_decay": group.weight_decay}
            for group in groups
        ]
    )
    taken = 0
    for step, batch in enumerate(batches):
        active = [p.requires_grad_() for g in groups if step >= g.start for p in g.parameters]
        if not (grads := gradients(step, batch, active)):
            continue
        for parameter, grad in grads.items():
            precise[parameter].grad = grad.to(precise[parameter].dtype, copy=True)
        for group, options in zip(groups, optimizer.param_groups, strict=True):
            pace = min((step + 1 - group.start) / warmup, 1, (1 - step / steps) / decay)
            options["lr"] = group.lr * max(pace, 0)
            nn.utils.clip_grad_norm_(options["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for parameter in grads:
            if parameter.element_size() < 4:
                parameter.detach().copy_(precise[parameter])
        taken += 1
    return taken


def gradients_of(loss: Tensor, parameters: list[Tensor]) -> Gradients:
    """For those of the `parameters` that the loss depends on."""
    grads = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {p: grad for p, grad in zip(parameters, grads, strict=True) if grad is not None}


def distil(task: Task, group: Group, steps: int, price: float) -> None:
    """Train a `group` to keep the model's output. The `price` then follows the budget."""
    model, market, total = task.model, Market(task.model), 0.0

    def gradients(step: int, batch: Any, parameters: list[Tensor]) -> Gradients:
        nonlocal price, total
        expected = task.expected(batch)
        with demand_at(market, price) as demand:
            apart = distances(task.loss, model, partial(task.forward, model, batch), expected)
        if not demand.empty:
            price *= math.exp(0.3 * (demand.curve().log_price(task.target) - math.log(price)))
        if not (apart.requires_grad and apart.numel()):  # Every bid has won.
            return {}
        total += apart.mean().item()
        if not math.isfinite(total):
            raise ValueError("The model's output isn't finite. Check batches, and tune_lr.")
        return gradients_of((apart / (total / (step + 1) or 1) + _FLOOR).sqrt().mean(), parameters)

    batches = progress(task.batches.shuffled(steps), steps, "matching the original")
    train([group], batches, steps, gradients, warmup=5, decay=1)


def check_tunable(weights: Iterable[Tensor]) -> None:
    """Raise if tuning would be lost on these weights."""
    if any(weight.element_size() < 4 for weight in weights):
        raise ValueError(
            "Tuning's small updates would vanish in 16-bit weights. Convert model.float(), "
            "under torch.autocast if you like, and cast it back afterwards."
        )
