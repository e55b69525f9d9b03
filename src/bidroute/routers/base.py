"""The bases of routers, with a price and without."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.types import Device

from bidroute._utils import checks
from bidroute._utils.options import Rebuildable
from bidroute._utils.rejections import InputError
from bidroute._utils.tensors import FullPrecisionBuffers, without_autocast
from bidroute._utils.threads import PerThread
from bidroute.core.auction import Auction, Routing, Terms
from bidroute.kernels.routing import Decider, suits


class Router(FullPrecisionBuffers, Rebuildable):
    """Base of the built-in routers: a linear map to one logit an expert, in float32.

    Attributes:
        seen_logits: Where a layer leaves a list to get this call's logits in, for a z-loss. A
            `Routing` has no place for them.
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        *,
        width: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = checks.whole("dim", dim)
        self.num_experts = checks.whole("num_experts", num_experts)
        shape = self.num_experts, width or self.dim
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.seen_logits: PerThread[list[Tensor]] = PerThread()

    def reset_parameters(self) -> None:
        """Start with logits of unit variance, for features of unit variance."""
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)

    @property
    def flops(self) -> int:
        """FLOPs for one item."""
        return 2 * self.weight.numel()

    @property
    def winners(self) -> tuple[int, int]:
        """The fewest and the most winners that an item can have."""
        return self.num_experts, self.num_experts

    @property
    def max_winners(self) -> int | None:
        """A bound on an item's winners that is tight enough to size buffers by, if there is one."""
        fewest, most = self.winners
        return most if most < self.num_experts or fewest == most else None

    @property
    def balanced(self) -> bool:
        """Whether a controller should even out the experts' loads."""
        return self.winners[0] < self.num_experts

    def after_step(self) -> None:
        """A controller that evens out the loads calls this after each step."""

    def decider(self, terms: Terms | None) -> Decider | None:
        """All that `forward` does on the `terms` of its auction, if a kernel can do that."""
        return None

    def _few(self, x: Tensor, terms: Terms | None) -> Routing | None:
        """The routing of a few items from one kernel, or None if it is left to torch."""
        decider = self.decider(terms) if x.ndim == 2 else None
        if decider is None or not suits(x, decider.bidder[1:], decider.rules):
            return None
        from bidroute.kernels.cpu.routing import routed

        found = routed(x, decider)
        return None if found is None else Routing(*found)

    def check(self, x: Tensor) -> None:
        """Raise unless `x` holds features for this router."""
        if x.shape[-1:] != (self.dim,):
            raise InputError(
                f"{type(self).__name__} expected features of shape [..., {self.dim}], got "
                f"{list(x.shape)}. Build it with the size of the last dimension, or give the "
                "layer a pool or route_on that makes such features."
            )

    def features(self, x: Tensor) -> Tensor:
        """Check `x` and bring it to full precision."""
        self.check(x)
        return x if x.dtype in (torch.float32, torch.float64) else x.float()

    def logits(self, x: Tensor) -> Tensor:
        """[items, experts], the linear map of `x`. A controller's z-loss is on these."""
        logits = linear(self.features(x), self.weight)
        if self.seen_logits.values:
            self.seen_logits.values[-1].append(logits)
        return logits

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build this router again."""
        return {"dim": self.dim, "num_experts": self.num_experts}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`, also under autocast: bfloat16 would tie many bids."""
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    with without_autocast(x):
        if not is_exporting():
            return F.linear(x, weight, bias)
        # ONNX Runtime's quantiser takes the products whose second factor is a constant.
        y = F.linear(weight, x.reshape(-1, x.shape[-1])).T.reshape(*x.shape[:-1], len(weight))
        return y if bias is None else y + bias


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
