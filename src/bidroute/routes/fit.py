"""Trains some parameters of a routed model to give what a teacher gives, at a budget."""

import math

import torch
from torch import Tensor, nn

from bidroute._utils.progress import progress
from bidroute.pricing.demand import demand_at
from bidroute.pricing.market import Market
from bidroute.routes.losses import distances
from bidroute.routes.route import Task

# Distances have a heavy tail, so the loss is their root. Below this share of the mean it is linear.
_FLOOR = 0.03


def distil(
    task: Task,
    teacher: nn.Module,
    steps: int,
    parameters: list[Tensor],
    lr: float,
    price: float,
) -> None:
    """Train these `parameters`, at a peak rate of `lr`.

    The teacher runs at price 0. The model starts at `price`, which then follows the budget.
    """
    model, batches, forward, loss, target = task
    market, teachers = Market(model), Market(teacher)
    optimizer = torch.optim.Adam([p.requires_grad_() for p in parameters])
    total = 0.0
    for step, batch in enumerate(progress(batches.shuffled(steps), steps, "distilling")):
        with torch.no_grad(), teachers.at(0):
            expected = forward(teacher, batch)
        with demand_at(market, price) as demand:
            apart = distances(loss, model, lambda: forward(model, batch), expected)  # noqa: B023
        if not demand.empty:
            price *= math.exp(0.3 * (demand.curve().log_price(target) - math.log(price)))
        if not (apart.requires_grad and apart.numel()):  # No token was joined.
            continue
        total += apart.mean().item()
        if not math.isfinite(total):
            raise ValueError("The model's output isn't finite. Check batches, and tune_lr.")
        rooted = (apart / (total / (step + 1) or 1) + _FLOOR).sqrt().mean()
        grads = torch.autograd.grad(rooted, parameters, allow_unused=True)
        before = [p.grad for p in parameters]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 5, 1 - step / steps)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        for parameter, own in zip(parameters, before, strict=True):
            parameter.grad = own
