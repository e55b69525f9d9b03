"""One price for all the layers of a model."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.core.context import at_prices
from bidroute.core.layer import RoutedLayer, nested_layers, routed_layers
from bidroute.routers import Auction


class Market:
    """A model's routed layers. Its price is for an expert of the model's mean cost.

    Attributes:
        layers: Every routed layer, by name.
        nested: Those inside another's experts, whose full cost is part of that one's.
        unit: The FLOPs of the mean expert.
        auctions: The auction of each layer that has a price to set.
        rates: Each such layer's price over the market's: its own is for its own mean expert.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = routed_layers(model)
        if any(layer.device.type == "meta" for layer in self.layers.values()):
            raise ValueError("The model is on the meta device. Give it real weights first.")
        self.nested = nested_layers(self.layers.values())
        costs = {layer: layer.usual_costs for layer in self.layers.values()}
        self.unit = sum(map(sum, costs.values())) / sum(map(len, costs.values())) or 1.0
        self.auctions: dict[RoutedLayer, Auction] = {
            layer: layer.auction for layer in costs if layer.auction and any(costs[layer])
        }
        self.rates = {
            layer: sum(costs[layer]) / layer.num_experts / self.unit for layer in self.auctions
        }

    @property
    def device(self) -> torch.device:
        return next(iter(self.layers.values())).device

    @property
    def price(self) -> Tensor:
        """The stored price."""
        for layer, auction in self.auctions.items():
            return (auction.price / self.rates[layer]).to(self.device)
        return torch.zeros((), dtype=torch.float32, device=self.device)

    @price.setter
    def price(self, price: Tensor) -> None:
        for layer, auction in self.auctions.items():
            auction.price.copy_(price * self.rates[layer])

    def at(self, price: float) -> AbstractContextManager[None]:
        """Use another price than the stored one, in this thread or task alone."""
        return at_prices({layer.context: price * rate for layer, rate in self.rates.items()})

    @property
    def reach(self) -> tuple[float, float]:
        """The least and the most compute at any price, for layers that all see the same items."""
        outer = [layer for layer in self.layers.values() if layer not in self.nested]
        total = sum(sum(layer.usual_costs) for layer in outer) or 1.0
        low, high = (sum(ends) for ends in zip(*(layer.reach for layer in outer), strict=True))
        return low / total, high / total

    def check_budget(self, name: str, compute: object) -> float:
        """Return `compute` if it is within `reach`."""
        budget, (low, high) = checks.number(name, compute, 0, 1), self.reach
        check_reach(name, budget, low, high, len(self.rates) == len(self.layers))
        if not self.rates and high - low > 1e-6:
            raise ValueError(
                f"{name}={budget:g} needs a price to steer, and no layer has one. Use "
                "BiddingRouter, or leave the target out to only balance the load."
            )
        return budget


def priced_market(model: nn.Module) -> Market:
    """The market of a model that has a price to set."""
    market = Market(model)
    if not market.rates:
        raise ValueError(
            f"No layer of {type(model).__name__} has a price. Only BiddingRouter and other priced "
            "routers have a dial, and only over experts that cost something."
        )
    return market


def check_reach(name: str, budget: float, low: float, high: float, all_priced: bool) -> None:
    """Raise unless `budget` is from `low` to `high`, to the digits that the error shows."""
    if low * (1 - 1e-3) <= budget <= high * (1 + 1e-3):
        return
    remedy = (
        "Lower min_experts, or ask for more" if budget < low else "Raise max_experts, or a gate's k"
    )
    if not all_priced:
        remedy = (
            "Top-k and dense layers ignore the price: change k, or use BiddingRouter, whose "
            "min_experts and max_experts set the range"
        )
    raise ValueError(
        f"{name}={budget:g} is out of reach: this model's compute can be from {low:.4g} to "
        f"{high:.4g}. {remedy}."
    )
