"""The router that saves nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from bidroute.core.auction import Routing
from bidroute.core.selection import overruled
from bidroute.routers.base import Router


class DenseRouter(Router):
    """Runs every expert, weighted by a softmax. A baseline for the sparse routers.

    Examples:
        >>> bool(DenseRouter(16, 4)(torch.randn(3, 16)).won.all())
        True
    """

    def __init__(
        self, dim: int, num_experts: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(dim, num_experts, device=device, dtype=dtype)
        self.reset_parameters()

    @property
    def options(self) -> dict[str, Any]:
        return super().options

    def forward(self, x: Tensor, recorded: Tensor | None = None) -> Routing:
        bids = self.logits(x).softmax(-1)
        won = overruled(torch.ones_like(bids, dtype=torch.bool), recorded)
        return Routing(bids, won, bids if recorded is None else bids * won)
