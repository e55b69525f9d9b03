"""What every kernel takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from bidroute._utils import checks
from bidroute.kernels.activations import ACTIVATIONS


class Parameters(NamedTuple):
    """One `nn.Linear` pair for each expert, stacked.

    With scales, `up` and `down` are int8, and each row stands for itself times its scale.
    """

    up: Tensor  # [E, U, D]
    down: Tensor  # [E, O, H]
    up_bias: Tensor | None = None  # [E, U]
    down_bias: Tensor | None = None  # [E, O]
    up_scale: Tensor | None = None  # [E, U]
    down_scale: Tensor | None = None  # [E, O]

    def to(self, dtype: torch.dtype) -> Parameters:
        """The same experts in a floating-point `dtype`, with no scales."""
        up = dequantize(self.up, self.up_scale, dtype)
        down = dequantize(self.down, self.down_scale, dtype)
        biases = (b if b is None else b.to(dtype) for b in (self.up_bias, self.down_bias))
        return Parameters(up, down, *biases)

    @property
    def flops(self) -> int:
        """FLOPs of one expert for one item."""
        return 2 * (self.up.shape[1:].numel() + self.down.shape[1:].numel())


def dequantize(rows: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`rows` [..., rows, columns] in `dtype`, times any `scales` [..., rows]."""
    return (rows if scales is None else rows * scales.unsqueeze(-1)).to(dtype)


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

    def dequantized(self) -> Job:
        """The same job, with any int8 weights in the dtype of `x`."""
        if self.parameters.up_scale is None:
            return self
        return self._replace(parameters=self.parameters.to(self.x.dtype))

    def check(self) -> None:
        """Raise unless the tensors fit together. Kernels that work on addresses rely on that."""
        x, won, weights, (up, down, up_bias, down_bias, up_scale, down_scale), activation, _ = self
        halves = 1 + ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)].gated
        if x.ndim != 2 or down.ndim != 3 or won.dtype != torch.bool:
            raise ValueError(
                "A job needs x [items, dim], down [experts, out_dim, hidden_dim] and a boolean "
                f"won, got x {list(x.shape)}, down {list(down.shape)} and won of {won.dtype}"
            )
        int8 = up.dtype == torch.int8
        if (
            not int8
            == (down.dtype == torch.int8)
            == (up_scale is not None)
            == (down_scale is not None)
        ):
            raise ValueError(
                "up and down must both be int8 and have scales, or else neither. Got "
                f"{up.dtype} and {down.dtype}. bidroute.quantize_experts makes int8 experts."
            )
        (items, dim), (experts, outputs, units), device = x.shape, down.shape, x.device
        for name, tensor, shape in (
            ("won", won, (items, experts)),
            ("weights", weights, (items, experts)),
            ("up", up, (experts, halves * units, dim)),
            ("down", down, (experts, outputs, units)),
            ("up_bias", up_bias, (experts, halves * units)),
            ("down_bias", down_bias, (experts, outputs)),
            ("up_scale", up_scale, (experts, halves * units)),
            ("down_scale", down_scale, (experts, outputs)),
        ):
            if tensor is not None and (tensor.shape != shape or tensor.device != device):
                raise ValueError(
                    f"For x {[items, dim]} on {device} and {experts} {activation} experts, {name} "
                    f"must be {list(shape)} there, got {list(tensor.shape)} on {tensor.device}"
                )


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
