"""Bids for the k experts that a trained router has chosen for a token."""

import torch
from torch import Tensor

from bidroute._utils.tensors import FullPrecisionBuffers

# Keeps the log of a share of the weight between -4.6 and 0.
LEAST_SHARE = 0.01


class ChoiceBidder(FullPrecisionBuffers):
    """A bid's log is linear in the token, and in the choice's expert, rank and weight.

    Until it is fitted, rank decides, so a price buys the same k for all tokens, or one of two.

    Attributes:
        least_share: What is added to a share before its log is taken.
        by_token: [dim], for the token at unit scale.
        by_expert: [experts].
        by_rank: [k], from the choice of most weight down.
        by_weight: [2], for the logs of the choice's share, and of the token's total weight.
        by_first: For the first token of a sequence.
    """

    by_token: Tensor
    by_expert: Tensor
    by_rank: Tensor
    by_weight: Tensor
    by_first: Tensor

    def __init__(
        self, dim: int, num_experts: int, k: int, least_share: float = LEAST_SHARE
    ) -> None:
        super().__init__()
        self.least_share = least_share
        shapes = {"token": [dim], "expert": [num_experts], "rank": [k], "weight": [2], "first": []}
        for name, shape in shapes.items():
            self.register_buffer(f"by_{name}", torch.empty(shape, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Bid by rank."""
        for buffer in self.buffers():
            buffer.zero_()
        self.by_rank.copy_(-torch.arange(len(self.by_rank)))
        # Together these span less than one rank. They order its tokens, even where weights tie.
        self.by_weight[0] = 0.15
        self.by_token[0] = 0.1 / len(self.by_token) ** 0.5

    def features(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens at unit scale [N, dim], and the logs of shares [N, k] and totals [N, 1]."""
        sizes = weights.detach().float().abs()
        total = sizes.sum(-1, True) + 1e-20
        tokens = torch.rms_norm(x.detach().float(), x.shape[-1:])
        return tokens, (sizes / total + self.least_share).log(), total.log()

    def forward(self, x: Tensor, index: Tensor, weights: Tensor, first: Tensor) -> Tensor:
        """Bids [N, k] for choices in order of weight. `first` [N, 1] marks first tokens."""
        tokens, shares, total = self.features(x, weights)
        by_share, by_total = self.by_weight.unbind()
        common = (tokens * self.by_token).sum(-1, True) + by_total * total + self.by_first * first
        return (common + self.by_expert[index] + self.by_rank + by_share * shares).exp()
