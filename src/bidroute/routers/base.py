"""What a router returns, and what the built-in ones share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from bidroute._utils import checks
from bidroute._utils.precision import FullPrecisionBuffers, without_autocast

# An expert starves below this share of an even load.
_STARVING = 0.2
_BOOST_RATE = 0.02
# The largest boost lifts the smallest bid above every other.
_MAX_BOOST = 60.0
_MIN_BID = 1e-25


class Routing(NamedTuple):
    """A router's decision. Any module that returns one can be a router.

    Attributes:
        bids: [items, experts], what each expert claims to be worth. Never negative.
        won: [items, experts], boolean: which experts run.
        weights: [items, experts], the factor on each winner's output; zero for losers.

    Examples:
        >>> class BySign(torch.nn.Module):
        ...     def forward(self, x):
        ...         won = torch.stack([x[:, 0] < 0, x[:, 0] >= 0], dim=1)
        ...         return Routing(bids=won.float(), won=won, weights=won.float())
        >>> BySign()(torch.tensor([[-1.0], [2.0]])).won.tolist()
        [[True, False], [False, True]]
    """

    bids: Tensor
    won: Tensor
    weights: Tensor


class Router(FullPrecisionBuffers):
    """Base of the built-in routers: a linear map to one logit an expert, in float32.

    Attributes:
        boost: [experts], a log-factor on the bids of starving experts. It decides who wins, but
            is no part of the weights. A controller maintains it.
    """

    boost: Tensor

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
        self.register_buffer("boost", torch.empty(num_experts, device=device, dtype=torch.float32))

    def reset_parameters(self) -> None:
        """Start with logits of unit variance, for features of unit variance."""
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        self.boost.zero_()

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

    def check(self, x: Tensor) -> None:
        """Raise unless `x` holds features for this router."""
        if x.shape[-1:] != (self.dim,):
            raise ValueError(
                f"{type(self).__name__} expected features of shape [..., {self.dim}], got "
                f"{list(x.shape)}. Build it with the size of the last dimension, or give the "
                "layer a pool or route_on that makes such features."
            )

    def features(self, x: Tensor) -> Tensor:
        """Check `x` and bring it to full precision."""
        self.check(x)
        return x if x.dtype == torch.float64 else x.float()

    def boosted(self, bids: Tensor) -> Tensor:
        """The bids as they count toward winning."""
        return bids.detach().clamp(min=_MIN_BID).mul_(self.boost.exp())

    def revive(self, shares: Tensor) -> None:
        """Boost starving experts and wind the others' boost down. An even share is 1."""
        hunger = (1 - shares / _STARVING).clamp(min=-0.5 / _BOOST_RATE).nan_to_num(0)
        self.boost.add_(_BOOST_RATE * hunger * (1 + self.boost)).clamp_(0, _MAX_BOOST)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build this router again."""
        return {"dim": self.dim, "num_experts": self.num_experts}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`, also under autocast: bfloat16 would tie many bids."""
    with without_autocast(x):
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def highest(scores: Tensor, k: int) -> Tensor:
    """Mark the `k` highest scores of each item. Scores are positive."""
    many = not torch.compiler.is_compiling() and scores.numel() > 2048 * k
    if many and scores.is_cpu and scores.dtype == torch.float32 and k <= 16:
        # topk isn't vectorised. Positive floats order like their bits, and shifting the bits so
        # that the maximum overflows leaves the runner-up on top.
        bits = scores.view(torch.int32).clone()
        for _ in range(k):
            bits += (2**31 - 1) - bits.amax(-1, True) + 1
        won = bits < 0
        if (won.sum(-1, dtype=torch.int16) == k).all():  # else there were ties
            return won
    best = scores.topk(k, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
