"""Teaches value bids what frozen experts are worth."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import check_trainable
from bidroute._utils.progress import progress
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import CALIBRATION_BATCHES, find_dial
from bidroute.pricing.demand import Demand
from bidroute.pricing.market import Market, priced_market
from bidroute.routers import BiddingRouter
from bidroute.routes.losses import DISTANCES, distance
from bidroute.routes.mlp.students import Student, masks, teach
from bidroute.routes.route import Task

type Loss = str | Callable[[Any, Any], Tensor]

_FIRST_BUDGET = 0.9
# The share of the steps after which the straight-through gradient joins in.
_STRAIGHT_FROM = 0.4


class Companion(Protocol):
    """Trains other parameters on the same loss as the bids."""

    def prepare(self, step: int) -> list[Tensor]: ...

    def update(self, step: int, grads: dict[Tensor, Tensor], pace: float) -> None: ...


def fit_bids(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    steps: int = 300,
    loss: Loss = "auto",
    forward: Forward = call,
    lr: float = 1e-2,
    noise: float = 0.3,
    straight_through: bool = False,
) -> nn.Module:
    """Fit the value bids in `model`, calibrate it and set its dial. Returns `model`.

    A value bid estimates how much the loss would suffer without its expert. Only the bidders
    train, from scratch. After an error or Ctrl-C the model is as it was.

    Args:
        model: A module with `BiddingRouter(bids="value")` layers in it.
        batches: Tensors, tuples of positional arguments or dicts of keyword arguments. They are
            shuffled, and repeated if there are fewer than `steps`.
        target_compute: The budget to fit for, and to leave the dial at.
        steps: How many batches to train on.
        loss: `"kl"` or `"mse"` measure the distance to the model's own output with every expert
            on, and need no labels. `"auto"` is KL for outputs with a `logits` field, else squared
            error. Or your own `loss(output, batch)`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        lr: The bidders' peak learning rate.
        noise: The deviation of the noise on log-bids while fitting. More tries more sets of
            winners, which suits a few large experts.
        straight_through: Whether the later steps also follow the loss's gradient through the
            auction. That suits many small experts, and `convert` does it.

    Examples:
        >>> from bidroute import FeedForwardExperts, MixtureOfExperts, track
        >>> router = BiddingRouter(16, 8, bids="value")
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), router)
        >>> model = fit_bids(model, torch.randn(20, 256, 16).unbind(), target_compute=0.3, steps=20)
        >>> with track(model) as usage:
        ...     _ = model(torch.randn(4096, 16))
        >>> round(usage.compute, 1)
        0.3
    """
    options: dict[str, Any] = {"lr": lr, "noise": noise, "straight_through": straight_through}
    priced_market(model)
    check_trainable(model)
    data = Batches(batches, max(checks.whole("steps", steps, 2), CALIBRATION_BATCHES))
    fit(Task(model, data, forward, loss, target_compute), steps, **options)
    return model


def fit(
    task: Task,
    steps: int,
    *,
    lr: float = 1e-2,
    noise: float = 0.3,
    straight_through: bool = True,
    teacher: nn.Module | None = None,
    companion: Companion | None = None,
) -> None:
    """`fit_bids`, with another `teacher` than the model itself, and a `companion`."""
    model, batches, forward, loss, target_compute = task
    market = priced_market(model)
    target = market.check_budget("target_compute", target_compute)
    if not callable(loss):
        checks.choice("loss", loss, DISTANCES)
    students = _students(market, checks.number("noise", noise))
    parameters = [p for student in students for p in student.bidder.parameters()]
    optimizer = torch.optim.Adam(parameters, checks.number("lr", lr))

    def measure_loss(batch: Any) -> Tensor:
        if callable(loss):
            own: Tensor = loss(forward(model, batch), batch)
            return own
        with torch.no_grad():
            expected = forward(model if teacher is None else teacher, batch)
        return distance(loss, model, lambda: forward(model, batch), expected)

    price = 0.0
    with _restored_on_error(market):
        with task.training(), _auditioning(students):
            for step, batch in enumerate(progress(batches.shuffled(steps), steps, "fitting bids")):
                pace = min(1, (step + 1) / 10, 2 - 2 * step / steps)
                others = [p.requires_grad_() for p in companion.prepare(step)] if companion else []
                with market.at(price):
                    measured = measure_loss(batch)
                if not masks(students):  # The batch was all padding, or took another way.
                    continue
                grads = _gradients(measured, others, students)
                straight = straight_through and step >= _STRAIGHT_FROM * steps
                teach(students, grads[len(others) :], straight)
                optimizer.param_groups[0]["lr"] = lr * pace
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                if companion:
                    companion.update(step, dict(zip(others, grads, strict=False)), pace)

                demand = Demand(market, price)
                for student in students:
                    student.settle(demand)
                budget = target + max(_FIRST_BUDGET - target, 0) * max(1 - 3 * step / steps, 0)
                price = math.exp(demand.curve().log_price(budget))
        if not optimizer.state and target < 1:
            raise ValueError(
                "The loss never depended on which experts ran, so the bids learned nothing. Check "
                "the loss, that the experts are trained, and that batches reach them."
            )
        for student in students:
            student.hand_over()
        find_dial(model, batches.sample(CALIBRATION_BATCHES), forward, target=target)
        set_compute(model, target)


def _students(market: Market, noise: float) -> list[Student]:
    students = [
        Student(layer, layer.router, market.rates.get(layer, 0), noise)
        for layer in market.layers.values()
        if isinstance(layer, MixtureOfExperts)
        and isinstance(layer.router, BiddingRouter)
        and layer.router.bids == "value"
    ]
    if not students:
        raise ValueError(
            'No layer has value bids. Build its router with BiddingRouter(..., bids="value"), or '
            "train softmax bids with a LagrangianComputeController. After swap_experts, use "
            "bidroute.hf.fit_gates."
        )
    return students


def _gradients(loss: Tensor, others: list[Tensor], students: list[Student]) -> list[Tensor]:
    """The loss's gradients for `others`, then for the students' masks."""
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise ValueError(
            f"The loss must be a scalar tensor that depends on the routed layers, got {loss!r}. "
            "Neither it nor the model may detach their output."
        )
    return list(torch.autograd.grad(loss, [*others, *masks(students)], materialize_grads=True))


@contextmanager
def _auditioning(students: list[Student]) -> Iterator[None]:
    """Let the students route, in this thread."""
    with ExitStack() as stack:
        for student in students:
            stack.enter_context(student.layer.context.routing_by(student))
            stack.enter_context(student.layer.context.listening(student.note))
        yield


@contextmanager
def _restored_on_error(market: Market) -> Iterator[None]:
    routers = [getattr(layer, "router", auction) for layer, auction in market.auctions.items()]
    states = {router: copy.deepcopy(router.state_dict()) for router in routers}
    try:
        yield
    except BaseException:
        for router, state in states.items():
            router.load_state_dict(state)
        raise
