"""Teaches value bids what frozen experts are worth.

Each step computes the losers too, behind a 0/1 mask that is drawn from noisy bids. The mask's
gradient says what each expert is worth for each item, and `trial` turns that into a loss for the
bidders. One price serves all layers, so compute moves to those that need it. The budget falls from
0.9 to the target over the first third of the steps.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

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
from bidroute.routes.fit import Gradients, Group, gradients_of, train
from bidroute.routes.losses import DISTANCES, distance
from bidroute.routes.mlp.trial import TrialRouter, bid_loss, masks
from bidroute.routes.task import Task

type Loss = str | Callable[[Any, Any], Tensor]

_FIRST_BUDGET = 0.9
# The share of the steps after which the straight-through gradient joins in.
_STRAIGHT_FROM = 0.4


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

    A step takes about three forward passes with every expert on. In later training the bidders stay
    frozen, and a controller steers only their price.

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
    market = priced_market(model)
    check_trainable(model)
    target = market.check_budget("target_compute", target_compute)
    if not callable(loss):
        checks.choice("loss", loss, DISTANCES)
    data = Batches(batches, max(checks.whole("steps", steps, 2), CALIBRATION_BATCHES))
    rates = checks.number("lr", lr), checks.number("noise", noise)
    with _restored_on_error(market):
        fit(Task(model, data, forward, loss, target), steps, *rates, straight_through)
        find_dial(model, data.sample(CALIBRATION_BATCHES), forward, target=target)
        set_compute(model, target)
    return model


def fit(
    task: Task,
    steps: int,
    lr: float = 1e-2,
    noise: float = 0.3,
    straight_through: bool = True,
    others: Sequence[Group] = (),
) -> None:
    """The fitting of `fit_bids`, with `others` to train on the same loss."""
    model, market, price = task.model, priced_market(task.model), 0.0
    trials = _trials(market, noise)
    bidders: list[Tensor] = [p for trial in trials for p in trial.bidder.parameters()]
    taught = False

    def measure_loss(batch: Any) -> Tensor:
        run = partial(task.forward, model, batch)
        if callable(task.loss):
            own: Tensor = task.loss(run(), batch)
            return own
        return distance(task.loss, model, run, task.expected(batch))

    def gradients(step: int, batch: Any, parameters: list[Tensor]) -> Gradients:
        nonlocal price, taught
        with market.at(price):
            measured = measure_loss(batch)
        if not masks(trials):  # The batch was all padding, or took another way.
            return {}
        rest = parameters[len(bidders) :]
        grads = _gradients(measured, rest, trials)
        straight = straight_through and step >= _STRAIGHT_FROM * steps
        found = dict(zip(rest, grads, strict=False))
        if (lesson := bid_loss(trials, grads[len(rest) :], straight)) is not None:
            found, taught = found | gradients_of(lesson, bidders), True

        demand = Demand(market, price)
        for trial in trials:
            trial.settle(demand)
        head_start = max(_FIRST_BUDGET - task.target, 0) * max(1 - 3 * step / steps, 0)
        price = math.exp(demand.curve().log_price(task.target + head_start))
        return found

    with task.training(), _routing_by(trials):
        batches = progress(task.batches.shuffled(steps), steps, "fitting bids")
        train([Group(bidders, lr), *others], batches, steps, gradients, warmup=10, decay=0.5)
    if not taught and task.target < 1:
        raise ValueError(
            "The loss never depended on which experts ran, so the bids learned nothing. Check the "
            "loss, that the experts are trained, and that batches reach them."
        )
    for trial in trials:
        trial.hand_over()


def _trials(market: Market, noise: float) -> list[TrialRouter]:
    trials = [
        TrialRouter(layer, layer.router, market.rates.get(layer, 0), noise)
        for layer in market.layers.values()
        if isinstance(layer, MixtureOfExperts)
        and isinstance(layer.router, BiddingRouter)
        and layer.router.bids == "value"
    ]
    if not trials:
        raise ValueError(
            'No layer has value bids. Build its router with BiddingRouter(..., bids="value"), or '
            "train softmax bids with a LagrangianComputeController. After swap_experts, use "
            "bidroute.hf.fit_gates."
        )
    return trials


def _gradients(loss: Tensor, others: list[Tensor], trials: list[TrialRouter]) -> list[Tensor]:
    """The loss's gradients for `others`, then for the trials' masks."""
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise ValueError(
            f"The loss must be a scalar tensor that depends on the routed layers, got {loss!r}. "
            "Neither it nor the model may detach their output."
        )
    return list(torch.autograd.grad(loss, [*others, *masks(trials)], materialize_grads=True))


@contextmanager
def _routing_by(trials: list[TrialRouter]) -> Iterator[None]:
    """Let the trials route, in this thread."""
    with ExitStack() as stack:
        for trial in trials:
            stack.enter_context(trial.layer.context.routing_by(trial))
            stack.enter_context(trial.layer.context.listening(trial.note))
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
