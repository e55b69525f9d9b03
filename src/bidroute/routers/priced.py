"""The base of routers that hold an auction."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from bidroute.routers.auction import Auction
from bidroute.routers.base import Router

_FROM_THE_AUCTION = frozenset(
    ["price", "boost", "dial", "calibrated", "bid_scale", "min_experts", "max_experts"]
)


class PricedRouter(Router):
    """Base of routers whose winners are the experts with `bid > price × cost`.

    A subclass computes bids and weights, and asks `self.auction(bids)` who won.

    Args:
        dim: Features of an item.
        num_experts: Experts that bid.
        min_experts: The fewest winners of an item.
        max_experts: The most winners of an item.
        price: The price to start from. At 0, every expert runs.
        bid_scale: What a bid counts for against the price.
        width: The columns of `weight`, which has a row for each expert. By default, `dim`.

    Attributes:
        auction: The `Auction`, which owns the price, the costs and the dial.
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        *,
        min_experts: int = 0,
        max_experts: int | None = None,
        price: float = 0.0,
        bid_scale: float = 1.0,
        width: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_experts, width=width, device=device, dtype=dtype)
        self.auction = Auction(
            num_experts,
            price=price,
            min_experts=min_experts,
            max_experts=max_experts,
            bid_scale=bid_scale,
            device=device,
        )

    def reset_parameters(self) -> None:
        """Also return to the first price, with no calibration."""
        super().reset_parameters()
        self.auction.reset_parameters()

    @property
    def winners(self) -> tuple[int, int]:
        auction = self.auction
        return auction.min_experts, auction.max_experts

    @property
    def costs(self) -> Tensor:
        """[experts], each expert's cost over this layer's mean."""
        costs = self.auction.terms.costs
        return torch.ones_like(self.boost) if costs is None else costs

    def __getattr__(self, name: str) -> Any:
        """Read the auction's settings and state, such as `price`, as the router's own."""
        if name in _FROM_THE_AUCTION:
            return getattr(self.auction, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FROM_THE_AUCTION:
            setattr(self.auction, name, value)
        else:
            super().__setattr__(name, value)
