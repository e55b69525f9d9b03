"""Linear layers with int8 arithmetic, on float32 tensors. Importing this imports Numba."""

import threading
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.cpu import activations, int8_steps
from bidroute.kernels.cpu.codes import BLOCK, LARGEST, SHORT_SUMS, WEIGHT_NORM, ZERO
from bidroute.kernels.cpu.int8_steps import NO_ACTIVATION, ROWS, Weights
from bidroute.kernels.cpu.launch import Crew
from bidroute.kernels.cpu.matrices import FLOAT32, LINE, Matrix, matrix, pieces
from bidroute.kernels.cpu.products import WIDTH
from bidroute.kernels.cpu.threads import worth
from bidroute.kernels.job import Parameters

_SHARES_A_THREAD = 4


class Packed(NamedTuple):
    """A linear layer's weights for `linear`, and the tensors that hold them."""

    weights: Weights
    inputs: int
    outputs: int
    tensors: tuple[Tensor, Tensor]


def rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] in whole steps, as float32, and each output's step.

    The inputs are a multiple of `BLOCK`. The bounds are those that `codes` explains, and that the
    products of two neighbours fit in 16 bits.
    """
    pairs = weight.view(len(weight), -1, 2)
    first, second = pairs[..., 0], pairs[..., 1]
    squares = (first * first).addcmul_(second, second).view(len(weight), -1, BLOCK // 4, 2)
    norms = torch.maximum(squares[..., 0].sum(2), squares[..., 1].sum(2)).amax(1).sqrt_()
    peaks = torch.maximum((first + second).abs_().amax(1), weight.abs().amax(1))
    steps = torch.maximum(norms / WEIGHT_NORM, peaks / LARGEST).clamp_(min=1e-18)
    return (weight / steps[:, None]).round_(), steps


def pack(
    weight: Tensor, bias: Tensor | None, activation: str | None = None, gated: bool = False
) -> Packed:
    """`weight` is [..., outputs, inputs]. If it is `gated`, the gates' rows come first."""
    outputs, inputs = weight.shape[-2] // (1 + gated), weight.shape[-1]
    spare = 0, -inputs % BLOCK, 0, -outputs % BLOCK
    weight = weight.detach().reshape(-1, outputs, inputs)
    bias = (
        weight.new_zeros(weight.shape[:2]) if bias is None else bias.detach().reshape(-1, outputs)
    )
    weight = (F.pad(weight, spare) if any(spare) else weight).flatten(0, 1)
    strips, steps = zip(*map(_strips, weight.split(4 * BLOCK)), strict=True)  # while in cache
    scales = torch.cat(steps), F.pad(bias.float(), spare[2:])
    tensors = torch.cat(strips), torch.stack([each.reshape(-1, BLOCK) for each in scales], 1)
    number = NO_ACTIVATION if activation is None else activations.NAMES.index(activation)
    sizes = pieces(inputs, BLOCK), pieces(outputs, BLOCK), number, int(gated)
    return Packed(
        Weights(tensors[0].data_ptr(), tensors[1].data_ptr(), *sizes), inputs, outputs, tensors
    )


def _strips(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[strips, blocks, 1 + groups, WIDTH], where each word holds four weights, and the steps."""
    codes, steps = rounded(weight.float().contiguous())
    # Each sum starts where it makes up for the `ZERO` in every code of a row.
    fours = codes.view(len(codes), -1, BLOCK // 4, 4).sum(2)
    starts = -ZERO * (fours[..., ::2] + fours[..., 1::2]).int()
    starts = starts.short().view(torch.int32) if SHORT_SUMS else starts.sum(2, True).int()
    words = codes.char().view(torch.int32).view(len(codes), -1, BLOCK // 4)
    return rearrange(
        torch.cat([starts, words], 2), "(s w) b g -> s b g w", w=WIDTH
    ).contiguous(), steps


def norm_weights(weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """A layer norm, as `round_rows` takes it."""
    return torch.stack([weight, bias, torch.full_like(weight, epsilon)]).detach().float()


class _Memory(threading.local):
    """Bytes that each caller keeps from call to call, since fresh pages are slow to touch."""

    size = address = 0

    def get(self, size: int) -> int:
        """The address of so many. They last until this thread asks again."""
        if self.size < size:
            self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
            self.size, self.address = size, self._tensor.data_ptr()
        return self.address


BUFFERS, _SCRATCH = _Memory(), _Memory()


def floats(address: int, height: int, width: int) -> Matrix:
    """Dense rows of float32."""
    return Matrix(address, height, width, FLOAT32 * width, FLOAT32, FLOAT32)


def shares(threads: int) -> int:
    """Several for each thread let a fast core make up for a slow one."""
    return 1 if threads == 1 else threads * _SHARES_A_THREAD


def crew(threads: int, shares: int, size: int) -> Crew:
    """Threads that have so many bytes each."""
    size = pieces(size, LINE) * LINE
    return Crew(threads, shares, _SCRATCH.get(threads * size), size)


def linear(x: Tensor, layer: Packed) -> Tensor:
    """`F.linear`, in the dtype of `x`, which must have the layer's inputs."""
    memory, rows = _codes_of(x.float().contiguous())
    out = memory.new_empty(*x.shape[:-1], layer.outputs, dtype=torch.float32)
    threads = worth(rows.height * layer.inputs * layer.outputs // 4)
    own = crew(threads, shares(threads), int8_steps.SCRATCH)
    int8_steps.linear(own, rows, layer.weights, floats(out.data_ptr(), rows.height, layer.outputs))
    return out.to(x.dtype)


class PackedExperts:
    """Stacked experts with int8 arithmetic. Call it on the tensors of a `Job`."""

    def __init__(self, parameters: Parameters, activation: str) -> None:
        up, down, up_bias, down_bias, *_ = parameters.to(torch.float32).joined()
        name, gated = ACTIVATIONS[activation].name, ACTIVATIONS[activation].gated
        self._up, self._down = pack(up, up_bias, name, gated), pack(down, down_bias)
        spacings = (t.nbytes // len(up) for t in (*self._up.tensors, *self._down.tensors))
        self._experts = int8_steps.Experts(self._up.weights, self._down.weights, *spacings)
        self._flops = parameters.flops

    def __call__(self, given: Tensor, won: Tensor, weights: Tensor) -> Tensor:
        x, weights = given.float().contiguous(), weights.float()
        (items, count), outputs = won.shape, self._down.outputs
        memory, rows = _codes_of(x)
        threads = worth(int(won.sum()) * self._flops // 4)
        # Each chunk reads all the weights, so few items are shared out by experts instead.
        chunks = pieces(items, 2 * ROWS)
        chunks += -chunks % threads if chunks > 1 else 0
        groups = min(pieces(threads, max(chunks, 1)), count)
        out = x.new_zeros(groups * items, outputs)
        own = crew(threads, groups * chunks, int8_steps.mixture_scratch(rows.stride, self._experts))
        int8_steps.mixture(
            own, rows, self._experts, matrix(won), matrix(weights), matrix(out), chunks
        )
        del memory
        return (out.view(groups, items, outputs).sum(0) if groups > 1 else out).to(given.dtype)


def _codes_of(x: Tensor) -> tuple[Tensor, Matrix]:
    """The codes of a dense float32 `x` [..., width], and the memory that holds them."""
    height, width = x.shape[:-1].numel(), x.shape[-1]
    pitch = int8_steps.code_bytes(width)
    memory = x.new_empty(height * pitch, dtype=torch.uint8)
    rows = Matrix(memory.data_ptr(), height, pitch, pitch, 1, 1)
    threads = worth(4 * x.numel())
    own = crew(threads, threads, int8_steps.rounding_scratch(width))
    int8_steps.to_codes(own, floats(x.const_data_ptr(), height, width), rows)
    return memory, rows
