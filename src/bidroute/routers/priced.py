"""The auction: who wins at a price, and what would be spent at any other."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from bidroute._utils import checks
from bidroute.routers.base import Router, highest

DIAL_POINTS = 256


class PricedRouter(Router):
    """Base of routers whose winners are the experts with `bid > price × cost`.

    A subclass computes bids and weights, and asks `auction` who won.

    Attributes:
        price: λ, for an expert of this layer's mean cost.
        costs: [experts], each expert's cost over that mean. The layer sets them.
        dial: [2, points], budgets and the log of their prices, as `calibrate` found them.
        calibrated: 1 if the dial holds, 0 if there is none, -1 if training has outdated it.
        bid_scale: What a bid counts for against the price.
    """

    price: Tensor
    costs: Tensor
    dial: Tensor
    calibrated: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        *,
        min_experts: int,
        max_experts: int | None,
        price: float,
        bid_scale: float = 1.0,
        width: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_experts, width=width, device=device, dtype=dtype)
        most = num_experts if max_experts is None else max_experts
        self.max_experts = checks.whole("max_experts", most, 1, num_experts)
        self.min_experts = checks.whole("min_experts", min_experts, 0, self.max_experts)
        self.bid_scale = bid_scale
        self._first_price = checks.number("price", price)
        self._costs = [1.0] * num_experts
        shapes = {"price": (), "costs": (num_experts,), "dial": (2, DIAL_POINTS), "calibrated": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, self.boost.new_empty(shape))

    def reset_parameters(self) -> None:
        """Also return to the first price, with no calibration."""
        super().reset_parameters()
        self.price.fill_(self._first_price)
        self.dial.zero_()
        self.calibrated.zero_()
        self.set_costs(self._costs)

    def set_costs(self, costs: Sequence[float]) -> None:
        """Tell the router what its experts cost, in any unit."""
        mean = sum(costs) / len(costs) or 1.0
        self._costs = [cost / mean for cost in costs]
        self.costs.copy_(self.costs.new_tensor(self._costs))

    @property
    def winners(self) -> tuple[int, int]:
        return self.min_experts, self.max_experts

    def limits(self, bids: Tensor) -> Tensor:
        """The highest price at which each bid is worth its cost."""
        return self.boosted(bids).mul_(self.bid_scale / self.costs)

    def auction(self, bids: Tensor) -> Tensor:
        """Return who wins at today's price."""
        limits = self.limits(bids)
        won = ~(limits < self.price)  # So a NaN wins, and shows in its item's output.
        if self.max_experts < self.num_experts:
            won &= highest(limits, self.max_experts)
        return self._fill(won, limits)

    def demand(self, bids: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Return `limits` and `steps`, which give an item's spending at every price.

        At price p it spends `steps[limits >= p].sum()`, in the unit of `costs`, on top of its
        `min_experts` cheapest experts.
        """
        limits = self.limits(bids)
        steps = costs.expand_as(limits)
        if self.max_experts < self.num_experts:
            steps = steps * highest(limits, self.max_experts)
        won = torch.zeros_like(limits, dtype=torch.bool)
        spent = costs.sort().values[: self.min_experts].sum()
        # The best bidders only take the place of experts that would have run anyway.
        for best in limits.topk(self.min_experts).indices.unsqueeze(-1).unbind(-2):
            before = spent
            spent = (self._fill(won.scatter_(-1, best, True), limits) * costs).sum(-1, True)
            steps = steps.scatter(-1, best, spent - before)
        return limits, steps

    def _fill(self, won: Tensor, limits: Tensor) -> Tensor:
        """Top each item up to `min_experts` with the best bidders among its cheapest losers.

        Taking the cheapest makes the lowest reachable budget independent of the data.
        """
        for have in range(self.min_experts):
            costs = self.costs.where(~won, math.inf) if have else self.costs
            best = limits.where(costs == costs.amin(-1, True), -1).max(-1, True).indices
            short = won.sum(-1, True, dtype=torch.int16) == have
            won = won.scatter(-1, best, short | won.gather(-1, best))
        return won
