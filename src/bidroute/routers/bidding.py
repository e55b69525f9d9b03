"""The router whose experts run only when they are worth their cost."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from bidroute._torch import children_of
from bidroute._utils import checks
from bidroute._utils.hooks import unhooked
from bidroute.core.auction import Auction, Routing, Terms
from bidroute.core.selection import sum_to_one
from bidroute.kernels.routing import MAX_LOG_BID, Bidder, Decider, Weighting, serving
from bidroute.routers.base import PricedRouter, linear


class BiddingRouter(PricedRouter):
    """An expert wins when `bid > price × cost`, so the number of winners varies by item.

    A cost counts relative to the model's mean expert, and an expert that costs nothing always wins.
    A NaN in an item makes all experts run for it, up to `max_experts`. It shows in that item's
    output, and in no statistic.

    Args:
        dim: Features of an item.
        num_experts: Experts that bid.
        bids: `"softmax"` bids are learned end to end. They count `num_experts` times against the
            price, which starts at 1, and the winners' weights are their bids, scaled to
            about unit length.
            `"value"` bids are frozen, except by `fit_bids`. Their price starts at 0, where every
            expert runs, and each winner has weight 1.
        min_experts: The fewest winners of an item: by default 1 for softmax bids, 0 for value bids.
            Places that no expert wins go to the best bidder among the cheapest, so the lowest
            budget doesn't depend on the data.
        max_experts: The most winners of an item.
        norm: For softmax bids, 2 gives the weights about unit length, which trains better and
            loses less at a lower budget. 1 makes them sum to one, so that winners which are copies
            of one expert give just its output.
        scale: A factor on the weights: by default 1.2 for softmax bids, 1 for value bids.
        hidden_dim: Hidden units of the small MLP that makes value bids.

    Examples:
        >>> router = BiddingRouter(16, 8)
        >>> routing = router(torch.randn(100, 16))
        >>> bool((routing.won == (routing.bids * 8 > router.price)).all())
        True
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        *,
        bids: str = "softmax",
        min_experts: int | None = None,
        max_experts: int | None = None,
        norm: int = 2,
        scale: float | None = None,
        hidden_dim: int = 32,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        learned = checks.choice("bids", bids, ("softmax", "value")) == "softmax"
        super().__init__(
            dim,
            num_experts,
            min_experts=int(learned) if min_experts is None else min_experts,
            max_experts=max_experts,
            price=float(learned),
            bid_scale=num_experts if learned else 1,
            width=None if learned else checks.whole("hidden_dim", hidden_dim),
            device=device,
            dtype=dtype,
        )
        self.bids = bids
        self.norm = checks.whole("norm", norm, 1, 2)
        self.scale = checks.number("scale", (1.2 if learned else 1.0) if scale is None else scale)
        if not learned:
            self.bias = nn.Parameter(self.weight.new_empty(num_experts))
            self.hidden_weight = nn.Parameter(self.weight.new_empty(hidden_dim, dim))
            self.hidden_bias = nn.Parameter(self.weight.new_empty(hidden_dim))
            self.requires_grad_(False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bids == "value":
            nn.init.normal_(self.hidden_weight, std=self.dim**-0.5)
            nn.init.zeros_(self.hidden_bias)
            nn.init.zeros_(self.bias)

    @property
    def flops(self) -> int:
        hidden = self.dim * self.weight.shape[1] if self.bids == "value" else 0
        return super().flops + 2 * hidden

    @property
    def balanced(self) -> bool:
        return self.bids == "softmax" and super().balanced

    def log_values(self, x: Tensor) -> Tensor:
        """The log of the value bids for features `x`."""
        hidden = F.gelu(linear(self.features(x), self.hidden_weight, self.hidden_bias))
        return linear(hidden, self.weight, self.bias).clamp(max=MAX_LOG_BID)

    def offers(self, bids: Tensor) -> Tensor:
        """Softmax bids as they count in the auction, for a subclass that favours some."""
        return bids

    def forward(self, x: Tensor) -> Routing:
        if serving(self) and (routing := self._few(x, self.auction.terms)):
            return routing
        if self.bids == "value":
            bids = self.log_values(x.detach()).exp()
            won = self.auction(bids)
            # A NaN among the features must show in the output, even if the experts never see it.
            return Routing(bids, won, bids.where(bids.isnan(), self.scale) * won)
        bids = self.logits(x).softmax(-1)
        offers = self.offers(bids)
        won = self.auction(offers)
        weights = bids * won
        if self.norm == 1:
            return Routing(offers, won, sum_to_one(weights) * self.scale)
        # Unit length keeps the output's size whatever the number of winners, which the dial needs.
        # The mean bid is part of that length, or a lone winner would teach the router nothing.
        squares = (weights * weights).sum(-1, True) + self.num_experts**-2
        return Routing(offers, won, weights * (self.scale * squares.rsqrt()))

    def decider(self, terms: Terms | None) -> Decider | None:
        auction = children_of(self).get("auction")
        if type(self) is not BiddingRouter or type(auction) is not Auction or not unhooked(auction):
            return None
        if terms is None or terms.recorded is not None:
            return None
        if self.bids == "value":
            bidder = Bidder("value", self.hidden_weight, self.hidden_bias, self.weight, self.bias)
            return Decider(bidder, auction.rules(terms), Weighting(0, self.scale))
        weighting = Weighting(self.norm, self.scale, self.num_experts**-2)
        return Decider(
            Bidder("softmax", None, None, self.weight, None), auction.rules(terms), weighting
        )

    @property
    def options(self) -> dict[str, Any]:
        names = "bids", "min_experts", "max_experts", "norm", "scale"
        hidden = {"hidden_dim": self.weight.shape[1]} if self.bids == "value" else {}
        return super().options | {name: getattr(self, name) for name in names} | hidden
