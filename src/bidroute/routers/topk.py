"""The router with a fixed number of winners."""

import torch
from torch import Tensor
from torch.types import Device

from bidroute import checks
from bidroute.routers.base import Router, Routing, highest, linear


class TopKRouter(Router):
    """The `k` highest bidders win.

    Args:
        dim: Features of an item.
        num_experts: Experts that bid.
        k: Winners of each item.
        scores: `"softmax"` or `"sigmoid"`, which turns logits into bids.
        renormalize: Whether the winners' weights are their bids divided by their sum. By default
            they are, unless `k` is 1: a lone weight would be constant, and teach the router nothing.
        scale: A factor on the weights.

    Example:
        >>> TopKRouter(16, 8, k=2)(torch.randn(3, 16)).won.sum(-1)
        tensor([2, 2, 2])
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        k: int,
        *,
        scores: str = "softmax",
        renormalize: bool | None = None,
        scale: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_experts, device=device, dtype=dtype)
        self.k = checks.whole("k", k, 1, num_experts)
        self.scores = checks.choice("scores", scores, ("softmax", "sigmoid"))
        self.scale = checks.number("scale", scale)
        if renormalize and k == 1:
            raise ValueError(
                "With k=1, renormalize=True makes every weight 1, so the router would get no "
                "gradient. Leave renormalize out, or raise k."
            )
        self.renormalize = k > 1 if renormalize is None else renormalize
        self.reset_parameters()

    @property
    def winners(self) -> tuple[int, int]:
        return self.k, self.k

    def forward(self, x: Tensor) -> Routing:
        logits = linear(self.features(x), self.weight)
        bids = logits.softmax(-1) if self.scores == "softmax" else logits.sigmoid()
        won = highest(self.boosted(bids), self.k)
        weights = bids * won
        if self.renormalize:
            return Routing(bids, won, weights * (self.scale / (weights.sum(-1, True) + 1e-15)))
        return Routing(bids, won, weights * self.scale)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, k={self.k}, scores={self.scores!r}, "
            f"renormalize={self.renormalize}, scale={self.scale:g}"
        )
