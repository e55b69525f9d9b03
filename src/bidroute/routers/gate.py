"""A trained top-k gate, with a price on its weights."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from bidroute.core.auction import Routing
from bidroute.core.selection import highest
from bidroute.routers.base import PricedRouter


class GateRouter(PricedRouter):
    """Softmax top-k at price 0. At a higher price, winners with small weights drop out.

    The others keep their weights, so the output loses only what those would have added.
    Models that `swap_experts` saved in format 1 hold this router.
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        k: int,
        *,
        renormalize: bool,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        limits = {"min_experts": 1, "max_experts": k}
        super().__init__(dim, num_experts, **limits, price=0, device=device, dtype=dtype)
        self.renormalize = renormalize
        self.reset_parameters()

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"k": self.max_experts, "renormalize": self.renormalize}

    def forward(self, x: Tensor) -> Routing:
        bids = self.logits(x).softmax(-1)
        if self.renormalize:
            best = highest(self.auction.limits(bids, None), self.max_experts)
            bids = bids / (bids * best).sum(-1, True)
        won = self.auction(bids)
        return Routing(bids, won, bids * won)
