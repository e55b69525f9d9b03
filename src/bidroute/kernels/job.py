"""What every kernel takes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Parameters(NamedTuple):
    """One `nn.Linear` pair for each expert, stacked."""

    up: Tensor  # [E, U, D]
    down: Tensor  # [E, O, H]
    up_bias: Tensor | None = None  # [E, U]
    down_bias: Tensor | None = None  # [E, O]

    def to(self, dtype: torch.dtype) -> "Parameters":
        biases = (b if b is None else b.to(dtype) for b in (self.up_bias, self.down_bias))
        return Parameters(self.up.to(dtype), self.down.to(dtype), *biases)

    @property
    def flops(self) -> int:
        """FLOPs of one expert for one item."""
        return 2 * (self.up.shape[1:].numel() + self.down.shape[1:].numel())


class Job(NamedTuple):
    """Sum `weights[n, e] * expert_e(x[n])` over the experts that item n `won`.

    The arithmetic is in the dtype of `x`. Under autocast the parameters have another.
    """

    x: Tensor  # [N, D]
    won: Tensor  # [N, E]
    weights: Tensor  # [N, E]
    parameters: Parameters
    activation: str
    max_winners: int | None = None  # a promise that no item won more


class Needs(NamedTuple):
    """Which gradients a backward pass has to find."""

    x: bool
    weights: bool
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool


class Gradients(NamedTuple):
    """Each is contiguous, in its tensor's dtype, or None if it isn't needed."""

    x: Tensor | None
    weights: Tensor | None
    up: Tensor | None
    down: Tensor | None
    up_bias: Tensor | None
