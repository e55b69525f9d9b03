"""A whole transformer block as one step, with int8 products. Importing this imports Numba."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.block import BlockWeights
from bidroute.kernels.cpu import attention, int8, int8_steps
from bidroute.kernels.cpu.codes import BLOCK
from bidroute.kernels.cpu.int8_steps import Weights, code_bytes, project_share, round_rows
from bidroute.kernels.cpu.launch import Share, Step, inlined
from bidroute.kernels.cpu.matrices import FLOAT32, LINE, Matrix, Table, dense, end_of, pieces
from bidroute.kernels.cpu.threads import worth
from bidroute.kernels.cpu.vectors import Address, count_up, nowhere, read_count

# Samples go through the block in waves of about this many numbers a thread, which stay in cache.
_WAVE = 300_000
_PHASES = 9
# In a wave of up to this many FLOPs, threads spin between phases. Otherwise each is launched.
_SMALL = 4e9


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
    finished: Address  # a count of shares
    height: int
    first_phase: int
    shares: int  # of each phase


@Step
def block(share: Share, layers: _Layers, shape: _Shape, wave: _Wave, edges: Table) -> None:
    """A share of one phase. Shares are taken in order, so it can wait for the earlier phases."""
    later, number = divmod(share.number, wave.shares)
    while read_count(wave.finished) < later * wave.shares:
        pass
    phase, own = wave.first_phase + later, Share(number, wave.shares, share.scratch)
    height, nothing = wave.height, dense(nowhere(), 0, 0)
    x, y = dense(wave.x, height, shape.dim), dense(wave.y, height, shape.dim)
    mixed = dense(wave.buffers, height, shape.inner)
    rows = _codes(end_of(mixed), height, shape.dim)
    attended = _codes(end_of(rows), height, shape.inner)
    pitch = FLOAT32 * 3 * shape.inner + LINE  # A power of two would crowd the cache.
    qkv = Matrix(end_of(attended), height, 3 * shape.inner, pitch, FLOAT32, FLOAT32, nowhere())
    hidden = _codes(qkv.address, height, BLOCK * layers.up.panels)

    if phase == 0:
        round_rows(own, x, layers.first if shape.norm_first else nowhere(), nothing, rows)
    elif phase == 1:
        project_share(own, rows, layers.qkv, nothing, qkv)
    elif phase == 2:
        attention.attend(own, qkv, dense(wave.bias, 1, height), edges, shape.heads, mixed)
    elif phase == 3:
        round_rows(own, mixed, nowhere(), nothing, attended)
    elif phase == 4:
        project_share(own, attended, layers.out, x, y)
    elif phase == 5 and shape.norm_first:
        round_rows(own, y, layers.second, nothing, rows)
    elif phase == 5:
        round_rows(own, y, layers.first, y, rows)
    elif phase == 6:
        project_share(own, rows, layers.up, nothing, hidden)
    elif phase == 7:
        project_share(own, hidden, layers.down, y, y)
    elif not shape.norm_first:
        round_rows(own, y, layers.second, y, nothing)
    count_up(wave.finished)


@inlined
def _codes(address: Address, height: int, width: int) -> Matrix:
    return Matrix(address, height, code_bytes(width), code_bytes(width), 1, 1, nowhere())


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
        threads, at_once = worth(flops // 16), _PHASES if flops <= _SMALL else 1
        shares, buffers = int8.shares(threads), int8.BUFFERS.get(height * self._row_bytes)
        crew = int8.crew(threads, at_once * shares, scratch)
        for phase in range(0, _PHASES, at_once):
            finished = array("q", [0])
            wave = _Wave(x, y, bias, buffers, finished.buffer_info()[0], height, phase, shares)
            block(crew, self._layers, shape, wave, Table(*edges.buffer_info()))
