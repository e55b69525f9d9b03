"""Where the compute went."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.progress import columns
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, nested_layers, routed_layers


class _Call(NamedTuple):
    won: Tensor  # [..., experts]
    items: int
    bill: Bill  # [...]
    carriers: Tensor | None  # [...]
    origins: Tensor | None
    outcome: Tensor  # [..., size], for `replay`
    real: Tensor | None  # [...]


class _Totals:
    """The figures that a layer and a whole model both have."""

    def _total(self, part: str) -> float:
        raise NotImplementedError

    @property
    def expert_flops(self) -> float:
        """FLOPs of the winners."""
        return self._total("experts")

    @property
    def router_flops(self) -> float:
        """FLOPs of routing, a `pool` included."""
        return self._total("router")

    @property
    def shared_flops(self) -> float:
        """FLOPs of shared experts."""
        return self._total("shared")

    @property
    def dense_flops(self) -> float:
        """FLOPs that running every routed expert would have taken."""
        return self._total("dense")

    @property
    def flops(self) -> float:
        """FLOPs of winners, routing and shared experts together. A multiply-add is two."""
        return self.expert_flops + self.router_flops + self.shared_flops

    @property
    def compute(self) -> float:
        """The winners' cost over that of every routed expert, or 0 if nothing ran.

        It is `expert_flops / dense_flops`, unless a layer prices its experts by time.
        """
        return self._total("paid") / (self._total("full") or 1)


class LayerUsage(_Totals):
    """What one layer did.

    Tensors by item have the shape of the layer's items, with its calls joined along the first
    dimension. If the calls differ in other dimensions, the items are flattened.
    """

    def __init__(self, layer: RoutedLayer) -> None:
        self._layer = layer
        self._calls: list[_Call] = []

    @property
    def items(self) -> int:
        """How many real items came."""
        return sum(call.items for call in self._calls)

    @property
    def won(self) -> Tensor:
        """[..., experts], the winners of each item."""
        none = torch.zeros(0, self._layer.num_experts, dtype=torch.bool)
        return _join([call.won for call in self._calls] or [none], trailing=1)

    @property
    def loads(self) -> Tensor:
        """[experts], how many items each expert won."""
        return self.won.flatten(0, -2).sum(0)

    @property
    def item_flops(self) -> Tensor:
        """[...], each item's part of `flops`."""
        bills = (call.bill for call in self._calls)
        return _join([b.experts + b.router + b.shared for b in bills] or [torch.zeros(0)])

    @property
    def carriers(self) -> Tensor | None:
        """[batch, length], the place of the token that carries each, or -1 for padding.

        It is None unless this layer is a token auction that has run.
        """
        found = [call.carriers for call in self._calls if call.carriers is not None]
        return _join(found) if found else None

    def _spread(self, nested: LayerUsage) -> Tensor | None:
        """A nested layer's `item_flops`, by this layer's items, if it knows which those are."""
        origins, start = [], 0
        for call in self._calls:
            if call.origins is None:
                return None
            origins.append(call.origins.cpu() + start)
            start += call.bill.dense.numel()
        own, index = self.item_flops, torch.cat(origins)
        theirs = torch.cat(
            [(c.bill.experts + c.bill.router + c.bill.shared).flatten() for c in nested._calls]
        )
        return (
            own.new_zeros(start).index_add_(0, index, theirs).view_as(own)
            if len(index) == len(theirs)
            else None
        )

    def _record(self, decision: Decision) -> None:
        won, shape = decision.routing.won, tuple(decision.shape) or (1,)
        items = len(won) if decision.real is None else int(decision.real.sum())
        bill = Bill(*(flops.view(shape) for flops in self._layer.bill(decision)))
        won, carriers = won.reshape(*shape, won.shape[1]), self._layer.carriers(decision)
        outcome, origins = self._layer.outcome(decision), self._layer.origins(decision)
        real = None if decision.real is None else decision.real.reshape(shape).clone()
        outcome = outcome.reshape(*shape, outcome.shape[1])
        self._calls.append(_Call(won, items, bill, carriers, origins, outcome, real))

    def _total(self, part: str) -> float:
        return math.fsum(getattr(call.bill, part).sum().item() for call in self._calls)


class Usage(_Totals):
    """What a model's routed layers did. It prints as a table.

    Attributes:
        layers: Each layer's `LayerUsage`, by its name in the model.
    """

    def __init__(self, layers: dict[str, LayerUsage]) -> None:
        self.layers = layers
        self._nested = nested_layers(usage._layer for usage in layers.values())

    @property
    def item_flops(self) -> Tensor:
        """Each item's FLOPs in all layers, such as [batch, length] for a language model."""
        flops = {name: layer.item_flops for name, layer in self.layers.items() if layer._calls}
        for outer in (self.layers[name] for name in flops):
            inside = nested_layers([outer._layer])
            for name in (name for name in flops if self.layers[name]._layer in inside):
                spread = outer._spread(self.layers[name])
                flops[name] = flops[name] if spread is None else spread
        shapes = {name: list(layer.shape) for name, layer in flops.items()}
        if len({tuple(shape) for shape in shapes.values()}) > 1:
            raise ValueError(
                f"The layers saw different items, {shapes}. Read usage.layers[name].item_flops."
            )
        return torch.stack(list(flops.values())).sum(0) if flops else torch.zeros(0)

    def _total(self, part: str) -> float:
        # A nested layer's full cost is already part of the expert that it lies in.
        skipped = self._nested if part in ("dense", "full") else ()
        counted = (usage for usage in self.layers.values() if usage._layer not in skipped)
        return math.fsum(usage._total(part) for usage in counted)

    def __repr__(self) -> str:
        rows = [["layer", "items", "winners", "compute", "experts", "router", "shared", "FLOPs"]]
        for name, layer in self.layers.items():
            winners = int(layer.loads.sum()) / max(layer.items, 1)
            rows.append([name or "(model)", f"{layer.items:,}", f"{winners:.2f}", *_cells(layer)])
        rows.append(["total", "", "", *_cells(self)])
        return columns(rows)


@contextmanager
def track(model: nn.Module) -> Iterator[Usage]:
    """Count the passes that this thread or task makes through the routed layers of `model`.

    Examples:
        >>> from bidroute import FeedForwardExperts, MixtureOfExperts, TopKRouter
        >>> layer = MixtureOfExperts(FeedForwardExperts(64, 32, 8), TopKRouter(64, 8, k=2))
        >>> with track(layer) as usage:
        ...     _ = layer(torch.randn(100, 64))
        >>> usage
        layer    items  winners  compute  experts  router  shared  FLOPs
        (model)    100     2.00    0.250    2.46M    102k       0  2.56M
        total                      0.250    2.46M    102k       0  2.56M
    """
    usage = Usage({name: LayerUsage(layer) for name, layer in routed_layers(model).items()})
    with ExitStack() as stack:
        for layer in usage.layers.values():
            stack.enter_context(layer._layer.context.listening(layer._record))
        yield usage


def _join(tensors: list[Tensor], trailing: int = 0) -> Tensor:
    if len({t.shape[1:] for t in tensors}) > 1:
        tensors = [t.flatten(0, -1 - trailing) for t in tensors]
    return torch.cat(tensors)


def _cells(totals: _Totals) -> list[str]:
    flops = totals.expert_flops, totals.router_flops, totals.shared_flops, totals.flops
    return [f"{totals.compute:.3f}", *map(_short, flops)]


def _short(number: float) -> str:
    power = min(int(math.log10(max(float(f"{number:.3g}"), 1))) // 3, 5)
    return f"{number / 1000**power:.3g}{' kMGTP'[power]}".strip()
