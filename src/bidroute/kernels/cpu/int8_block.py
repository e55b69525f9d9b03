"""A whole transformer block in eight steps, with int8 products. Importing this imports Numba."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from bidroute.kernels.block import BlockWeights
from bidroute.kernels.cpu import attention, int8
from bidroute.kernels.cpu.int8_steps import Norm
from bidroute.kernels.cpu.matrices import ABSENT, FLOAT32, LINE, Matrix, Table, pieces
from bidroute.kernels.cpu.threads import worth

# Samples go through the block in waves of about this many numbers a thread, which stay in cache.
_WAVE = 300_000


class Int8Block:
    """Call it on float32 tokens [..., D], dense, whose samples lie end to end."""

    def __init__(self, weights: BlockWeights) -> None:
        weight, bias = (t.float().clone() for t in weights.qkv)
        for t in weight, bias:
            t[: len(t) // 3] *= attention.LOG2_E
        self._qkv, self._out = int8.pack(weight, bias), int8.pack(*weights.out)
        self._up, self._down = int8.pack(*weights.up, weights.activation), int8.pack(*weights.down)
        pairs = zip(weights.norms, weights.epsilons, strict=True)
        self._norm_weights = [int8.norm_weights(*norm, epsilon) for norm, epsilon in pairs]
        self._norms = [Norm(each.data_ptr()) for each in self._norm_weights]
        self._heads, self._norm_first = weights.heads, weights.norm_first

    def __call__(self, x: Tensor, edges: Sequence[int], bias: Tensor | None) -> Tensor:
        """`edges` are where samples start and end. `bias` is added to each key's scores."""
        y, dim, first = torch.empty_like(x), x.shape[-1], 0
        room = _WAVE * torch.get_num_threads() // dim
        room = pieces(edges[-1], pieces(edges[-1], room))  # so that all waves are alike
        while first < len(edges) - 1:
            stop = min(bisect_right(edges, edges[first] + room - 1), len(edges) - 1)
            start, height = edges[first], edges[stop] - edges[first]
            own_x, own_y = (
                int8.floats(t.const_data_ptr() + FLOAT32 * dim * start, height, dim) for t in (x, y)
            )
            logs = (
                ABSENT
                if bias is None
                else int8.floats(bias.const_data_ptr() + FLOAT32 * start, 1, height)
            )
            self._wave(
                own_x, own_y, array("q", [edge - start for edge in edges[first : stop + 1]]), logs
            )
            first = stop
        return y

    def _wave(self, x: Matrix, y: Matrix, edges: array[int], bias: Matrix) -> None:
        height, dim, inner, (first, second) = x.height, x.width, self._out.inputs, self._norms
        pitch = FLOAT32 * 3 * inner + LINE  # A power of two would crowd the cache.
        sizes = [int8.code_bytes(max(dim, inner)), FLOAT32 * inner]
        start = int8.BUFFERS.get(
            height * (sum(sizes) + max(pitch, int8.code_bytes(self._up.outputs)))
        )
        rows, attended = int8.codes(start, height, dim), int8.codes(start, height, inner)
        mixed = int8.floats(start + height * sizes[0], height, inner)
        qkv = Matrix(start + height * sum(sizes), height, 3 * inner, pitch, FLOAT32, FLOAT32)
        hidden = int8.codes(qkv.address, height, self._up.outputs)

        int8.round_rows(x, rows, first if self._norm_first else int8.NO_NORM)
        int8.project(rows, self._qkv, qkv)
        self._attend(qkv, bias, edges, mixed)
        int8.round_rows(mixed, attended)
        int8.project(attended, self._out, y, x)
        if self._norm_first:
            int8.round_rows(y, rows, second)
        else:
            int8.round_rows(y, rows, first, y)
        int8.project(rows, self._up, hidden)
        int8.project(hidden, self._down, y, y)
        if not self._norm_first:
            int8.round_rows(y, ABSENT, second, y)

    def _attend(self, qkv: Matrix, bias: Matrix, edges: array[int], out: Matrix) -> None:
        longest, heads = max(stop - start for start, stop in pairwise(edges)), self._heads
        threads, shares = worth(out.height * out.width * longest), (len(edges) - 1) * heads
        parts = pieces(2 * threads, shares) if threads > 1 else 1
        crew = int8.crew(
            threads, shares * parts, attention.scratch_bytes(longest, out.width // heads)
        )
        attention.attend(crew, qkv, bias, Table(*edges.buffer_info()), heads, parts, out)
