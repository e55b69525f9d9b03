"""Stacked experts with int8 arithmetic. Importing this imports Numba.

Each winner gets a slot, and the slots lie expert by expert. Threads share out the up projections by
slots and the down projections by outputs, so one item keeps them all busy, and each sum has a fixed
order.
"""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.cpu import crews, gates, int8, vectors
from bidroute.kernels.cpu.codes import BLOCK
from bidroute.kernels.cpu.gates import Prices
from bidroute.kernels.cpu.int8_steps import (
    ROWS,
    SCRATCH,
    Weights,
    code_bytes,
    codes_at,
    project,
    round_rows,
)
from bidroute.kernels.cpu.launch import Share, Step, inlined, own_part
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    FLOAT32,
    INT64,
    LINE,
    Matrix,
    Table,
    at,
    clear,
    columns,
    copy,
    dense,
    end_of,
    flat,
    get,
    matrix,
    number_at,
    part,
    picked,
    put,
    rows,
)
from bidroute.kernels.cpu.slots import blocks_of
from bidroute.kernels.cpu.vectors import Address, nowhere
from bidroute.kernels.job import Parameters
from bidroute.kernels.routing import Gate, TopK

_WAVE = 1024  # items, whose buffers stay in cache


class _Experts(NamedTuple):
    """The first of some MLPs, and the bytes from one's strips or scales to the next one's."""

    up: Weights
    down: Weights
    total: int
    up_strips: int
    up_scales: int
    down_strips: int
    down_scales: int


class _Router(NamedTuple):
    weight: Matrix  # If it is absent, the choices are given.
    gate: Prices
    normalizes: int


class _Slots(NamedTuple):
    edges: Table  # each expert's first slot, and then the number of slots
    items: Table
    weights: Matrix


@Step
def mixture(
    share: Share,
    experts: _Experts,
    router: _Router,
    x: Matrix,
    choices: Matrix,
    weights: Matrix,
    buffers: Address,
    room: int,
    out: Matrix,
    factor: Address,
) -> None:
    """In four phases, with buffers that have `room` for so many slots.

    With a `factor`, so many times the output is added to `out`.
    """
    pitch = FLOAT32 * BLOCK * experts.down.panels + LINE  # A power of two would crowd the cache.
    sums = Matrix(buffers, x.height, out.width, pitch, FLOAT32, FLOAT32, nowhere())
    rounded = codes_at(end_of(sums), x.height, x.width)
    hidden = codes_at(end_of(rounded), room, BLOCK * experts.up.panels)
    edges = Table(end_of(hidden), experts.total + 2)
    items = Table(edges.address + INT64 * edges.length, room)
    slots = _Slots(edges, items, dense(items.address + INT64 * room, room, 1))
    if share.phase == 0:
        round_rows(share, x, nowhere(), dense(nowhere(), 0, 0), rounded)
        for item in range(*own_part(share, x.height if router.weight.address else 0)):
            row, own = rows(x, item, 1), rows(weights, item, 1)
            index = Table(at(choices, item, 0), choices.width)
            gates.top_k(row, router.weight, router.normalizes, index, own, share.scratch)
            if router.gate.by_token:
                gates.price(row, item, router.gate, experts.total, index, own, share.scratch)
    elif share.phase == 1:
        if share.number == 0:
            _lay_out(
                choices, weights, vectors.read_real(factor) if factor else 1, experts.total, slots
            )
    elif share.phase == 2:
        _up(share, experts, slots, rounded, hidden)
    else:
        _down(share, experts, slots, hidden, sums, out, bool(factor))


@inlined
def _lay_out(choices: Matrix, weights: Matrix, factor: float, count: int, slots: _Slots) -> None:
    """A counting sort. While it lasts, each expert's edge is one place later."""
    edges = slots.edges
    for expert in range(edges.length):
        put(edges, expert, 0)
    for placing in range(2):
        for item in range(choices.height):
            for column in range(choices.width):
                if choices.size == INT64:
                    expert = vectors.read_whole(at(choices, item, column))
                else:
                    expert = column if vectors.read_flag(at(choices, item, column)) else count
                if 0 <= expert < count:
                    slot = get(edges, expert + 2 - placing)
                    put(edges, expert + 2 - placing, slot + 1)
                    if placing:
                        put(slots.items, slot, item)
                        weight = number_at(weights, item, column) * factor
                        vectors.write_real(at(slots.weights, slot, 0), weight)
        for expert in range(1, 0 if placing else edges.length):
            put(edges, expert, get(edges, expert) + get(edges, expert - 1))


@inlined
def _up(share: Share, experts: _Experts, slots: _Slots, x: Matrix, hidden: Matrix) -> None:
    panels, nothing = experts.up.panels, dense(nowhere(), 0, 0)
    blocks = blocks_of(share, slots.edges, (0, experts.total), panels)
    inputs = Matrix(share.scratch + SCRATCH, ROWS, x.width, x.stride, 1, 1, nowhere())
    for expert in range(blocks.start // panels, (blocks.stop + panels - 1) // panels):
        up = _later(experts.up, expert * experts.up_strips, expert * experts.up_scales)
        first = max(blocks.start - expert * panels, 0)
        stop, end = min(blocks.stop - expert * panels, panels), get(slots.edges, expert + 1)
        for slot in range(get(slots.edges, expert), end, ROWS):
            own = rows(inputs, 0, end - slot)
            for row in range(own.height):
                source = at(x, get(slots.items, slot + row), 0)
                vectors.copy_bytes(source, at(own, row, 0), x.width)
            target = rows(hidden, slot, own.height)
            project(own, up, first, stop, nothing, nothing, target, share.scratch)


@inlined
def _down(
    share: Share,
    experts: _Experts,
    slots: _Slots,
    hidden: Matrix,
    sums: Matrix,
    out: Matrix,
    add: bool,
) -> None:
    first, stop = own_part(share, experts.down.panels)
    if first == stop:
        return
    span = first * BLOCK, (stop - first) * BLOCK
    own = columns(sums, *span)
    clear(own)
    for expert in range(experts.total):
        down = _later(experts.down, expert * experts.down_strips, expert * experts.down_scales)
        end = get(slots.edges, expert + 1)
        for slot in range(get(slots.edges, expert), end, ROWS):
            count = min(end - slot, ROWS)
            x, factors = rows(hidden, slot, count), rows(slots.weights, slot, count)
            target = picked(sums, part(slots.items, slot, slot + count))
            project(x, down, first, stop, factors, target, target, share.scratch)
    copy(own, columns(out, *span), add)


@inlined
def _later(w: Weights, strips: int, scales: int) -> Weights:
    return Weights(w.strips + strips, w.scales + scales, w.blocks, w.panels, w.activation, w.gated)


class PackedExperts:
    """Stacked experts, ready for `mixture`."""

    def __init__(self, parameters: Parameters, activation: str) -> None:
        up, down, up_bias, down_bias, up_scale, down_scale, _ = parameters.joined()
        name, gated = ACTIVATIONS[activation].name, ACTIVATIONS[activation].gated
        self._up = int8.pack(up, up_bias, name, gated, up_scale)
        self._down = int8.pack(down, down_bias, factors=down_scale)
        spacings = (t.nbytes // len(up) for t in (*self._up.tensors, *self._down.tensors))
        self._experts = *self._up.weights, *self._down.weights, len(up), *spacings
        self.num_experts, self.dim, self.out_dim = len(up), self._up.inputs, self._down.outputs
        self._item_bytes = FLOAT32 * BLOCK * self._down.weights.panels + LINE + code_bytes(self.dim)
        self._slot_bytes = code_bytes(self._up.outputs) + INT64 + FLOAT32
        self._scratch = (
            self._up.scratch + ROWS * code_bytes(self.dim) + gates.scratch_bytes(len(up))
        )
        self._flops = parameters.flops // 8

    def __call__(self, given: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The output for items [N, D], their `choices` and the `weights` of those.

        The choices are booleans [N, E], or the int64 numbers [N, K] of experts, where one past the
        last stands for none.
        """
        x, weights = int8.readable(given), int8.readable(weights)
        out = x.new_empty((x.shape[0], self.out_dim))
        for start, count in _waves(x.shape[0]):
            room = count * choices.shape[1]
            if choices.dtype == torch.bool and count > 1:
                room = int(choices[start : start + count].count_nonzero())
            views = [
                _span(m, start, count) for m in (flat(x), matrix(choices), flat(weights), flat(out))
            ]
            buffers = crews.BUFFERS.get(self._bytes(count, room))
            arguments = self._experts, _NO_ROUTER, *views[:3], buffers, room, views[3], 0
            crews.run(mixture, 4, room * self._flops, self._scratch, *arguments)
        return out if x is given else out.to(given.dtype)

    def route(
        self, x: Tensor, router: TopK, gate: Gate | None, out: Tensor, factor: float | None = None
    ) -> None:
        """Write the output to `out`, or add `factor` times that. All must be `int8.readable`."""
        (prices, _numbers), k = (
            (gates.NO_PRICES, None) if gate is None else gates.prices_of(gate),
            router.k,
        )
        inputs, outputs, factors = flat(x), flat(out), array("f", [factor or 0])
        for start, count in _waves(inputs.height):
            room = count * k
            index = crews.BUFFERS.get((INT64 + FLOAT32) * room + LINE + self._bytes(count, room))
            weights, end = index + INT64 * room, index + (INT64 + FLOAT32) * room
            crews.run(
                mixture,
                4,
                room * self._flops,
                self._scratch,
                self._experts,
                (*flat(router.weight), *prices[:-1], prices[-1] + start, int(router.normalizes)),
                _span(inputs, start, count),
                (index, count, k, INT64 * k, INT64, INT64, 0),
                (weights, count, k, FLOAT32 * k, FLOAT32, FLOAT32, 0),
                end + -end % LINE,
                room,
                _span(outputs, start, count),
                0 if factor is None else factors.buffer_info()[0],
            )

    def _bytes(self, items: int, slots: int) -> int:
        return items * self._item_bytes + slots * self._slot_bytes + INT64 * (self.num_experts + 2)


_NO_ROUTER = *ABSENT, *gates.NO_PRICES, 0


def _waves(items: int) -> list[tuple[int, int]]:
    """Each one's first item, and how many it has."""
    size = -(-items // -(-items // _WAVE)) if items else 1
    return [(start, min(size, items - start)) for start in range(0, items, size)]


def _span(m: Matrix, start: int, count: int) -> tuple[int, ...]:
    return m.address + start * m.stride, count, *m[2:]
