"""Teaches value bids what frozen experts are worth."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from bidroute import checks
from bidroute.batches import Forward, call, endless
from bidroute.calibration import CALIBRATION_BATCHES, calibrate, priced_market, set_compute
from bidroute.distillation import DISTANCES, distance
from bidroute.market import Demand, Market
from bidroute.mixture import MixtureOfExperts
from bidroute.probing import training_only
from bidroute.progress import progress
from bidroute.routers import BiddingRouter, Routing
from bidroute.taps import Decision

_FIRST_BUDGET = 0.9


def fit_bids(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    steps: int = 300,
    loss: str | Callable[[Any, Any], Tensor] = "auto",
    forward: Forward = call,
    lr: float = 1e-2,
    noise: float = 0.3,
) -> nn.Module:
    """Fit the value bids in `model`, calibrate it and set its dial. Returns `model`.

    A value bid estimates how much the loss would suffer without its expert. Only the bidders
    train, from scratch. After an error or Ctrl-C the model is as it was.

    Args:
        model: A module with `BiddingRouter(bids="value")` layers in it.
        batches: Tensors, tuples of positional arguments or dicts of keyword arguments. They are
            repeated if there are fewer than `steps`, so an iterator's are held in memory.
        target_compute: The budget to fit for, and to leave the dial at.
        steps: How many batches to train on.
        loss: `"kl"` or `"mse"` measure the distance to the model's own output with every expert
            on, and need no labels. `"auto"` is KL for outputs with a `logits` field, else squared
            error. Or your own `loss(output, batch)`.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        lr: The bidders' peak learning rate.
        noise: The deviation of the noise on log-bids while fitting. More tries more sets of
            winners, which suits a few large experts.

    Example:
        >>> from bidroute import FeedForwardExperts, track
        >>> router = BiddingRouter(16, 8, bids="value")
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), router)
        >>> model = fit_bids(model, torch.randn(20, 256, 16).unbind(), target_compute=0.3, steps=20)
        >>> with track(model) as usage:
        ...     _ = model(torch.randn(4096, 16))
        >>> round(usage.compute, 1)
        0.3
    """
    market = priced_market(model)
    target = market.check_budget("target_compute", target_compute)
    stream = islice(endless(batches), checks.whole("steps", steps, 2))
    if not callable(loss):
        checks.choice("loss", loss, DISTANCES)
    noise = checks.number("noise", noise)
    students = [
        _Student(layer, layer.router, noise)
        for layer in market.layers.values()
        if isinstance(layer.router, BiddingRouter) and layer.router.bids == "value"
    ]
    if not students:
        raise ValueError(
            'No layer has value bids. Build its router with BiddingRouter(..., bids="value"), or '
            "train softmax bids with a LagrangianComputeController."
        )
    parameters = [p for student in students for p in student.bidder.parameters()]
    optimizer = torch.optim.Adam(parameters, checks.number("lr", lr))
    recent: deque[Any] = deque(maxlen=CALIBRATION_BATCHES)

    def measure_loss(batch: Any) -> Tensor:
        if callable(loss):
            return loss(forward(model, batch), batch)
        with torch.no_grad():
            teacher = forward(model, batch)
        return distance(loss, model, lambda: forward(model, batch), teacher)

    with _restored_on_error(market):
        with _auditioning(model, students):
            for step, batch in enumerate(progress(stream, steps, "fitting bids")):
                optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / 10, 2 - 2 * step / steps)
                demand = _learn(market, students, measure_loss(batch))
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                budget = target + max(_FIRST_BUDGET - target, 0) * max(1 - 3 * step / steps, 0)
                market.price = demand.log_price(budget).exp()
                if all(batch is not seen for seen in recent):
                    recent.append(batch)
        if not optimizer.state and target < 1:
            raise ValueError(
                "The loss never depended on which experts ran, so the bids learned nothing. Check "
                "the loss, and that the experts are trained."
            )
        for student in students:
            student.hand_over()
        calibrate(model, recent, forward=forward)
        set_compute(model, target)
    return model


class _Student:
    """Stands in for a router. It trains a float32 copy, on standardised features."""

    def __init__(self, layer: MixtureOfExperts, router: BiddingRouter, noise: float) -> None:
        self.layer, self.router, self.noise = layer, router, noise
        self.bidder = copy.deepcopy(router).float().requires_grad_()
        self.bidder.reset_parameters()
        self.moments: tuple[Tensor, Tensor] | None = None
        self.calls: list[tuple[Tensor, Routing]] = []
        self.samples = torch.empty(0)

    def note(self, decision: Decision) -> None:
        self.samples = decision.samples

    def route(self, _: nn.Module, args: tuple[Tensor], usual: Routing) -> Routing:
        """Run every expert, behind a 0/1 mask whose gradient says what each is worth."""
        everyone, scale = torch.ones_like(usual.won), self.router.scale
        x = args[0].detach().float()
        if not torch.is_grad_enabled() or len(x) == 0:  # the teacher
            return Routing(usual.bids, everyone, torch.full_like(usual.weights, scale))
        if self.moments is None:
            deviation, mean = torch.std_mean(x, 0, correction=0)
            self.moments = mean, (deviation + deviation.mean()).where(deviation.any(), 1)
        log_bids = self.bidder.log_values((x - self.moments[0]) / self.moments[1])
        bids = (log_bids.detach() + self.noise * torch.randn_like(log_bids)).exp()
        won = self.router.auction(bids)
        mask = won.to(usual.weights.dtype).requires_grad_()
        self.calls.append((log_bids, Routing(bids, won, mask)))
        return Routing(bids, everyone, mask * scale)

    @torch.no_grad()
    def hand_over(self) -> None:
        """Fold the standardisation into the first layer, and give the router the result."""
        if self.moments is None:
            raise ValueError("A layer with value bids saw no item. Pass batches that reach it.")
        self.bidder.hidden_weight.div_(self.moments[1])
        self.bidder.hidden_bias.sub_((self.bidder.hidden_weight * self.moments[0]).sum(1))
        for theirs, ours in zip(self.router.parameters(), self.bidder.parameters(), strict=True):
            theirs.copy_(ours)


def _learn(market: Market, students: list[_Student], loss: Tensor) -> Demand:
    """Give the bidders gradients toward what the experts were worth, and return the demand."""
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise ValueError(
            f"The loss must be a scalar tensor that depends on the routed layers, got {loss!r}. "
            "Neither it nor the model may detach their output or switch gradients off, and this "
            "call must be outside torch.inference_mode()."
        )
    demand, calls = Demand(market), []
    for student in students:
        for _, routing in student.calls:
            demand.add(student.layer, routing, student.samples)
        calls += student.calls
        student.calls = []
    masks = [routing.weights for _, routing in calls]
    worths = [g.abs() for g in torch.autograd.grad(loss, masks, materialize_grads=True)]
    worth = torch.cat([w.flatten().to(market.device) for w in worths])
    if not worth.isfinite().all():
        raise ValueError(f"The loss ({loss.item()}) or its gradient isn't finite. Check batches.")
    if worth.any():  # With every expert on, the model is its own teacher and has nothing to learn.
        log_bids = torch.cat([z.flatten().to(market.device) for z, _ in calls])
        nn.functional.poisson_nll_loss(log_bids, worth / worth.mean()).backward()
    return demand


@contextmanager
def _auditioning(model: nn.Module, students: list[_Student]) -> Iterator[None]:
    """Freeze the model, and let the students route."""
    with training_only(model, []), ExitStack() as stack:
        for student in students:
            stack.enter_context(student.router.register_forward_hook(student.route))
            stack.enter_context(student.layer.taps.listening(student.note))
        yield


@contextmanager
def _restored_on_error(market: Market) -> Iterator[None]:
    states = {router: copy.deepcopy(router.state_dict()) for router in market.rates}
    try:
        yield
    except BaseException:
        for router, state in states.items():
            router.load_state_dict(state)
        raise
