"""The forward pass for a few items, as one step. Its results are those of `passes`, bit for bit.

With few items, calling the steps one by one and allocating their buffers takes longer than they do.
"""

from typing import NamedTuple

from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.cpu import DTYPES, activations, crews, host, slots, steps
from bidroute.kernels.cpu.launch import Share, Step
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    INT64,
    Matrix,
    Stack,
    Table,
    copy,
    dense,
    end_of,
    get,
    matrix,
    put,
    store,
)
from bidroute.kernels.cpu.slots import Slots, Wave
from bidroute.kernels.cpu.vectors import LENGTH, Address, nowhere, splat
from bidroute.kernels.job import Job

MOST_ITEMS = 16
_count, _lay_out = slots.count.function, slots.lay_out.function
_up, _project = steps.up.function, steps.project.function


class _Layer(NamedTuple):
    weights: Stack
    factors: Matrix
    bias: Matrix


@Step
def whole(
    share: Share,
    given: Matrix,
    won: Matrix,
    weights: Matrix,
    gate: Stack,
    up: _Layer,
    down: _Layer,
    outputs: int,
    activation: int,
    size: int,
    buffers: Address,
    out: Matrix,
) -> None:
    """In four phases. The items and their hidden units get numbers of this `size`."""
    experts, units, room = won.width, down.weights.first.height, won.height * won.width
    span = INT64 * (experts + 2)
    edges, free = Table(buffers, experts + 1), Table(buffers + span, experts + 1)
    run_edges, run_experts = (
        Table(buffers + 2 * span, experts + 1),
        Table(buffers + 3 * span, experts + 1),
    )
    own = dense(buffers + 4 * span + INT64 * room, won.height, experts)
    scales = dense(end_of(own), room, 1)
    sums = dense(end_of(scales), out.height, out.width)
    x = Matrix(end_of(sums), given.height, given.width, size * given.width, size, size, nowhere())
    hidden = Matrix(end_of(x), room, units, size * units, size, size, nowhere())
    if share.phase == 0 and share.number == 0:
        for expert in range(experts + 1):
            put(edges, expert, 0)
            put(run_experts, expert, 0)
        _count(share, won, edges)
    items = Table(
        buffers + 4 * span, 0 if share.phase == 0 and share.number else get(edges, experts)
    )
    wave = Wave(Slots(edges, run_edges, run_experts, items, scales), 0, experts)
    if share.phase == 0 and share.number == 0:
        for expert in range(experts + 1):
            put(free, expert, get(edges, expert))
        copy(weights, own, False)
        _lay_out(share, won, own, wave.slots, free)
        copy(given, x, False)
        for item in range(sums.height):
            for column in range(0, sums.width, LENGTH):
                store(sums, item, column, splat(0))
    elif share.phase == 1:
        nothing = dense(nowhere(), 0, 0)
        _up(
            share,
            wave,
            x,
            gate,
            up.weights,
            outputs,
            up.factors,
            up.bias,
            activation,
            nothing,
            hidden,
        )
    elif share.phase == 2:
        _project(share, wave, hidden, down.weights, down.factors, down.bias, sums)
    elif share.phase == 3 and share.number == 0:
        copy(sums, out, False)


def forward(job: Job) -> Tensor | None:
    """The output, unless a tensor would have to be copied first."""
    x, won, weights, (up, down, up_bias, down_bias, up_scale, down_scale, gate) = job[:4]
    (items, features), (experts, outputs, units) = x.shape, down.shape
    value, last = _linear(up), _linear(down)
    first = value if gate is None else _linear(gate)
    vectors = [matrix(t) for t in (x, won, weights, up_scale, up_bias, down_scale, down_bias)]
    if not (first and value and last) or any(m.step != m.size for m in vectors if m.address):
        return None
    if weights.dtype not in DTYPES:
        return None
    pairs = host.PAIRS and features % 2 == units % 2 == outputs % 2 == 0
    activation, room = ACTIVATIONS[job.activation], items * experts
    numbers = room * (units + 2) + items * (features + outputs)
    buffers = crews.BUFFERS.get(INT64 * (4 * (experts + 2) + room) + FLOAT32 * numbers)
    out, width = x.new_empty((items, outputs)), units * (1 + activation.gated)
    crews.run(
        whole,
        4,
        items * (job.max_winners or experts) * 2 * (width * features + units * outputs) // 8,
        steps.FORWARD_SCRATCH,
        *vectors[:3],
        first,
        value,
        *vectors[3:5],
        last,
        *vectors[5:],
        width,
        activations.NAMES.index(activation.name),
        x.itemsize if pairs else FLOAT32,
        buffers,
        matrix(out),
    )
    return out


def _linear(weights: Tensor) -> tuple[int, ...] | None:
    """A `Stack` of [experts, outputs, inputs] as `passes` makes it, if it needs no copy."""
    (_, outputs, inputs), (spacing, row, column), size = (
        weights.shape,
        weights.stride(),
        weights.itemsize,
    )
    if 1 not in (row, column) or 1 in (outputs, inputs):
        return None
    return (
        weights.const_data_ptr(),
        inputs,
        outputs,
        column * size,
        row * size,
        size,
        0,
        spacing * size,
    )
