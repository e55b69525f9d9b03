"""The router with a fixed number of winners."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from bidroute._utils import checks
from bidroute.routers.base import Router, Routing, linear
from bidroute.routers.selection import boosted, highest


class TopKRouter(Router):
    """The `k` highest bidders win.

    Args:
        dim: Features of an item.
        num_experts: Experts that bid.
        k: Winners of each item.
        scores: `"softmax"` or `"sigmoid"`, which turns logits into bids.
        renormalize: Whether the winners' weights are their bids divided by their norm. By default
            they are, unless `k` is 1: a lone, constant weight would teach the router nothing.
        norm: 1 makes the weights sum to one, as is usual. 2 gives them unit length.
        scale: A factor on the weights.

    Attributes:
        boost: [experts], a log-factor on the bids of starving experts, as in `Auction`.

    Examples:
        >>> TopKRouter(16, 8, k=2)(torch.randn(3, 16)).won.sum(-1)
        tensor([2, 2, 2])
    """

    boost: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        k: int,
        *,
        scores: str = "softmax",
        renormalize: bool | None = None,
        norm: int = 1,
        scale: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_experts, device=device, dtype=dtype)
        self.k = checks.whole("k", k, 1, num_experts)
        self.scores = checks.choice("scores", scores, ("softmax", "sigmoid"))
        self.norm = checks.whole("norm", norm, 1, 2)
        self.scale = checks.number("scale", scale)
        if renormalize and k == 1:
            raise ValueError(
                "With k=1, renormalize=True makes every weight 1, so the router would get no "
                "gradient. Leave renormalize out, or raise k."
            )
        self.renormalize = k > 1 if renormalize is None else renormalize
        self.register_buffer("boost", self.weight.new_empty(num_experts, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.boost.zero_()

    @property
    def winners(self) -> tuple[int, int]:
        return self.k, self.k

    def forward(self, x: Tensor) -> Routing:
        logits = linear(self.features(x), self.weight)
        bids = logits.softmax(-1) if self.scores == "softmax" else logits.sigmoid()
        won = highest(boosted(bids, self.boost.exp()), self.k)
        weights = bids * won
        if self.renormalize:
            length = weights.sum(-1, True) if self.norm == 1 else weights.norm(dim=-1, keepdim=True)
            weights = weights / length.clamp(min=1e-15)
        return Routing(bids, won, weights if self.scale == 1 else weights * self.scale)

    @property
    def options(self) -> dict[str, Any]:
        names = "k", "scores", "renormalize", "norm", "scale"
        return super().options | {name: getattr(self, name) for name in names}
