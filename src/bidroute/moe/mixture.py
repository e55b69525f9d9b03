"""The layer: route, run the winners, sum."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._torch import children_of, hooks_of
from bidroute._utils.options import build, describe, find
from bidroute._utils.passes import refuse_recording
from bidroute._utils.rejections import InputError, Rejection
from bidroute._utils.wrappers import positional_names, replace
from bidroute.checkpoint.records import DAMAGED, Records
from bidroute.core import padding
from bidroute.core.auction import Terms
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, Spending
from bidroute.core.selection import revive
from bidroute.experts import Experts
from bidroute.experts.modules import zeros_from
from bidroute.kernels import asynchronous
from bidroute.moe.arguments import REMEDY, as_experts, given_costs, items_of, usual_item
from bidroute.moe.costs import CostMeter, Item, Timed, bill, spending
from bidroute.moe.one_pass import one_pass
from bidroute.routers import Auction, Router, Routing


class MixtureOfExperts(RoutedLayer):
    """Runs the experts that each item won, and sums their weighted outputs. Losers never run.

    Costs come from torch's FLOP counter, and a LoRA adapter counts as merged. An expert that holds
    a routed layer bids against its full cost, and is billed for what ran. An expert's batch norm
    sees only the items that it won, and `BatchNorm1d` uses its running statistics for a lone one.

    Args:
        experts: `FeedForwardExperts`, other `Experts`, or any modules with outputs of one shape.
        router: A module from features [items, dim] to a `Routing`.
        shared: An expert that always runs, with weight 1.
        pool: A module that makes the router's features from `x`. Their leading dimensions then
            count the items, and experts get whole samples.
        costs: Each expert's FLOPs for one item. If left out, they are measured for each shape of
            item, and again when a module is replaced. `"time"` calls `time_experts` on
            `example_input`. Pass them for experts that the counter cannot see into, such as
            recurrent layers.
        example_input: A batch of items to measure costs on, if they aren't vectors of `dim`
            features.

    Attributes:
        costs: [experts], each expert's cost in FLOPs, for an item like those of `example_input`.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts
        >>> layer = MixtureOfExperts(FeedForwardExperts(64, 32, 8), BiddingRouter(64, 8))
        >>> layer(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    settings = ("experts", "router")

    def __init__(
        self,
        experts: Experts | Iterable[nn.Module],
        router: nn.Module,
        *,
        shared: nn.Module | None = None,
        pool: nn.Module | None = None,
        costs: Sequence[float] | Tensor | Literal["time"] | None = None,
        example_input: Tensor | None = None,
    ) -> None:
        experts = as_experts(experts)
        super().__init__(len(experts))
        for name, part in {"router": router, "shared": shared, "pool": pool}.items():
            if not isinstance(part, nn.Module) and (part is not None or name == "router"):
                raise TypeError(f"{name} must be an nn.Module, got {type(part).__name__}")
        given = given_costs(costs, self.num_experts, example_input)
        usual = usual_item(experts, router, pool, example_input, given is None)
        self.meter = CostMeter(experts, usual, given)
        self.experts: nn.Module = experts
        self.router = router
        self.shared = shared
        self.pool = pool
        with Rejection() as rejection:
            self.meter.costs()
        if error := rejection.error:
            raise ValueError(
                f"Cannot measure costs on an input of shape {[1, *usual.shape]}: {error}\n{REMEDY}"
            ) from error
        self._move_record(next(self.parameters(), self.costs).device)
        if isinstance(costs, str) and example_input is not None:
            self.time_experts(example_input)

    def time_experts(self, example_input: Tensor) -> None:
        """Price the experts by their measured time, where FLOPs would misprice them.

        Each expert runs on the whole batch in eval mode, on its present device and under any
        autocast around this call. `compute` and budgets then count time, and `usage.flops` still
        counts FLOPs. The costs are saved with the layer. Call `calibrate` afterwards.

        It takes 50 ms for each expert, or six passes if that is longer. For items of another shape,
        a time grows as the FLOPs do. Time the experts again after you replace a module in them.

        Args:
            example_input: A batch like the layer's `x`, of as many items as an expert will get.

        Examples:
            >>> from bidroute import BiddingRouter
            >>> experts = [nn.Conv2d(8, 8, size, padding="same") for size in (1, 7)]
            >>> images = torch.zeros(4, 8, 16, 16)
            >>> layer = MixtureOfExperts(experts, BiddingRouter(8, 2), example_input=images)
            >>> layer.time_experts(images)
        """
        if self.context.account is not None:
            raise RuntimeError(
                "A controller is steering this layer by its present costs. Time the experts before "
                "you build it, or after controller.remove()."
            )
        items, meter = items_of(example_input, self.pool), self.meter
        if self.pool is None and meter.given is None and items.shape[-1:] == meter.usual.shape:
            items = items.flatten(0, -2)  # The experts take vectors, as `forward` hands them on.
        meter.time(items)
        if (auction := self.auction) is not None:
            auction.calibrated.zero_()
            auction.reading = None

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the costs with the experts and the auction, also when either is replaced."""
        if name == "experts":
            if not isinstance(value, nn.Module) or isinstance(value, nn.ModuleList | nn.Sequential):
                value = as_experts(value)
            inner = as_experts(next((m for m in value.modules() if isinstance(m, Experts)), value))
            self._check_count("The replacement has", len(inner))
            if inner is not self.meter.inner:  # else it is a wrapper, such as PEFT's
                self.meter.given = self.meter.timed = None
            self.meter.experts = value
        elif name == "router" and isinstance(value, nn.Module):
            router = _unwrapped(value)
            self._check_count("The router was built for", getattr(router, "num_experts", None))
            if (auction := _auction_of(router)) is not None:
                auction.meter = self.meter
        super().__setattr__(name, value)

    @property
    def inner_router(self) -> nn.Module:
        """The router that decides, inside whatever PEFT has wrapped it in to train it."""
        return _unwrapped(self.router)

    @property
    def auction(self) -> Auction | None:
        return _auction_of(self.inner_router)

    @property
    def usual_costs(self) -> tuple[float, ...]:
        meter = self.meter
        shape = (meter.timed or meter.usual).shape
        # An example may hold sequences of the router's vectors, each of which is an item.
        tokens = self.pool is None and shape[1:] == (getattr(self.inner_router, "dim", 0),)
        measured = meter.timed is not None or meter.given is None
        vectors = shape[0] if tokens and measured else 1
        return tuple(cost / vectors for cost in meter.costs().full)

    @property
    def reach(self) -> tuple[float, float]:
        own, full = self.meter.costs()
        fewest, most = getattr(self.inner_router, "winners", (0, self.num_experts))
        scale = sum(self.usual_costs) / (sum(full) or 1)
        return scale * sum(sorted(own)[:fewest]), scale * sum(sorted(full)[-most:])

    @property
    def routed_parts(self) -> list[nn.Module]:
        return [self.experts]

    @property
    def balanced(self) -> bool:
        return bool(getattr(self.inner_router, "balanced", True))

    def revive(self, shares: Tensor) -> None:
        if isinstance(router := self.inner_router, Router):
            router.after_step()
            if hasattr(router, "boost"):
                revive(router.boost, shares)  # type: ignore[arg-type]

    @property
    def balance_bias(self) -> Tensor | None:
        return getattr(self.inner_router, "balance_bias", None)

    @property
    def shows_logits(self) -> bool:
        router = self.inner_router
        return isinstance(router, Router) and getattr(router, "bids", None) != "value"

    def replay_refusal(self, most_winners: int) -> str | None:
        router = self.inner_router
        if self.auction is None and "recorded" not in positional_names(router):
            return (
                f"{type(router).__name__} has no way to hear of the winners. Give its forward an "
                "argument `recorded=None`, and use `bidroute.routers.overruled(won, recorded)`"
            )
        most = getattr(router, "winners", (0, self.num_experts))[1]
        if most_winners > most:
            return f"an item has {most_winners} winners in the record, and can have {most} here"
        return None

    def bill(self, decision: Decision) -> Bill:
        router = getattr(self.inner_router, "flops", None)
        if router is None:
            router = self.meter.flops("router", self.router, Item.of(decision.details[1]))
        return bill(decision, self.meter, router, self.pool, self.shared)

    def even_cost(self, decision: Decision) -> float | None:
        own, full = self.meter.costs(Item.of(decision.details[0]))
        return own[0] if len({*own, *full}) == 1 and own[0] else None

    def spending(self, decision: Decision, unit: float) -> Spending:
        return spending(decision, self.meter, self.auction, unit)

    def record(self) -> dict[str, Any]:
        timed = self.meter.timed
        return {
            "experts": describe(self.meter.inner),
            "router": describe(self.inner_router),
            "custom": self.shared is not None or self.pool is not None,
            "mask": None if self.context.bound_mask is None else self.context.bound_mask[1:],
            "costs": self.meter.given,
        } | ({"timed": timed, "checksum": timed.checksum} if timed else {})

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        old = model.get_submodule(name)
        like = next(chain(old.parameters(), model.parameters()))
        replace(model, name, cls.from_record(name, found[name], like), undo)

    @staticmethod
    def from_record(name: str, record: dict[str, Any], like: Tensor) -> MixtureOfExperts:
        """An unloaded layer, on the device and in the dtype of `like`."""
        if record["custom"] or not all(find(record[n]["kind"]) for n in ("experts", "router")):
            raise ValueError(
                f"The layer {name!r} has modules of your own in it, which cannot be built from a "
                "record. Put such a layer into the model first (for from_pretrained, in prepare=). "
                "Or, for a subclass of Experts or Router, give it `options` and import it."
            )
        experts, router = (build(record[n], like.device, like.dtype) for n in ("experts", "router"))
        return MixtureOfExperts(experts, router, costs=record.get("costs"))

    def load_record(self, record: dict[str, Any]) -> None:
        timed = Timed(*map(tuple, record["timed"])) if "timed" in record else None
        if timed and record.get("checksum", timed.checksum) != timed.checksum:
            raise ValueError(DAMAGED)
        self.meter.given, self.meter.timed = record["costs"] and tuple(record["costs"]), timed

    @overload
    def forward(
        self,
        x: Tensor,
        *,
        route_on: Tensor | None = None,
        mask: Tensor | None = None,
        return_routing: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        *,
        route_on: Tensor | None = None,
        mask: Tensor | None = None,
        return_routing: Literal[True],
    ) -> tuple[Tensor, Routing]: ...

    def forward(
        self,
        x: Tensor,
        *,
        route_on: Tensor | None = None,
        mask: Tensor | None = None,
        return_routing: bool = False,
    ) -> Tensor | tuple[Tensor, Routing]:
        """Return the weighted sum of each item's winners.

        Args:
            x: The experts' input. Its last dimension holds features and the others count items,
                unless there is a `pool` or `route_on`.
            route_on: Features [..., dim] for the router, whose leading dimensions count the items.
            mask: True or 1 for real items. Padding runs no expert and comes out as zeros.
            return_routing: Whether to also return the `Routing`, with the items flattened.
        """
        plain = route_on is None and mask is None and not return_routing
        if plain and (whole := one_pass(self, x)) is not None:
            return whole
        out, routing = self._mix(self.experts, x, route_on, mask)
        return (out, routing) if return_routing else out

    def _mix(
        self,
        experts: Callable[..., Tensor],
        x: Tensor,
        route_on: Tensor | None,
        mask: Tensor | None,
    ) -> tuple[Tensor, Routing]:
        refuse_recording()
        if route_on is None:
            route_on = x if self.pool is None else self.pool(x)
        shape = self._item_shape(x, route_on)
        samples = _flattened(x, shape)
        features = samples if route_on is x else _flattened(route_on, shape)
        mask = self.context.mask(shape) if mask is None else mask
        real = None if mask is None else padding.real_items(mask, shape).to(x.device)

        router = self.router
        auction = _auction_of(_unwrapped(router))
        if not torch.compiler.is_compiling():
            router = self.context.own_router or router
        # Any other router may mix its items, and a hook may change who won.
        predictable = isinstance(router, Router) and not hooks_of(router, before=False)
        price = None if auction is None else self.context.price(auction.price, features, shape)
        recorded = self.context.recorded(features, shape, real, self.num_experts)
        route = partial(self._route, router, auction, Item.of(samples))
        blanks = predictable and (asynchronous(x) or is_exporting())
        unpadded = padding.blanking if blanks else padding.skipping
        routing, *logits = unpadded(
            route, None if _all_real(real) else real, features, price, recorded
        )
        weights = routing.weights
        if self.context.wanted(self.training):
            empty = [t.new_empty(0, *t.shape[1:]) for t in (samples, features)]
            decision = Decision(routing, shape, real, empty)
            weights = self.context.report(decision, self.training, weights, *logits)
        bound = getattr(router, "max_winners", None) if predictable else None
        out = experts(samples, routing.won, weights, bound)
        if self.shared is not None:
            out = out + padding.skipping(partial(_run_shared, self.shared, out), real, samples)

        return out if len(shape) == 1 else out.reshape(*shape, *out.shape[1:]), routing

    def _route(
        self,
        router: nn.Module,
        auction: Auction | None,
        item: Item,
        features: Tensor,
        price: Tensor | float | None,
        recorded: Tensor | None,
    ) -> tuple[Any, ...]:
        """The `Routing` and, if a z-loss needs it, the router's logits."""
        account = self.context.account
        if auction is not None and price is not None:
            terms = Terms(price, self.meter.relative(features.device, item), recorded)
            call = partial(auction.call.during, terms, router)
        else:
            call = partial(router) if recorded is None else partial(router, recorded=recorded)
        logits: list[Tensor] = []
        wanted = self.training and account and account.z_weight
        if wanted and isinstance(inner := self.inner_router, Router):
            call = partial(inner.seen_logits.during, logits, call)
        routing = self._checked(router, call(features), features.shape[0])
        return routing, *logits[-1:]

    def _checked(self, router: nn.Module, routing: object, items: int) -> Routing:
        if not isinstance(routing, Routing):
            raise TypeError(f"The router must return a Routing, got {type(routing).__name__}")
        if isinstance(router, Router):
            return routing
        expected = [items, self.num_experts]
        shapes = [list(t.shape) for t in routing]
        if shapes != [expected] * 3 or routing.won.dtype != torch.bool:
            raise ValueError(
                f"The router must return bids, won (boolean) and weights of shape {expected}, "
                f"got {shapes} with won of {routing.won.dtype}"
            )
        return routing

    def _item_shape(self, x: Tensor, route_on: Tensor) -> torch.Size:
        if not isinstance(x, Tensor) or not isinstance(route_on, Tensor):
            culprit = route_on if isinstance(x, Tensor) else x
            raise TypeError(f"MixtureOfExperts expected a tensor, got {type(culprit).__name__}")
        if isinstance(router := self.router, Router):
            router.check(route_on)
        shape = route_on.shape[:-1]
        if x.shape[: len(shape)] != shape:
            raise InputError(
                f"The router's features have shape {list(route_on.shape)}, so x must start with "
                f"the dimensions {list(shape)}, got {list(x.shape)}"
            )
        return shape

    def _check_count(self, subject: str, count: int | None) -> None:
        if count not in (None, self.num_experts):
            raise ValueError(f"{subject} {count} experts, got {self.num_experts} in the layer")


def _unwrapped(router: Any) -> nn.Module:
    """PEFT wraps a module whose weight it adapts, and copies one that it trains in full."""
    parts = children_of(router)
    if "modules_to_save" in parts:
        names = [] if router.disable_adapters else router.active_adapters
        copies = (router.modules_to_save[name] for name in names if name in router.modules_to_save)
        router = next(copies, router.original_module)
    return _unwrapped(router.base_layer) if "base_layer" in parts else router


def _auction_of(router: nn.Module) -> Auction | None:
    auction = getattr(router, "auction", None)
    return auction if isinstance(auction, Auction) else None


def _flattened(x: Tensor, shape: torch.Size) -> Tensor:
    """`x` with one dimension in place of the leading ones that count the items."""
    return x if len(shape) == 1 else x.reshape(math.prod(shape), *x.shape[len(shape) :])


def _all_real(real: Tensor | None) -> bool:
    """Whether a mask is known to hide nothing. With few items, skipping is slow."""
    if real is None or torch.compiler.is_compiling() or asynchronous(real):
        return False
    return bool(real.all())


def _run_shared(shared: nn.Module, like: Tensor, samples: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and len(samples) == 0:
        return zeros_from(shared.parameters(), (0, *like.shape[1:]), like.dtype, like.device)
    out: Tensor = shared(samples)
    if out.shape[1:] != like.shape[1:]:
        raise InputError(
            f"The shared expert returned shape {list(out.shape)}, expected {list(like.shape)} "
            "like the routed experts"
        )
    return out.to(like.dtype)
