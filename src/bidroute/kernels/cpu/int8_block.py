"""A whole transformer block as one step, with int8 products. Importing this imports Numba."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.block import BlockWeights
from bidroute.kernels.cpu import attention, crews, int8, int8_steps
from bidroute.kernels.cpu.codes import BLOCK
from bidroute.kernels.cpu.int8_steps import Weights, code_bytes, codes_at, project_share, round_rows
from bidroute.kernels.cpu.launch import Share, Step
from bidroute.kernels.cpu.matrices import FLOAT32, LINE, Matrix, Table, dense, end_of, pieces
from bidroute.kernels.cpu.vectors import Address, nowhere

# Samples go through the block in waves of about this many numbers a thread, which stay in cache.
_WAVE = 300_000
_PHASES = 9


class _Layers(NamedTuple):
    qkv: Weights
    out: Weights
    up: Weights
    down: Weights
    first: Address  # norm
    second: Address


class _Shape(NamedTuple):
    dim: int
    inner: int  # the features of all heads
    heads: int
    norm_first: int


class _Wave(NamedTuple):
    x: Address
    y: Address
    bias: Address  # or nowhere
    buffers: Address
    height: int


@Step
def block(share: Share, layers: _Layers, shape: _Shape, wave: _Wave, edges: Table) -> None:
    phase, height, nothing = share.phase, wave.height, dense(nowhere(), 0, 0)
    x, y = dense(wave.x, height, shape.dim), dense(wave.y, height, shape.dim)
    mixed = dense(wave.buffers, height, shape.inner)
    rows = codes_at(end_of(mixed), height, shape.dim)
    attended = codes_at(end_of(rows), height, shape.inner)
    pitch = FLOAT32 * 3 * shape.inner + LINE  # A power of two would crowd the cache.
    qkv = Matrix(end_of(attended), height, 3 * shape.inner, pitch, FLOAT32, FLOAT32, nowhere())
    hidden = codes_at(qkv.address, height, BLOCK * layers.up.panels)

    if phase == 0:
        round_rows(share, x, layers.first if shape.norm_first else nowhere(), nothing, rows)
    elif phase == 1:
        project_share(share, rows, layers.qkv, nothing, qkv)
    elif phase == 2:
        attention.attend(share, qkv, dense(wave.bias, 1, height), edges, shape.heads, mixed)
    elif phase == 3:
        round_rows(share, mixed, nowhere(), nothing, attended)
    elif phase == 4:
        project_share(share, attended, layers.out, x, y)
    elif phase == 5 and shape.norm_first:
        round_rows(share, y, layers.second, nothing, rows)
    elif phase == 5:
        round_rows(share, y, layers.first, y, rows)
    elif phase == 6:
        project_share(share, rows, layers.up, nothing, hidden)
    elif phase == 7:
        project_share(share, hidden, layers.down, y, y)
    elif not shape.norm_first:
        round_rows(share, y, layers.second, y, nothing)


class Int8Block:
    """Call it on float32 tokens [..., D], dense, whose samples lie end to end."""

    def __init__(self, weights: BlockWeights) -> None:
        weight, bias = (t.float().clone() for t in weights.qkv)
        for t in weight, bias:
            t[: len(t) // 3] *= attention.LOG2_E
        up = int8.pack(*weights.up, weights.activation)
        packed = int8.pack(weight, bias), int8.pack(*weights.out), up, int8.pack(*weights.down)
        pairs = zip(weights.norms, weights.epsilons, strict=True)
        norms = [int8.norm_weights(*norm, epsilon) for norm, epsilon in pairs]
        self._memory = packed, norms  # which the addresses point into
        parts = *(each.weights for each in packed), [each.data_ptr() for each in norms]
        self._layers = tuple(number for part in parts for number in part)
        dim, inner = up.inputs, len(weight) // 3
        self._shape = _Shape(dim, inner, weights.heads, int(weights.norm_first))
        self._flops = 2 * sum(each.inputs * each.outputs for each in packed)
        last = max(FLOAT32 * 3 * inner + LINE, code_bytes(up.outputs))
        self._row_bytes = FLOAT32 * inner + code_bytes(dim) + code_bytes(inner) + last
        self._scratch = max(int8_steps.SCRATCH, int8_steps.rounding_scratch(max(dim, inner)))

    def __call__(self, x: Tensor, edges: Sequence[int], bias: Tensor | None) -> Tensor:
        """`edges` are where samples start and end. `bias` is added to each key's scores."""
        y, dim, first = torch.empty_like(x), self._shape.dim, 0
        room = max(_WAVE * torch.get_num_threads() // dim, 1)
        room = pieces(edges[-1], pieces(edges[-1], room))  # so that all waves are alike
        while first < len(edges) - 1:
            start = edges[first]
            stop = min(bisect_right(edges, start + room - 1), len(edges) - 1)
            offset = FLOAT32 * start
            own = array("q", [edge - start for edge in edges[first : stop + 1]])
            logs = 0 if bias is None else bias.const_data_ptr() + offset
            self._run(x.const_data_ptr() + dim * offset, y.data_ptr() + dim * offset, logs, own)
            first = stop
        return y

    def _run(self, x: int, y: int, bias: int, edges: array[int]) -> None:
        shape, height = self._shape, edges[-1]
        longest = max(stop - start for start, stop in pairwise(edges))
        scratch = max(self._scratch, attention.scratch_bytes(longest, shape.inner // shape.heads))
        flops = height * (self._flops + 4 * shape.inner * longest)
        wave = _Wave(x, y, bias, crews.BUFFERS.get(height * self._row_bytes), height)
        arguments = self._layers, shape, wave, Table(*edges.buffer_info())
        crews.run(block, _PHASES, flops // 16, scratch, *arguments)
