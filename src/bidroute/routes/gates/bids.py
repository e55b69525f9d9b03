"""Teaches the gates of a swapped model how much each choice of its routers matters."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import check_trainable, evaluating, frozen, uncompiled
from bidroute._utils.progress import progress, say
from bidroute._utils.tensors import without_autocast
from bidroute.core.context import Decision
from bidroute.core.layer import routed_layers
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import CALIBRATION_BATCHES, find_dial
from bidroute.pricing.demand import demand_at
from bidroute.pricing.market import Market
from bidroute.routes.gates.bidder import ChoiceBidder
from bidroute.routes.gates.layer import PricedGate
from bidroute.routes.losses import distance, random_direction

# The ridge penalty on `by_token`, in tokens for each of its entries.
_RIDGE = 3.0
# Added to each harm, as a share of their mean: harms far below it are all as good as none.
_FLOOR = 0.1
# A first token is a sink for attention. That saturates, so no gradient shows how much it matters.
_FIRST = 10.0
# What to try as the gates' `power`.
_POWERS = 0, 0.25, 0.5


def fit_gates(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    target_compute: float,
    forward: Forward = call,
    max_batches: int = CALIBRATION_BATCHES,
) -> nn.Module:
    """Fit the bids of a model from `swap_experts`, calibrate it and set its dial. Returns `model`.

    A bid then estimates how far the output would move without its expert. It needs no labels, and
    no weight of the model changes. A quarter of the batches are held out. Unless the bids beat a
    lower k on those, it warns and keeps a lower k. After an error the model is as it was.

    The first token of a sequence outbids all others, because attention uses it as a sink. For that,
    the model must pass `position_ids` to its layers, as most do.

    Args:
        model: A model that `swap_experts` has given a dial.
        batches: Two or more tensors, tuples of positional arguments or dicts of keyword arguments.
        target_compute: The budget to compare at, and to leave the dial at. The bids serve any.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        max_batches: How many batches to use. They are run about 14 times, and once backward.
    """
    layers = routed_layers(model).items()
    gates = {name: layer for name, layer in layers if isinstance(layer, PricedGate)}
    if len(gates) < len(layers):
        raise ValueError("fit_gates is for a model from swap_experts. For others, use fit_bids.")
    check_trainable(model)
    target = Market(model).check_budget("target_compute", target_compute)
    sample = Batches(batches, checks.whole("max_batches", max_batches, 2)).sample(max_batches)
    fit(model, gates, sample, forward, target)
    return model


def fit(
    model: nn.Module,
    gates: dict[str, PricedGate],
    sample: list[Any],
    forward: Forward,
    target: float,
) -> None:
    """`fit_gates`, once its arguments are checked."""
    if len(sample) < 2:
        raise ValueError("Gates need a batch to fit on and one to check on. Pass two or more.")
    market = Market(model)
    held, rest = sample[::4], [batch for number, batch in enumerate(sample) if number % 4]

    def loss_at(price: float) -> float:
        return _distance(model, held, forward, market, price)

    def price_at_target() -> float:
        with demand_at(market, 0) as demand:
            for batch in held:
                forward(model, batch)
        return math.exp(demand.curve().log_price(target))

    def with_power(power: float) -> None:
        for gate in gates.values():
            gate.power.fill_(power)

    with ExitStack() as undo, evaluating(model.modules()), uncompiled(), torch.no_grad():
        for gate in gates.values():
            undo.callback(gate.load_state_dict, copy.deepcopy(gate.state_dict()))
            gate.reset_parameters()
        regressions = _regress(model, gates, rest, forward, market)
        lower_k = loss_at(price_at_target())
        for regression in regressions:
            regression.solve()
        price, losses = price_at_target(), {}
        for power in _POWERS:
            with_power(power)
            losses[power] = loss_at(price)
        with_power(min(losses, key=losses.__getitem__))
        find_dial(model, sample, forward, target=target)
        set_compute(model, target)
        fitted = loss_at(market.price.item())
        say(f"Distance from the full model: {fitted:.3g} with bids, {lower_k:.3g} with a lower k")
        if not fitted <= lower_k:
            warnings.warn(
                "The fitted bids did worse than a lower k, so the dial lowers k. More batches may "
                "help.",
                stacklevel=2,
            )
            for gate in gates.values():
                gate.reset_parameters()
            find_dial(model, sample, forward, target=target)
            set_compute(model, target)
        undo.pop_all()


class _Regression:
    """Ridge regression of the log of each choice's harm on its bidder's features, in one pass."""

    def __init__(self, bidder: ChoiceBidder) -> None:
        self.bidder = bidder
        self.parts = bidder.by_token, bidder.by_expert, bidder.by_rank, bidder.by_weight
        size = sum(map(len, self.parts)) + 1  # The last column is the target.
        self.moments = bidder.by_token.new_zeros(size, size)

    def add(self, x: Tensor, index: Tensor, weights: Tensor, harms: Tensor) -> None:
        tokens, shares, total = self.bidder.features(x, weights)
        ranks = torch.arange(index.shape[1], device=index.device).expand_as(index)
        targets = (harms + _FLOOR * harms.mean()).log().float()
        logs = torch.stack([shares, total.expand_as(shares), targets], -1)
        experts = F.one_hot(index.long(), len(self.bidder.by_expert))
        choices = torch.cat([experts, F.one_hot(ranks), logs], -1)  # [tokens, k, columns]
        # A token's k rows share its features, so they split into their mean and the rest.
        means = choices.mean(1)
        between, within = torch.cat([tokens, means], -1), (choices - means[:, None]).flatten(0, 1)
        dim = tokens.shape[1]
        with without_autocast(x):
            self.moments.addmm_(between.T, between)
            self.moments[dim:, dim:] += within.T @ within / index.shape[1]

    def solve(self) -> None:
        moments, sizes = self.moments.cpu().double(), [len(part) for part in self.parts]
        # The ranks serve as the intercept, which must be free.
        penalties = moments.new_tensor([_RIDGE * sizes[0], 1, 1e-3, 1])
        ridge = penalties.repeat_interleave(torch.tensor(sizes, device="cpu")).diag()
        solution = torch.linalg.solve(moments[:-1, :-1] + ridge, moments[:-1, -1])
        for part, values in zip(self.parts, solution.split(sizes), strict=True):
            part.copy_(values)
        self.bidder.by_first.fill_(_FIRST)


def _regress(
    model: nn.Module,
    gates: dict[str, PricedGate],
    batches: Sequence[Any],
    forward: Forward,
    market: Market,
) -> list[_Regression]:
    """Each gate's regression over `batches`, not yet solved."""
    regressions = {name: _Regression(gate.bidder) for name, gate in gates.items()}
    with market.at(0), frozen(model), torch.enable_grad():
        for batch in progress(batches, len(batches), "fitting bids"):
            for name, observed in _observe(model, gates, partial(forward, model, batch)):
                regressions[name].add(*observed)
    if idle := [name for name, each in regressions.items() if not each.moments.any()]:
        raise ValueError(
            f"Nothing in batches depends on {idle[0]}. Pass batches that reach every block, or "
            "only the part of the model that they go through."
        )
    return list(regressions.values())


def _observe(
    model: nn.Module, gates: dict[str, PricedGate], run: Callable[[], Any]
) -> Iterator[tuple[str, list[Tensor]]]:
    """Measure each choice's harm: its weight × the gradient there of a random output direction."""
    calls: list[tuple[str, tuple[Tensor, ...]]] = []
    decisions: list[Decision] = []

    def note(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        args[2].requires_grad_()
        calls.append((name, args))

    with ExitStack() as stack:
        for name, gate in gates.items():
            stack.enter_context(gate.bidder.register_forward_pre_hook(partial(note, name)))
            stack.enter_context(gate.context.listening(decisions.append))
        direction = random_direction("auto", model, run)
    if not direction.requires_grad:
        raise ValueError(
            "The model's output doesn't depend on its experts. Neither it nor forward may detach "
            "it, or switch gradients off."
        )
    grads = torch.autograd.grad(direction, [args[2] for _, args in calls], materialize_grads=True)
    for (name, (x, index, weights, first)), grad, decision in zip(
        calls, grads, decisions, strict=True
    ):
        harms = (grad * weights.detach()).abs()
        if not harms.isfinite().all():
            raise ValueError("The model's gradient isn't finite. Use bfloat16, and check batches.")
        rows = harms.any(-1) & ~first[:, 0]
        if decision.real is not None:
            rows &= decision.real
        if rows.any():
            yield name, [t.detach()[rows] for t in (x, index, weights, harms)]


def _distance(
    model: nn.Module, batches: Sequence[Any], forward: Forward, market: Market, price: float
) -> float:
    """The mean distance of the model's outputs at `price` from those at price 0."""
    total = 0.0
    for batch in batches:
        with market.at(0):
            expected = forward(model, batch)
        with market.at(price):
            total += distance("auto", model, partial(forward, model, batch), expected).item()
    return total / len(batches)
