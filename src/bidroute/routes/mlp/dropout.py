"""Stacked MLP experts with dropout on their hidden units."""

from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.experts.feed_forward import FeedForwardExperts
from bidroute.kernels import ACTIVATIONS


class DropoutExperts(FeedForwardExperts):
    """`FeedForwardExperts` for a converted layer that had `dropout` before its down projection.

    No kernel drops units. So while the dropout is on, all experts run, as one dense MLP.
    """

    def __init__(self, *args: Any, dropout: float, **options: Any) -> None:
        super().__init__(*args, **options)
        # A module, so that code which looks for a model's dropout to switch it finds this one.
        self.dropout = nn.Dropout(checks.number("dropout", dropout, 0, 1))

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"dropout": self.dropout.p}

    def forward(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: int | None = None
    ) -> Tensor:
        if not self.dropout.training or self.dropout.p == 0:
            return super().forward(x, won, weights, max_winners)
        self._check(x)
        x = x.movedim(0, -2).where(won.any(1, keepdim=True), 0)  # Padding may hold anything.
        stacks = self._stacks()
        up, down, *_ = stacks if stacks.up_scale is None else stacks.to(x.dtype)
        pre = torch.einsum("...nd,eud->...neu", x, up)
        pre = pre if self.up_bias is None else pre + self.up_bias.to(pre.dtype)
        weights = (weights * won).to(pre.dtype)
        hidden = self.dropout(ACTIVATIONS[self.activation](pre)) * weights[..., None]
        out = torch.einsum("...neh,edh->...nd", hidden, down)
        out = out if self.down_bias is None else out + weights @ self.down_bias
        return out.movedim(-2, 0)
