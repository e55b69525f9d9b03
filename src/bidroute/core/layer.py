"""What `track`, the market and the dial know of a layer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.tensors import constant
from bidroute.checkpoint.recorded import Recorded
from bidroute.core.auction import Auction, Routing, Terms, relative_costs
from bidroute.core.context import Decision, PassContext
from bidroute.core.padding import real_items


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

    A subclass gives its `auction` and `usual_costs`, and its `forward` calls `decide`. The other
    members have defaults, for experts whose costs are the same for every item.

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
        costs, auction = sorted(self.usual_costs), self.auction
        fewest, most = (
            (0, len(costs)) if auction is None else (auction.min_experts, auction.max_experts)
        )
        return sum(costs[:fewest]), sum(costs[-most:])

    @property
    def routed_parts(self) -> list[nn.Module]:
        """The modules that run only for winners. Routed layers in them are part of `dense`."""
        return []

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

    def decide(self, bids: Tensor, shape: Sequence[int]) -> Routing:
        """Hold the auction at this pass's price, and tell whoever listens. Winners have weight 1.

        `bids` is [items, experts], for items that lie in this `shape`. Padding wins nothing.
        """
        auction, context = self.auction, self.context
        assert auction is not None
        mask = context.mask(torch.Size(shape))
        real = None if mask is None else real_items(mask, torch.Size(shape)).to(bids.device)
        terms = Terms(
            context.price(auction.price, bids, shape), relative_costs(self.usual_costs, bids.device)
        )
        won = auction(bids, terms) if real is None else auction(bids, terms) & real[:, None]
        routing = Routing(bids, won, won.to(bids.dtype))
        if not context.wanted(self.training):
            return routing
        weights = context.report(Decision(routing, shape, real, []), self.training, routing.weights)
        return routing._replace(weights=weights)

    def bill(self, decision: Decision) -> Bill:
        """The FLOPs of one call."""
        won, real = decision.routing.won.cpu(), decision.real
        counted = (won.new_ones(len(won)) if real is None else real.cpu()).double()
        experts = (won * counted.new_tensor(self.usual_costs)).sum(-1)
        return Bill.counted(experts, 0 * counted, 0 * counted, counted * sum(self.usual_costs))

    def even_cost(self, decision: Decision) -> float | None:
        """What each expert cost in this call, if `spending` follows from that and the auction."""
        return None

    def spending(self, decision: Decision, unit: float) -> Spending:
        """The demand of one call, in whole multiples of `unit` FLOPs, with no host sync."""
        (bids, won, _), auction = decision.routing, self.auction
        costs = tuple(round(cost / unit) for cost in self.usual_costs)
        charges = constant(costs, torch.int64, won.device)
        spent = (won * charges).sum(-1)
        dense = torch.full_like(spent, sum(costs))
        if auction is None:
            return Spending(spent, dense, fixed=spent)
        fixed = torch.full_like(spent, sum(sorted(costs)[: auction.min_experts]))
        demand = auction.demand(
            bids.detach(), relative_costs(self.usual_costs, won.device), charges
        )
        return Spending(spent, dense, fixed, *demand)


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
