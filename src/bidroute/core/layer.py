"""What `track`, the market and the dial know of a layer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute.checkpoint.recorded import Recorded
from bidroute.core.context import Decision, PassContext
from bidroute.routers import Auction


class Bill(NamedTuple):
    """Each item's FLOPs in one call: float64 on the CPU, and zero for padding."""

    experts: Tensor  # of the winners, less any routed layers inside them
    router: Tensor
    shared: Tensor
    dense: Tensor  # of every expert, with any routed layers inside them in full
    paid: Tensor  # `experts` at the layer's costs, which may be times
    full: Tensor  # `dense` at those costs

    @classmethod
    def counted(cls, experts: Tensor, router: Tensor, shared: Tensor, dense: Tensor) -> Bill:
        """The bill of a layer whose costs are its FLOPs."""
        return cls(experts, router, shared, dense, paid=experts, full=dense)


class Spending(NamedTuple):
    """What each item of one call spent, and would have spent at other prices, in integers.

    At the layer's price p, item n spends `fixed[n] + steps[n][limits[n] >= p].sum()`.
    """

    spent: Tensor  # [items]
    dense: Tensor  # [items]
    fixed: Tensor  # [items]
    limits: Tensor | None = None  # [items, bids], if the layer has a price
    steps: Tensor | None = None  # [items, bids]


class RoutedLayer(Recorded):
    """A layer that runs only some of its experts for each item, and can say what that cost.

    A subclass's `forward` holds its auction at `context.price`, and gives `context.report` a `Decision`.

    Attributes:
        num_experts: How many things an item can win.
        context: The price, the mask and the listeners of the pass under way.
    """

    bills_itself = True  # So `probe` leaves it out of the FLOPs of a module around it.
    length_first = False  # whether it reports as [batch, length] what it got the other way round

    def __init__(self, num_experts: int) -> None:
        super().__init__(extra_bytes=26 * num_experts)  # room for a cost of each, as JSON
        self.num_experts = num_experts
        self.context = PassContext()

    @property
    def auction(self) -> Auction | None:
        """The owner of this layer's price and dial, if it has a price."""
        raise NotImplementedError

    @property
    def usual_costs(self) -> tuple[float, ...]:
        """Each expert's FLOPs for a usual item."""
        raise NotImplementedError

    @property
    def costs(self) -> Tensor:
        """[experts], each expert's FLOPs for a usual item."""
        return torch.tensor(self.usual_costs, dtype=torch.float32, device=self.device)

    @property
    def reach(self) -> tuple[float, float]:
        """No price makes a usual item spend fewer FLOPs than the first, or more than the second."""
        raise NotImplementedError

    @property
    def routed_parts(self) -> list[nn.Module]:
        """The modules that run only for winners. Routed layers in them are part of `dense`."""
        raise NotImplementedError

    @property
    def balanced(self) -> bool:
        """Whether a controller should even out the experts' loads."""
        return False

    def revive(self, shares: Tensor) -> None:
        """Help starving experts, given each one's share of a `balanced` load. An even one is 1."""

    @property
    def balance_bias(self) -> Tensor | None:
        """[experts], a bias on the bids for a controller to even out the loads with."""
        return None

    @property
    def shows_logits(self) -> bool:
        """Whether its reports have what a z-loss needs."""
        return False

    def outcome(self, decision: Decision) -> Tensor:
        """[items, outcome_size], what `context.recorded` gives this layer back in a replay."""
        return decision.routing.won

    @property
    def outcome_size(self) -> int:
        """The columns of an `outcome`."""
        return self.num_experts

    def replay_refusal(self, most_winners: int) -> str | None:
        """Why this layer cannot repeat a record with so many winners an item, if it cannot."""
        return f"a {type(self).__name__} cannot repeat its winners. Replay only layers of experts"

    def carriers(self, decision: Decision) -> Tensor | None:
        """For a layer that joins items, the place of the one that carries each."""
        return None

    def origins(self, decision: Decision) -> Tensor | None:
        """If it is known, the item that each item of a nested layer stands for, all flattened."""
        return None

    def bill(self, decision: Decision) -> Bill:
        """The FLOPs of one call."""
        raise NotImplementedError

    def spending(self, decision: Decision, unit: float) -> Spending:
        """The demand of one call, in whole multiples of `unit` FLOPs, with no host sync."""
        raise NotImplementedError


def routed_layers(model: nn.Module) -> dict[str, RoutedLayer]:
    """The routed layers in `model`, by name. There must be one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, RoutedLayer)}
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no MixtureOfExperts or other routed layer. Put one in the "
            "model first, or call bidroute.convert."
        )
    return layers


def nested_layers(layers: Iterable[RoutedLayer]) -> set[RoutedLayer]:
    """The routed layers that lie inside what these layers route."""
    parts = (part for layer in layers for part in layer.routed_parts)
    return {
        module for part in parts for module in part.modules() if isinstance(module, RoutedLayer)
    }
