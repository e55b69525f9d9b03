"""The one owner of a mixture's costs."""

import json
import math
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._torch import parameters_of
from bidroute._utils.probes import modules_in, probe
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import constant
from bidroute.core.auction import relative_costs
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, Spending, nested_layers
from bidroute.experts import ExpertList, Experts
from bidroute.moe.stopwatch import timed_costs
from bidroute.routers import Auction


class Item(NamedTuple):
    """What one item is like."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, batch: Tensor) -> Item:
        return cls(
            tuple(batch.shape[1:]), torch.float32 if batch.is_floating_point() else batch.dtype
        )


class Costs(NamedTuple):
    """Each expert's cost for one item, in FLOPs."""

    own: tuple[float, ...]  # less the routed layers in it, which bill themselves
    full: tuple[float, ...]  # with those in full, which is what its bid must beat


class Timed(NamedTuple):
    """Costs that were found by the clock."""

    shape: tuple[int, ...]  # of the items that were timed
    costs: tuple[float, ...]

    @property
    def checksum(self) -> int:
        """A mean of two saved timings mixes their digits, which may still read as numbers."""
        return zlib.crc32(json.dumps(self).encode())


class CostMeter:
    """Measures FLOPs when it meets a new shape of item, or a module that has changed.

    Attributes:
        experts: The layer's experts, in whatever wrapper another library has put them.
        usual: The item that prices and reach are stated for, until `time` gets another.
        given: FLOPs that the user has stated, which then hold for every item.
        timed: What `time` found. It holds until the next `time`, whatever modules are replaced.
    """

    def __init__(self, experts: nn.Module, usual: Item, given: tuple[float, ...] | None) -> None:
        self.experts, self.usual, self.given = experts, usual, given
        self.timed: Timed | None = None
        self._measured: dict[tuple[str, Item], tuple[list[object], Any]] = {}

    @property
    def inner(self) -> Experts:
        """The experts, without any wrapper."""
        if isinstance(self.experts, Experts):
            return self.experts
        return next(module for module in self.experts.modules() if isinstance(module, Experts))

    def costs(self, item: Item | None = None) -> Costs:
        """The experts' costs for `item`, or for a usual one."""
        if self.timed is None:
            return self.counted(item)
        shape, costs = self.timed
        if item is not None and item.shape != shape:
            now, then = self._work(item), self._work(item._replace(shape=shape))
            costs = tuple([c * a / b for c, a, b in zip(costs, now, then, strict=True)])
        return Costs(costs, costs)

    def time(self, batch: Tensor) -> None:
        """Have the costs follow the experts' times on this batch of items."""
        if any(isinstance(module, RoutedLayer) for module in self.experts.modules()):
            raise ValueError(
                "Experts that hold routed layers cannot be timed, since their time depends on the "
                "price. Time the inner layers instead."
            )
        with Rejection() as rejection:
            costs = timed_costs(self.inner, batch)
        if error := rejection.error:
            raise ValueError(
                f"Cannot time the experts on a batch of shape {list(batch.shape)}: {error}\n"
                "Pass a batch like the layer's input."
            ) from error
        self.timed = Timed(Item.of(batch).shape, tuple(costs))

    def counted(self, item: Item | None = None) -> Costs:
        """The experts' FLOPs for `item`, or for a usual one."""
        if self.given is not None:
            return Costs(self.given, self.given)
        experts, item = self.inner, item or self.usual
        if not torch.compiler.is_compiling():
            return self._remembered("experts", experts, item, partial(_measure, experts))
        fixed = not is_exporting() or all(isinstance(size, int) for size in item.shape)
        known = self._measured.get(("experts", item)) if fixed else None
        listed = isinstance(experts, ExpertList)
        if is_exporting() and (known is None or (listed and known[0] != structure_of(experts))):
            raise NotImplementedError(
                f"An export cannot measure costs, here for items of shape {list(item.shape)}. Call "
                "the model once before it, with items of that fixed shape, or pass costs."
            )
        if known is None or (listed and not is_exporting()):  # Its forward breaks the graph too.
            known = [], torch.compiler.disable(self.counted)(item)
        costs: Costs = known[1]
        return costs

    def relative(self, device: torch.device, item: Item | None = None) -> Tensor | None:
        """The costs over their mean, as an auction takes them, or None if they are equal."""
        if self.given is None and self.inner.alike:
            return None
        return relative_costs(self.costs(item).full, device)

    def flops(self, name: str, part: nn.Module | None, item: Item) -> float:
        """The FLOPs of another part of the layer, for one item."""
        if part is None:
            return 0
        return self._remembered(name, part, item, lambda x: probe(part, x)[1])

    def _work(self, item: Item) -> list[float]:
        """What a timed cost grows with. An expert with no FLOPs to count still reads its item."""
        counts = self.counted(item).full if self.given is None else [0] * len(self.given)
        return [max(flops, math.prod(item.shape), 1) for flops in counts]

    def _remembered[T](
        self, name: str, part: nn.Module, item: Item, measure: Callable[[Tensor], T]
    ) -> T:
        structure = structure_of(part)
        known = self._measured.get((name, item))
        if known is None or known[0] != structure:
            example = torch.zeros(1, *item.shape, dtype=item.dtype, device="cpu")
            known = self._measured[name, item] = structure, measure(example)
        found: T = known[1]
        return found


def structure_of(part: nn.Module) -> list[object]:
    """What changes when a module in `part` is replaced or resized, or a routed one is timed."""
    modules = modules_in(part)
    shapes = [p.shape for own in map(parameters_of, modules) for p in own.values() if p is not None]
    meters = [getattr(m, "meter", None) for m in modules if isinstance(m, RoutedLayer)]
    return [*modules, *shapes, *[meter.timed for meter in meters if isinstance(meter, CostMeter)]]


def _measure(experts: Experts, example: Tensor) -> Costs:
    own = tuple(experts.measure(example))
    if not isinstance(experts, ExpertList):
        return Costs(own, own)
    return Costs(
        own, tuple(c + nested_flops(e, example) for c, e in zip(own, experts, strict=True))
    )


def nested_flops(
    module: nn.Module,
    x: Tensor,
    run: Callable[[Tensor], Any] | None = None,
    but: nn.Module | None = None,
) -> float:
    """What the routed layers in `module`, `but` one, would take in full, for the input `x`."""
    layers = {each for each in module.modules() if isinstance(each, RoutedLayer)} - {but}
    total = 0.0

    def note(layer: RoutedLayer, decision: Decision) -> None:
        nonlocal total
        total += float(layer.bill(decision).full.sum())

    def listen(x: Tensor) -> Any:
        with ExitStack() as stack:
            for layer in layers - nested_layers(layers):
                stack.enter_context(layer.context.listening(partial(note, layer)))
            return (run or module)(x)

    if layers:
        probe(module, x, listen)
    return total


def bill(
    decision: Decision,
    meter: CostMeter,
    router_flops: float,
    pool: nn.Module | None,
    shared: nn.Module | None,
) -> Bill:
    """The FLOPs of each item."""
    won, item, real = decision.routing.won.cpu(), Item.of(decision.details[0]), decision.real
    # A pool takes the items with all the dimensions that count them.
    pooled = item._replace(shape=(1,) * (len(decision.shape) - 1) + item.shape)
    counted = (won.new_ones(len(won)) if real is None else real.cpu()).double()

    def totals(costs: Costs) -> tuple[Tensor, Tensor]:
        winners = (won * constant(costs.own, torch.float64, won.device)).sum(-1)
        return winners, counted * sum(costs.full)

    experts, dense = totals(meter.counted(item))
    paid, full = (experts, dense) if meter.timed is None else totals(meter.costs(item))
    router = counted * (router_flops + meter.flops("pool", pool, pooled))
    return Bill(experts, router, counted * meter.flops("shared", shared, item), dense, paid, full)


def spending(
    decision: Decision, meter: CostMeter, auction: Auction | None, unit: float
) -> Spending:
    """The demand of each item, in whole multiples of `unit` FLOPs."""
    (bids, won, _), item = decision.routing, Item.of(decision.details[0])
    own, full = ([round(cost / unit) for cost in costs] for costs in meter.costs(item))

    def charges(costs: list[int]) -> Tensor:
        return constant(tuple(costs), torch.int64, won.device)

    spent = (won * charges(own)).sum(-1)
    dense = torch.full_like(spent, sum(full))
    if auction is None:
        return Spending(spent, dense, fixed=spent)
    fixed = torch.full_like(spent, sum(sorted(full)[: auction.min_experts]))
    if own != full:  # A winner's nested layers bill themselves, but would go if it lost.
        fixed += spent - (won * charges(full)).sum(-1)
    costs = meter.relative(won.device, item)
    return Spending(spent, dense, fixed, *auction.demand(bids.detach(), costs, charges(full)))
