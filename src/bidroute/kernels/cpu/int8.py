"""Linear layers with int8 arithmetic. Importing this imports Numba."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.kernels import memory
from bidroute.kernels.cpu import DTYPES, activations, crews, int8_steps
from bidroute.kernels.cpu.codes import BLOCK, STRIP_BLOCK
from bidroute.kernels.cpu.int8_steps import NO_ACTIVATION, Weights, code_bytes
from bidroute.kernels.cpu.matrices import flat, matrix, pieces, stack
from bidroute.kernels.cpu.products import WIDTH


class Packed(NamedTuple):
    """A linear layer's weights for `linear`, and the tensors that hold them."""

    weights: Weights
    inputs: int
    outputs: int
    tensors: tuple[Tensor, Tensor]

    @property
    def scratch(self) -> int:
        """The bytes that a thread needs to round rows for it, and to apply it."""
        return max(int8_steps.SCRATCH, int8_steps.rounding_scratch(self.inputs))


def pack(
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    gated: bool = False,
    factors: Tensor | None = None,
) -> Packed:
    """`weight` is [..., outputs, inputs]. If it is `gated`, the gates' rows come first.

    Each output is multiplied by its entry of any `factors`, before the bias is added.
    """
    outputs, inputs = weight.shape[-2] // (1 + gated), weight.shape[-1]
    weight = weight.detach().reshape(-1, outputs, inputs)
    weight = (weight if weight.dtype == torch.int8 else readable(weight)).contiguous()
    count, blocks, panels = len(weight), pieces(inputs, BLOCK), pieces(outputs, BLOCK)

    def by_panel(numbers: Tensor) -> Tensor:
        rows = numbers.detach().float().reshape(count, outputs)
        return F.pad(rows, (0, -outputs % BLOCK)).view(-1, BLOCK)

    scales = weight.new_zeros(count * panels, 2, BLOCK, dtype=torch.float32)
    size = len(scales) * BLOCK // WIDTH * blocks * STRIP_BLOCK
    strips = memory.empty(weight.new_empty(0, dtype=torch.uint8), size)
    arguments = stack(weight), count, strips.data_ptr(), matrix(scales[:, 0])
    scratch = int8_steps.rounding_scratch(inputs)
    crews.run(int8_steps.pack, 1, 16 * weight.numel(), scratch, *arguments)
    if factors is not None:
        scales[:, 0] *= by_panel(factors)
    if bias is not None:
        scales[:, 1] = by_panel(bias)
    number = NO_ACTIVATION if activation is None else activations.NAMES.index(activation)
    weights = Weights(strips.data_ptr(), scales.data_ptr(), blocks, panels, number, int(gated))
    return Packed(weights, inputs, outputs, (strips, scales))


def norm_weights(weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """A layer norm, as `round_rows` takes it."""
    return torch.stack([weight, bias, torch.full_like(weight, epsilon)]).detach().float()


def readable(x: Tensor) -> Tensor:
    """`x`, contiguous and in a dtype that the steps read."""
    return (x if x.dtype in DTYPES else x.float()).contiguous()


def linear(given: Tensor, layer: Packed) -> Tensor:
    """`F.linear`, in the dtype of what is `given`, which must have the layer's inputs."""
    x = readable(given)
    out, rows = x.new_empty((*x.shape[:-1], layer.outputs)), flat(x)
    buffer = crews.BUFFERS.get(rows.height * code_bytes(rows.width))
    flops = rows.height * layer.inputs * layer.outputs // 4
    crews.run(int8_steps.linear, 2, flops, layer.scratch, rows, buffer, layer.weights, flat(out))
    return out if x is given else out.to(given.dtype)
