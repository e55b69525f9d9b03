"""Where the compute went."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute.layers.costs import router_flops
from bidroute.layers.mixture import MixtureOfExperts, routed_layers
from bidroute.layers.taps import Decision


class _Call(NamedTuple):
    won: Tensor  # [..., experts]
    real: Tensor  # [...]
    samples: Tensor  # an empty batch, as in `Decision`
    features: Tensor


class _Flops(NamedTuple):
    """Each item's FLOPs."""

    experts: Tensor
    router: Tensor
    shared: Tensor
    dense: Tensor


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
        """`expert_flops / dense_flops`, or 0 if nothing ran."""
        return self.expert_flops / (self.dense_flops or 1)


class LayerUsage(_Totals):
    """What one layer did.

    Tensors by item have the shape of the layer's items, with its calls joined along the first
    dimension. If the calls differ in other dimensions, the items are flattened.
    """

    def __init__(self, layer: MixtureOfExperts) -> None:
        self._layer = layer
        self._calls: list[_Call] = []
        self._billed: list[_Flops] = []

    @property
    def items(self) -> int:
        """How many real items came."""
        return sum(int(call.real.sum()) for call in self._calls)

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
        return _join([f.experts + f.router + f.shared for f in self._flops()] or [torch.zeros(0)])

    def _record(self, decision: Decision) -> None:
        won, shape = decision.routing.won, tuple(decision.shape) or (1,)
        real = won.new_ones(len(won)) if decision.real is None else decision.real.clone()
        won, real = won.reshape(*shape, won.shape[1]), real.view(shape)
        self._calls.append(_Call(won, real, decision.samples, decision.features))

    def _flops(self) -> list[_Flops]:
        # Billed only when asked, since a new shape of item means running the experts to measure.
        for won, real, samples, features in self._calls[len(self._billed) :]:
            example = samples.new_zeros((1,) * real.ndim + samples.shape[1:])
            bill = self._layer.meter.bill(example, real.ndim)
            costs, ones = (
                torch.tensor(bill.experts, dtype=torch.float64, device="cpu"),
                real.cpu().double(),
            )
            router = router_flops(self._layer.router, features) + bill.pool
            experts = (won.cpu() * costs).sum(-1)
            self._billed.append(
                _Flops(experts, router * ones, bill.shared * ones, costs.sum() * ones)
            )
        return self._billed

    def _total(self, part: str) -> float:
        return math.fsum(getattr(flops, part).sum().item() for flops in self._flops())


class Usage(_Totals):
    """What a model's routed layers did. It prints as a table.

    Attributes:
        layers: Each layer's `LayerUsage`, by its name in the model.
    """

    def __init__(self, layers: dict[str, LayerUsage]) -> None:
        self.layers = layers

    @property
    def item_flops(self) -> Tensor:
        """Each item's FLOPs in all layers, such as [batch, length] for a language model."""
        flops = {name: layer.item_flops for name, layer in self.layers.items() if layer._calls}
        shapes = {name: list(layer.shape) for name, layer in flops.items()}
        if len({tuple(shape) for shape in shapes.values()}) > 1:
            raise ValueError(
                f"The layers saw different items, {shapes}. Read usage.layers[name].item_flops."
            )
        return torch.stack(list(flops.values())).sum(0) if flops else torch.zeros(0)

    def _total(self, part: str) -> float:
        return math.fsum(layer._total(part) for layer in self.layers.values())

    def __repr__(self) -> str:
        rows = [["layer", "items", "winners", "compute", "experts", "router", "shared", "FLOPs"]]
        for name, layer in self.layers.items():
            winners = int(layer.loads.sum()) / max(layer.items, 1)
            rows.append([name or "(model)", f"{layer.items:,}", f"{winners:.2f}", *_cells(layer)])
        rows.append(["total", "", "", *_cells(self)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        )


@contextmanager
def track(model: nn.Module) -> Iterator[Usage]:
    """Count the forward passes that this thread makes through the routed layers of `model`.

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
            stack.enter_context(layer._layer.taps.listening(layer._record))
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
