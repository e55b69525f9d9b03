"""The router with a fixed number of winners."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from bidroute._utils import checks
from bidroute.core.auction import Routing, Terms
from bidroute.core.selection import boosted, highest, overruled, sum_to_one, top, within_best_groups
from bidroute.kernels.routing import Bidder, Decider, Rules, Weighting, serving
from bidroute.routers.base import Router


class TopKRouter(Router):
    """The `k` highest bidders win.

    With the same weight and bias, it can give the winners, weights and gradients of transformers'
    `DeepseekV3TopkRouter`, whose `norm_topk_prob` is `renormalize` here.

    Args:
        dim: Features of an item.
        num_experts: Experts that bid.
        k: Winners of each item.
        scores: `"softmax"` or `"sigmoid"`, which turns logits into bids.
        renormalize: Whether the winners' weights are their bids divided by their norm. By default
            they are, unless `k` is 1: a lone, constant weight would teach the router nothing.
        norm: 1 makes the weights sum to one, as is usual. 2 gives them unit length.
        scale: A factor on the weights.
        groups: How many runs of neighbouring experts there are, such as one for each machine.
        top_groups: From how many groups an item's winners may come: those whose two best bids add
            up to the most. By default, all.
        balance_bias: Whether a controller evens out the loads by a bias, and not by a loss.

    Attributes:
        boost: [experts], a log-factor on the bids of starving experts, as in `Auction`.
        balance_bias: [experts] or None. It is added to the bids to choose the winners, and is no
            part of the weights. Only a controller's `step` changes it, unless its `bias_lr` is 0.

    Examples:
        >>> TopKRouter(16, 8, k=2)(torch.randn(3, 16)).won.sum(-1)
        tensor([2, 2, 2])

        DeepSeek-V3's router:

        >>> router = TopKRouter(
        ...     7168, 256, k=8, scores="sigmoid", scale=2.5,
        ...     groups=8, top_groups=4, balance_bias=True
        ... )
    """

    boost: Tensor
    balance_bias: Tensor | None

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
        groups: int = 1,
        top_groups: int | None = None,
        balance_bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_experts, device=device, dtype=dtype)
        self.k = checks.whole("k", k, 1, num_experts)
        self.scores = checks.choice("scores", scores, ("softmax", "sigmoid"))
        self.norm = checks.whole("norm", norm, 1, 2)
        self.scale = checks.number("scale", scale)
        self.groups = checks.whole("groups", groups, 1, num_experts)
        top_groups = groups if top_groups is None else top_groups
        self.top_groups = checks.whole("top_groups", top_groups, 1, groups)
        if num_experts % groups or k > top_groups * num_experts // groups:
            raise ValueError(
                f"groups must divide num_experts, and top_groups of them must hold k experts. Got "
                f"groups={groups}, num_experts={num_experts}, top_groups={top_groups} and k={k}."
            )
        if renormalize and k == 1:
            raise ValueError(
                "With k=1, renormalize=True makes every weight 1, so the router would get no "
                "gradient. Leave renormalize out, or raise k."
            )
        self.renormalize = k > 1 if renormalize is None else renormalize
        self.register_buffer("boost", self.weight.new_empty(num_experts, dtype=torch.float32))
        self.register_buffer("balance_bias", torch.empty_like(self.boost) if balance_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for buffer in self.boost, self.balance_bias:
            if buffer is not None:
                buffer.zero_()

    @property
    def winners(self) -> tuple[int, int]:
        return self.k, self.k

    def forward(self, x: Tensor, recorded: Tensor | None = None) -> Routing:
        if serving(self) and recorded is None and (few := self._few(x, None)):
            return few
        logits = self.logits(x)
        bids = logits.softmax(-1) if self.scores == "softmax" else logits.sigmoid()
        won = overruled(self._choose(bids), recorded)
        weights = bids * won
        if self.renormalize and self.norm == 1:
            weights = sum_to_one(weights)
        elif self.renormalize:
            weights = weights / weights.norm(dim=-1, keepdim=True).clamp(min=1e-15)
        return Routing(bids, won, weights if self.scale == 1 else weights * self.scale)

    def decider(self, terms: Terms | None) -> Decider | None:
        usual = self.balance_bias is None and self.top_groups == self.groups
        if type(self) is not TopKRouter or not usual:
            return None
        rules = Rules(math.inf, 1, self.k, self.k, self.boost)  # No bid beats that price.
        weighting = Weighting(self.norm if self.renormalize else 0, self.scale)
        return Decider(Bidder(self.scores, None, None, self.weight, None), rules, weighting)

    def _choose(self, bids: Tensor) -> Tensor:
        scores, limited = boosted(bids, self.boost.exp()), self.top_groups < self.groups
        if self.balance_bias is None and not limited:
            return highest(scores, self.k)
        if self.balance_bias is not None:
            scores = scores + self.balance_bias
        if limited:
            scores = within_best_groups(scores, self.groups, self.top_groups)
        return top(scores, self.k)

    @property
    def options(self) -> dict[str, Any]:
        names = "k", "scores", "renormalize", "norm", "scale", "groups", "top_groups"
        biased = {"balance_bias": self.balance_bias is not None}
        return super().options | {name: getattr(self, name) for name in names} | biased
