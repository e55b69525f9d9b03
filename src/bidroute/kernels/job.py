"""What every kernel takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from bidroute._utils import checks
from bidroute.kernels.activations import ACTIVATIONS


class Parameters(NamedTuple):
    """One `nn.Linear` pair for each expert, stacked.

    With scales, `up` and `down` are int8, and each row stands for itself times its scale.

    With a `gate`, `up` is only the value [E, H, D], and the two stand for their concatenation.
    They have one floating-point dtype, and `up_bias` is still that of both.
    """

    up: Tensor  # [E, U, D]
    down: Tensor  # [E, O, H]
    up_bias: Tensor | None = None  # [E, U]
    down_bias: Tensor | None = None  # [E, O]
    up_scale: Tensor | None = None  # [E, U]
    down_scale: Tensor | None = None  # [E, O]
    gate: Tensor | None = None  # [E, H, D]

    def to(self, dtype: torch.dtype) -> Parameters:
        """The same experts in a floating-point `dtype`, with no scales."""
        up = dequantize(self.up, self.up_scale, dtype)
        down = dequantize(self.down, self.down_scale, dtype)
        up_bias, down_bias, gate = (
            t if t is None else t.to(dtype) for t in (self.up_bias, self.down_bias, self.gate)
        )
        return Parameters(up, down, up_bias, down_bias, gate=gate)

    def joined(self) -> Parameters:
        """The same experts, with any `gate` copied into `up`."""
        if self.gate is None:
            return self
        return self._replace(up=torch.cat([self.gate, self.up], 1), gate=None)

    @property
    def ups(self) -> tuple[Tensor, ...]:
        """The parts of the up projection, in the order of its outputs."""
        return (self.up,) if self.gate is None else (self.gate, self.up)

    def up_layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each of the `ups`, with its part of the bias."""
        if self.gate is None or self.up_bias is None:
            return [(up, self.up_bias) for up in self.ups]
        return list(zip(self.ups, self.up_bias.chunk(2, 1), strict=True))

    @property
    def up_shape(self) -> tuple[int, int, int]:
        """[E, U, D], with any `gate`."""
        experts, outputs, dim = self.up.shape
        return experts, outputs if self.gate is None else 2 * outputs, dim

    @property
    def flops(self) -> int:
        """FLOPs of one expert for one item."""
        _, outputs, dim = self.up_shape
        return 2 * (outputs * dim + self.down.shape[1:].numel())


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
        x, won, weights, parameters, activation, _ = self
        up, down, up_bias, down_bias, up_scale, down_scale, gate = parameters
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
        if gate is not None and (halves == 1 or int8 or gate.dtype != up.dtype):
            raise ValueError(
                "A separate gate needs a gated activation, and the floating-point dtype of up. "
                f"Got {activation}, a gate of {gate.dtype} and an up of {up.dtype}"
            )
        (items, dim), (experts, outputs, units), device = x.shape, down.shape, x.device
        for name, tensor, shape in (
            ("won", won, (items, experts)),
            ("weights", weights, (items, experts)),
            ("up", up, (experts, halves * units if gate is None else units, dim)),
            ("gate", gate, (experts, units, dim)),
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
    gate: bool = False


class Gradients(NamedTuple):
    """Each is dense and in its tensor's dtype, or None if it isn't needed.

    The operator copies one whose strides are not those of `torch.empty_like` of its tensor.
    """

    x: Tensor | None
    weights: Tensor | None
    up: Tensor | None
    down: Tensor | None
    up_bias: Tensor | None
    gate: Tensor | None = None
