"""The experts' stacked parameters, as every kernel takes them."""

from typing import NamedTuple

from torch import Tensor


class Parameters(NamedTuple):
    """One `nn.Linear` pair for each expert, stacked."""

    up: Tensor  # [E, U, D]
    down: Tensor  # [E, O, H]
    up_bias: Tensor | None = None  # [E, U]
    down_bias: Tensor | None = None  # [E, O]

    @property
    def flops(self) -> int:
        """FLOPs of one expert for one item."""
        return 2 * (self.up.shape[1:].numel() + self.down.shape[1:].numel())
