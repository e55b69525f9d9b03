"""The forward pass for a few items, as one step. Its results are those of `passes`, bit for bit.

With few items, calling the steps one by one and allocating their buffers takes longer than they do.
The step can hold the router's auction too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.cpu import DTYPES, activations, crews, host, routing, slots, steps
from bidroute.kernels.cpu.launch import Share, Step
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    FLOAT32,
    INT64,
    Matrix,
    Stack,
    Table,
    clear,
    copy,
    dense,
    end_of,
    flat,
    get,
    matrix,
    put,
)
from bidroute.kernels.cpu.routing import Router, Routing, decide
from bidroute.kernels.cpu.slots import Slots, Wave
from bidroute.kernels.cpu.vectors import Address, nowhere
from bidroute.kernels.job import Job, Parameters
from bidroute.kernels.routing import Decider

_count, _lay_out = slots.count.function, slots.lay_out.function
_up, _project = steps.up.function, steps.project.function


class _Layer(NamedTuple):
    weights: Stack
    factors: Matrix
    bias: Matrix


class _Experts(NamedTuple):
    gate: Stack  # or the up projection again
    up: _Layer
    down: _Layer
    outputs: int  # of the up projection
    activation: int
    size: int  # of the numbers of the items and their hidden units


@Step
def whole(
    share: Share,
    given: Matrix,
    router: Router,
    won: Matrix,
    weights: Matrix,
    experts: _Experts,
    buffers: Address,
    out: Matrix,
) -> None:
    """In four phases. A `router`, if present, fills in `won` and `weights`."""
    gate, up, down, outputs, activation, size = experts
    count, units, room = won.width, down.weights.first.height, won.height * won.width
    span = INT64 * (count + 1)
    edges, free = Table(buffers, count + 1), Table(buffers + span, count + 1)
    run_edges = Table(buffers + 2 * span, count + 1)
    run_experts = Table(buffers + 3 * span, count + 1)
    floats = dense(buffers + (4 * span + INT64 * room), won.height, count)
    scales = dense(end_of(floats), room, 1)
    sums = dense(end_of(scales), out.height, out.width)
    x = Matrix(end_of(sums), given.height, given.width, size * given.width, size, size, nowhere())
    hidden = Matrix(end_of(x), room, units, size * units, size, size, nowhere())

    if share.phase == 0:
        if share.number:
            return
        if router.weight.address:
            decide(
                given, router, Routing(floats.address, won.address, weights.address), share.scratch
            )
        for expert in range(count + 1):
            put(edges, expert, 0)
            put(run_experts, expert, 0)
        _count(share, won, edges)
    items = Table(buffers + 4 * span, get(edges, count))
    wave = Wave(Slots(edges, run_edges, run_experts, items, scales), 0, count)
    if share.phase == 0:
        for expert in range(count + 1):
            put(free, expert, get(edges, expert))
        copy(weights, floats, False)
        _lay_out(share, won, floats, wave.slots, free)
        copy(given, x, False)
        clear(sums)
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
    elif share.number == 0:
        copy(sums, out, False)


def forward(job: Job) -> Tensor | None:
    """The output, unless a tensor would have to be copied first."""
    won, weights = matrix(job.won), matrix(job.weights)
    if won.step != 1 or weights.step != weights.size or job.weights.dtype not in DTYPES:
        return None
    x, choices = job.x.contiguous(), (won, weights)
    return _run(x, job.parameters, job.activation, won.width, routing.NO_ROUTER, 0, choices)


def routed(x: Tensor, decider: Decider, parameters: Parameters, activation: str) -> Tensor | None:
    """The output for a contiguous `x` [..., dim], unless torch must decide."""
    if (found := routing.router_of(decider, x.shape[-1])) is None:
        return None
    router, numbers, count, scratch = found
    out = _run(x, parameters, activation, count, router, scratch, None)
    return None if numbers[-1] else out


def _run(
    x: Tensor,
    parameters: Parameters,
    name: str,
    count: int,
    router: tuple[int, ...],
    scratch: int,
    choices: tuple[tuple[int, ...], ...] | None,
) -> Tensor | None:
    """None unless the `parameters` are those of `count` experts for `x`, and need no copy."""
    up, down, up_bias, down_bias, up_scale, down_scale, gate = parameters
    rows, activation, (outputs, units) = flat(x), ACTIVATIONS[name], down.shape[-2:]
    units = units if down.ndim == 3 else units // count
    items, features, width = rows.height, rows.width, units * (1 + activation.gated)
    value = _linear(up, (count, width if gate is None else units, features), up_scale)
    parts = (
        value
        if gate is None
        else activation.gated and _linear(gate, (count, units, features), None),
        value,
        _rows(up_scale, count, width),
        _rows(up_bias, count, width),
        _linear(down, (count, outputs, units), down_scale),
        _rows(down_scale, count, outputs),
        _rows(down_bias, count, outputs),
    )
    if not all(parts):
        return None
    room, pairs = items * count, host.PAIRS and features % 2 == units % 2 == outputs % 2 == 0
    numbers = room * (units + 2) + items * (features + outputs)
    size = INT64 * (4 * (count + 1) + room) + FLOAT32 * numbers
    buffers = crews.BUFFERS.get(size + (FLOAT32 + 1) * room)
    if choices is None:
        weights, won = buffers + size, buffers + size + FLOAT32 * room
        choices = (
            (won, items, count, count, 1, 1, 0),
            (weights, items, count, FLOAT32 * count, FLOAT32, FLOAT32, 0),
        )
    out = x.new_empty((*x.shape[:-1], outputs))
    rest = width, activations.NAMES.index(activation.name), rows.size if pairs else FLOAT32, buffers
    flops, scratch = (
        room * (width * features + units * outputs) // 4,
        max(scratch, steps.FORWARD_SCRATCH),
    )
    crews.run(whole, 4, flops, scratch, rows, router, *choices, *parts, rest, flat(out))
    return out


def _linear(weights: Tensor, shape: tuple[int, int, int], scale: Tensor | None) -> tuple[int, ...]:
    """[experts, outputs, inputs] as a flat `Stack` of right operands. Empty if it cannot be one.

    `weights` may be one matrix, in which the experts' lie below or beside each other.
    """
    (count, outputs, inputs), own, size = shape, weights.shape, weights.itemsize
    typed = weights.dtype in DTYPES if scale is None else weights.dtype == torch.int8
    if not typed or not weights.is_cpu or min(outputs, inputs) < 2:
        return ()
    *_, row, column = strides = weights.stride()
    if own == shape:
        spacing = strides[0]
    elif own == (count * outputs, inputs):
        spacing = outputs * row
    elif own == (outputs, count * inputs):
        spacing = inputs * column
    else:
        return ()
    stack = weights.const_data_ptr(), inputs, outputs, column * size, row * size, size, 0
    return (*stack, spacing * size) if 1 in (row, column) else ()


def _rows(t: Tensor | None, height: int, width: int) -> tuple[int, ...]:
    """A `Matrix`. Empty if `t` isn't a dense one of this shape."""
    if t is None:
        return ABSENT
    fits = (
        t.shape in ((height, width), (height * width,))
        and t.dtype in DTYPES
        and t.is_cpu
        and t.is_contiguous()
    )
    size = t.itemsize
    return (t.const_data_ptr(), height, width, width * size, size, size, 0) if fits else ()
