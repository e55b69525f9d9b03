"""The experts' stacked parameters, as every kernel takes them."""

from typing import NamedTuple

from torch import Tensor


class Parameters(NamedTuple):
    """One `nn.Linear` pair for each expert, stacked."""

    up: Tensor  # [E, U, D]
    down: Tensor  # [E, D, H]
    up_bias: Tensor | None = None  # [E, U]
    down_bias: Tensor | None = None  # [E, D]

    @property
    def flops(self) -> int:
        """FLOPs of one expert for one item."""
        _, dim, hidden = self.down.shape
        return 2 * dim * (self.up.shape[1] + hidden)
