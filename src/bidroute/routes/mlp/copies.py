"""`upcycle`: copy a dense model's MLPs into a larger mixture that starts with the same outputs.

An MLP's hidden units are cut into slices, and each expert is one copy of one slice. All slices of a
copy start with the same row in the router, so they win together. With weights that sum to the
number of slices, any set of whole copies adds up to the MLP.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import repeat
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.passes import own_precision
from bidroute._utils.probes import check_trainable
from bidroute._utils.tensors import without_autocast
from bidroute.checkpoint.records import relative
from bidroute.core.selection import highest
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing.market import Market
from bidroute.routers import BiddingRouter, Router, TopKRouter
from bidroute.routes.mlp.finder import find_layers, skip_padding
from bidroute.routes.mlp.sites import Site
from bidroute.routes.mlp.slices import SlicedExperts, shape_of
from bidroute.routes.mlp.split import Activations
from bidroute.routes.mlp.stacked import StackedMLP, feed_forward_experts, own_weights
from bidroute.routes.route import unfuse
from bidroute.routes.task import Task

_SAMPLE_BATCHES = 8
# The best copy's bid is never below the mean bid, which counts as 1 against the price.
_SURE_PRICE = 0.999
# The log-factor between copies whose bids tie, well above float32's rounding.
_TIEBREAK = 1e-5
_LEAD_STEPS = 200


class CopyRouter(BiddingRouter):
    """A `BiddingRouter` whose `scale` best experts start with a lead, which a controller wears off.

    At a mean of one copy an item, one item can win two only if another gets part of one, whose
    output is then far off. With the lead, every item starts on one copy, and they part slowly.

    Attributes:
        lead: The log of a factor on those experts' bids.
    """

    lead: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The best copy's bid is at least the mean, and the second's at most half of the sum.
        self._first_lead = math.log(2 * self.num_experts / self.scale)
        self.register_buffer("lead", torch.full_like(self.auction.price, self._first_lead))

    @property
    def options(self) -> dict[str, Any]:
        return super().options

    def offers(self, bids: Tensor) -> Tensor:
        best = highest(bids.detach().clamp(min=1e-25), round(self.scale))
        return bids * (self.lead * best).exp()

    def after_step(self) -> None:
        self.lead.sub_(self._first_lead / _LEAD_STEPS).clamp_(min=0)


class _Plan(NamedTuple):
    router: str
    slices: int
    copies: int
    winners: float  # of an item, on average

    def build_router(self, dim: int, like: Tensor) -> Router:
        count = self.slices * self.copies
        options: dict[str, Any] = {"norm": 1, "scale": self.slices, "device": like.device}
        router: Router
        if self.router == "topk":
            router = TopKRouter(dim, count, round(self.winners), **options, dtype=like.dtype)
            # Features of zeros tie all bids, and must still win whole copies.
            router.boost.copy_(_TIEBREAK * torch.arange(self.copies).repeat(self.slices))
        else:
            # A whole copy, unless that floor would leave the price nothing to decide.
            fewest = self.slices if self.slices < self.winners else max(int(self.winners / 2), 1)
            kind = CopyRouter if fewest < self.slices else BiddingRouter
            router = kind(dim, count, min_experts=fewest, **options, dtype=like.dtype)
            router.price.fill_(_SURE_PRICE)
        self.set_rows(router, router.weight[: self.copies].clone())
        return router

    def set_rows(self, router: Router, rows: Tensor) -> None:
        """Give every slice of a copy that copy's row."""
        router.weight.copy_(repeat(rows, "copy dim -> (slice copy) dim", slice=self.slices))


def upcycle(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    num_experts: int = 16,
    target_compute: float = 0.25,
    slices: int | None = None,
    router: str = "bidding",
    layers: Sequence[str] | None = None,
    forward: Forward = call,
    mask: str | None = "attention_mask",
) -> nn.Module:
    """Turn the MLPs of a trained `model` into larger mixtures, to train on. Returns `model`.

    It works in place, and the result starts with the dense model's outputs. Build the optimizer
    and a controller with the same `target_compute` afterwards. After an error the model is as it
    was.

    An item needs more than one winner on average, or its constant weight would teach the router
    nothing. The MLP's linear layers are gone afterwards, so hook the whole MLP. While an MLP's
    dropout on its hidden units is on, as in T5, all experts run, so set that to 0 first.

    Args:
        model: Any module with MLPs made of linear layers.
        batches: A few batches, as for `convert`. They find the MLPs and centre the routers.
        num_experts: The experts of each layer.
        target_compute: The share of them that will run for an item.
        slices: How many experts make up one copy of an MLP. 1 is coarse: each is a whole copy.
            By default it is `num_experts × target_compute`, so an item costs what it did before.
        router: `"bidding"` or `"topk"`.
        layers: Names or `*` patterns of the modules to upcycle within. By default, all.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.
        mask: The argument of `model.forward`, if it has it, that is 1 for real tokens.

    Examples:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> x = torch.randn(100, 16)
        >>> before = model(x)
        >>> model = upcycle(model, [x], num_experts=16, target_compute=0.25)
        >>> torch.allclose(model(x), before, atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_trainable(model)
    plan = _plan(router, num_experts, target_compute, slices)
    task = Task(model, Batches(batches, _SAMPLE_BATCHES), forward, "auto", target_compute)
    task = task._replace(mask=mask, names=layers)
    sample = task.batches.sample(_SAMPLE_BATCHES)

    with ExitStack() as undo, torch.no_grad(), own_precision():
        found = find_layers(task, sample, partial(_multiply, plan), StackedMLP.put)
        unfuse(model, undo)
        for name, (layer, masked) in found.items():
            layer.put(model, name, undo)
            skip_padding(masked, undo)
        mixtures = [layer.mixture for layer, _ in found.values()]
        _centre(plan, mixtures, task.run, sample)
        if router == "bidding":  # A controller holds all layers to one price.
            market = Market(nn.ModuleList(mixtures))
            market.price = torch.tensor(_SURE_PRICE / max(market.rates.values()))
        undo.pop_all()
    return model


def _plan(router: str, num_experts: int, target_compute: float, slices: int | None) -> _Plan:
    checks.choice("router", router, ("bidding", "topk"))
    count = checks.whole("num_experts", num_experts, 2)
    winners = round(count * checks.number("target_compute", target_compute, 0, 1), 2)
    asked = f"num_experts × target_compute is {winners:g} winners an item"
    if winners <= 1:
        raise ValueError(
            f"{asked}, and must be more than 1: a lone winner's weight is constant, so the router "
            "would learn nothing. Raise either."
        )
    if slices is None:
        fitting = (n for n in range(1, count // 2 + 1) if count % n == 0 and n <= winners)
        slices = max((n for n in fitting if router == "bidding" or winners % n == 0), default=1)
    checks.whole("slices", slices, 1, count // 2)
    if count % slices:
        raise ValueError(f"slices must divide num_experts, got {slices} and {count}")
    if router == "topk" and winners % slices:
        raise ValueError(
            f"{asked}. For top-k to start as the dense model, that must be a whole multiple of "
            f"slices, which is {slices}. Change one of them."
        )
    return _Plan(router, slices, count // slices, winners)


def _multiply(plan: _Plan, task: Task, site: Site, _: Activations) -> StackedMLP:
    """Build the layer for `site`. Neighbouring experts are copies of one slice."""
    linears = [task.model.get_submodule(name) for name in (*site.ups, site.down)]
    size = -(-shape_of(linears[-1])[1] // plan.slices)
    sliced = SlicedExperts(linears, size, plan.slices, site.activation)
    bias, slices = own_weights(sliced)
    copies = {key: t.repeat_interleave(plan.copies, 0) for key, t in slices.items()}
    experts = feed_forward_experts(copies, site.activation, site.dropout)
    mixture = MixtureOfExperts(experts, plan.build_router(sliced.dim, bias))
    return StackedMLP(mixture, bias, [relative(up, site.down) for up in site.ups])


def _sample(seen: Activations, _: nn.Module, args: tuple[Tensor]) -> None:
    seen.add(args[0])


def _centre(
    plan: _Plan, mixtures: list[MixtureOfExperts], run: Callable[[Any], Any], sample: list[Any]
) -> None:
    """Give each copy's logit a mean of 0 and a variance of 1 on `sample`.

    A trained model's features share a large mean, which would send most items to one copy.
    """
    seen = {mixture.router: Activations(len(sample)) for mixture in mixtures}
    for batch in sample:
        with ExitStack() as hooks:
            for router, each in seen.items():
                hooks.enter_context(router.register_forward_pre_hook(partial(_sample, each)))
            run(batch)
    for router, each in seen.items():
        assert isinstance(router, Router)
        x = torch.cat(each.rows).float()
        x, rows = x[x.isfinite().all(-1)], router.weight[: plan.copies].cpu().float()
        with without_autocast(x):
            mean = nn.functional.normalize(x.mean(0), dim=0)
            centred = rows - (rows @ mean)[:, None] * mean
            spread = (x @ centred.T).square().mean(0).sqrt()
            # Items that are all alike say nothing of the spread.
            if (spread > 0.01 * (x @ rows.T).abs().mean()).all():
                plan.set_rows(router, centred / spread[:, None])
