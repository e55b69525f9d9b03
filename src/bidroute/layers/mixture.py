"""The layer: route, run the winners, sum."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.probing import probe
from bidroute.experts import ExpertList, FeedForwardExperts
from bidroute.experts.modules import zeros_from
from bidroute.kernels.backends import asynchronous
from bidroute.layers import padding
from bidroute.layers.costs import CostMeter
from bidroute.layers.records import Recorded
from bidroute.layers.taps import Decision, Taps
from bidroute.routers import PricedRouter, Router, Routing


class BoundMask(NamedTuple):
    """Where a layer gets its mask when it is called without one."""

    read: Callable[[torch.Size], Tensor | None]  # given the shape of the items
    argument: str
    depth: int  # how many modules up the mask comes in


class MixtureOfExperts(Recorded):
    """Runs the experts that each item won, and sums their weighted outputs. Losers never run.

    Args:
        experts: `FeedForwardExperts`, or any modules whose outputs have the same shape.
        router: A module from features [items, dim] to a `Routing`.
        shared: An expert that always runs, with weight 1.
        pool: A module that makes the router's features from `x`. Their leading dimensions then
            count the items, and experts get whole samples.
        costs: Each expert's FLOPs for one item. Measured if left out.
        example_input: A batch of items to measure costs on, if they aren't vectors of `dim`
            features.

    Attributes:
        costs: [experts], each expert's FLOPs for one item.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts
        >>> layer = MixtureOfExperts(FeedForwardExperts(64, 32, 8), BiddingRouter(64, 8))
        >>> layer(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    costs: Tensor

    def __init__(
        self,
        experts: FeedForwardExperts | Iterable[nn.Module],
        router: nn.Module,
        *,
        shared: nn.Module | None = None,
        pool: nn.Module | None = None,
        costs: Sequence[float] | Tensor | None = None,
        example_input: Tensor | None = None,
    ) -> None:
        super().__init__()
        for name, part in {"router": router, "shared": shared, "pool": pool}.items():
            if not isinstance(part, nn.Module) and (part is not None or name == "router"):
                raise TypeError(f"{name} must be an nn.Module, got {type(part).__name__}")
        self.experts = _as_experts(experts)
        self.router = router
        self.shared = shared
        self.pool = pool
        self.num_experts = len(self.experts)
        if (bidders := getattr(router, "num_experts", self.num_experts)) != self.num_experts:
            raise ValueError(
                f"The router was built for {bidders} experts, got {self.num_experts} experts"
            )

        given = None if costs is None else _checked_costs(costs, self.num_experts)
        self.meter = CostMeter(self.experts, shared, pool, given)
        self._costs = given if given and example_input is None else self._measure(example_input)
        costs = torch.empty(self.num_experts, dtype=torch.float32)
        self.register_buffer("costs", costs)
        for name, buffer in self.named_buffers(recurse=False):
            setattr(
                self, name, torch.zeros_like(buffer, device=next(self.parameters(), costs).device)
            )
        self.reset_parameters()
        self.taps = Taps()
        self.bound_mask: BoundMask | None = None

    def reset_parameters(self) -> None:
        """Restore the costs, as is needed after `to_empty`. The parts reset themselves."""
        self.costs.copy_(self.costs.new_tensor(self._costs))
        if isinstance(self.router, PricedRouter):
            self.router.set_costs(self._costs)

    def costs_for(self, samples: Tensor) -> Tensor:
        """`costs`, for items shaped like those of the batch `samples`."""
        costs = self.meter.experts(samples.new_zeros(1, *samples.shape[1:]))
        return self.costs if costs == self._costs else self.costs.new_tensor(costs)

    def record(self) -> dict[str, Any]:
        def describe(part: nn.Module) -> dict[str, Any]:
            ours = isinstance(part, Router | FeedForwardExperts)
            return {"kind": type(part).__name__, **(getattr(part, "options", {}) if ours else {})}

        return {
            "experts": describe(self.experts),
            "router": describe(self.router),
            "custom": self.shared is not None or self.pool is not None,
            "mask": None if self.bound_mask is None else self.bound_mask[1:],
        }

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
        if route_on is None:
            route_on = x if self.pool is None else self.pool(x)
        shape = self._item_shape(x, route_on)
        items = math.prod(shape)
        samples = x.reshape(items, *x.shape[len(shape) :])
        features = samples if route_on is x else route_on.reshape(items, route_on.shape[-1])
        if mask is None and self.bound_mask is not None:
            mask = self.bound_mask.read(shape)
        real = None if mask is None else padding.real_items(mask, shape).to(x.device)

        # Any other router may mix its items, and a hook may change who won.
        predictable = isinstance(self.router, Router) and not self.router._forward_hooks
        unpadded = padding.blanking if predictable and asynchronous(x) else padding.skipping
        routing: Routing = unpadded(self._route, features, real)
        weights = routing.weights
        if self.taps.wanted(self.training):
            empty = (t.new_empty(0, *t.shape[1:]) for t in (samples, features))
            weights = self.taps.report(Decision(routing, shape, real, *empty), self.training)
        bound = getattr(self.router, "max_winners", None) if predictable else None
        out: Tensor = self.experts(samples, routing.won, weights, bound)
        if self.shared is not None:
            out = out + padding.skipping(partial(_run_shared, self.shared, out), samples, real)

        out = out.reshape(*shape, *out.shape[1:])
        return (out, routing) if return_routing else out

    def _route(self, features: Tensor) -> Routing:
        routing = self.router(features)
        if not isinstance(routing, Routing):
            raise TypeError(f"The router must return a Routing, got {type(routing).__name__}")
        if isinstance(self.router, Router):
            return routing
        expected = [len(features), self.num_experts]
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
        if isinstance(self.router, Router):
            self.router.check(route_on)
        shape = route_on.shape[:-1]
        if x.shape[: len(shape)] != shape:
            raise ValueError(
                f"The router's features have shape {list(route_on.shape)}, so x must start with "
                f"the dimensions {list(shape)}, got {list(x.shape)}"
            )
        return shape

    def _measure(self, example: Tensor | None) -> list[float]:
        remedy = "Pass example_input (a batch of what the experts get) or costs."
        if example is not None:
            if not isinstance(example, Tensor) or example.ndim == 0 or len(example) == 0:
                raise ValueError(f"example_input must be a batch of items, got {example!r}")
            item_dims = 1 if self.pool is None else probe(self.pool, example)[0].ndim - 1
            costs = self.meter.bill(example, item_dims).experts
            tokens = self.pool is None and example.shape[2:] == (getattr(self.router, "dim", 0),)
            return [cost / example.shape[1] for cost in costs] if tokens else costs
        dim = getattr(self.experts, "dim", None) or getattr(self.router, "dim", None)
        if dim is None:
            raise ValueError(f"Cannot measure costs: the router has no attribute dim. {remedy}")
        vector = torch.zeros(1, dim)
        try:
            if self.pool is not None:  # It takes whole samples, whose shape is not known yet.
                return self.meter.experts(vector)
            return self.meter.bill(vector).experts
        except (RuntimeError, IndexError, AssertionError, ValueError) as error:
            raise ValueError(
                f"Cannot measure costs on an input of shape [1, {dim}]: {error}\n{remedy}"
            ) from error


def routed_layers(model: nn.Module) -> dict[str, MixtureOfExperts]:
    """The `MixtureOfExperts` layers in `model`, by name. There must be one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, MixtureOfExperts)}
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no MixtureOfExperts layer. Put one in the model first."
        )
    return layers


def _as_experts(experts: object) -> FeedForwardExperts | ExpertList:
    if isinstance(experts, FeedForwardExperts):
        return experts
    if not isinstance(experts, Iterable):
        raise TypeError(
            "experts must be FeedForwardExperts or a sequence of modules, got "
            f"{type(experts).__name__}"
        )
    modules = ExpertList(experts)
    if len(modules) == 0:
        raise ValueError("experts must hold at least one module, got none")
    return modules


def _checked_costs(costs: Sequence[float] | Tensor, num_experts: int) -> list[float]:
    values = costs.tolist() if isinstance(costs, Tensor) else costs
    if not isinstance(values, Iterable) or len(values) != num_experts:
        raise ValueError(f"costs must hold {num_experts} numbers, one an expert, got {values!r}")
    return [checks.number(f"costs[{index}]", cost) for index, cost in enumerate(values)]


def _run_shared(shared: nn.Module, like: Tensor, samples: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and len(samples) == 0:
        return zeros_from(shared.parameters(), (0, *like.shape[1:]), like.dtype, like.device)
    out: Tensor = shared(samples)
    if out.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"The shared expert returned shape {list(out.shape)}, expected {list(like.shape)} "
            "like the routed experts"
        )
    return out.to(like.dtype)
