"""The bidder of tokens: how much a model's output depends on each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from bidroute.routers.base import linear

_HIDDEN = 32


class TokenBidder(nn.Module):
    """Predicts the log of each token's sensitivity, up to a constant for each sample.

    It reads the normalised token in the context of its sample's mean token and of the one that is
    read: the first, or in a causal stack the `last`. Its arithmetic is float32, so call it without
    autocast.
    """

    def __init__(
        self, dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype), requires_grad=False)

        # Not `nn.Linear`, which quantisers and LoRA would take for part of the model.
        self.own_weight, self.own_bias = parameter(_HIDDEN, dim), parameter(_HIDDEN)
        self.context_weight, self.context_bias = parameter(_HIDDEN, 2 * dim), parameter(_HIDDEN)
        self.readout = parameter(_HIDDEN)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start by finding all tokens equally sensitive."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.normal_(self.own_weight, std=(3 * self.own_weight.shape[1]) ** -0.5)

    @property
    def flops(self) -> tuple[int, int]:
        """FLOPs for each token, and for each sample."""
        dim = self.own_weight.shape[1]
        return 2 * (_HIDDEN + 1) * dim, 2 * self.context_weight.numel()

    def forward(self, x: Tensor, shares: Tensor, last: bool = False) -> Tensor:
        """[b, n], for tokens `x` [b, n, D] that make up these `shares` [b, n] of their samples."""
        return self.score(*self.features(x, shares, last))

    @staticmethod
    def features(x: Tensor, shares: Tensor, last: bool = False) -> tuple[Tensor, Tensor]:
        """The normalised tokens [b, n, D], and their context [b, 2D]."""
        tokens = F.layer_norm(x, x.shape[-1:])
        read = tokens.select(1, 0)
        if last:
            ends = ((shares > 0).sum(1) - 1).clamp(min=0)
            read = tokens.gather(1, ends.view(-1, 1, 1).expand(-1, 1, x.shape[2])).squeeze(1)
        return tokens, torch.cat([read, (shares.unsqueeze(1) @ tokens).squeeze(1)], 1)

    def score(self, tokens: Tensor, context: Tensor, owners: Tensor | None = None) -> Tensor:
        """`forward`, from its `features`. `owners` [b] picks each sample's row of `context`."""
        own = linear(tokens, self.own_weight, self.own_bias)
        gate = linear(context, self.context_weight, self.context_bias)
        gate = (gate if owners is None else gate[owners]).mul(_HIDDEN**-0.5).unsqueeze(1)
        return (F.gelu(own) * self.readout.to(own.dtype) + own * gate).sum(-1)

    def extra_repr(self) -> str:
        return f"dim={self.own_weight.shape[1]}"
