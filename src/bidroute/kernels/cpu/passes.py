"""Forward and backward: allocates the buffers, and runs the steps on one wave after another."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bidroute.kernels import memory
from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.cpu import activations, host, slots, steps
from bidroute.kernels.cpu.launch import ALONE, Crew
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    Matrix,
    Stack,
    Table,
    matrix,
    part,
    picked,
    pieces,
    rows,
    stack,
    transposed,
)
from bidroute.kernels.cpu.products import ROWS, WIDTH
from bidroute.kernels.cpu.threads import worth
from bidroute.kernels.job import Gradients, Job, Needs

# A wave's buffers should still be in cache when the next step reads them.
_WAVE_BYTES_A_THREAD = 4 << 20
# Several shares a thread let a fast core make up for a slow one.
_SHARES_A_THREAD = 8


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and with `keep`, the up projections [S, U]."""
    run = _Pass(job, backward=False)
    out = memory.zeros(run.weights, job.x.shape[0], run.down.shape[1])
    pre = memory.empty(job.x, run.edges[-1], run.up_shape[1]) if keep else None
    for wave, start, stop in run.waves():
        run.project_up(wave, rows(matrix(pre), start, stop - start) if keep else ABSENT)
        operands = run.hidden, _as_linear(run.down), matrix(run.down_scale), matrix(run.down_bias)
        steps.project(run.owners, wave, *operands, matrix(out))
    return out.to(job.x.dtype), [] if pre is None else [pre]


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    run = _Pass(job, backward=True)
    crew, hidden, grad = run.crew, run.hidden, grad.to(run.x.dtype)
    grad_pre = memory.empty(run.x, hidden.height, run.up_shape[1])
    pre = kept[0].contiguous() if kept else memory.empty(job.x, *grad_pre.shape)
    grad_scales = run.weights.new_empty(run.edges[-1], pieces(hidden.width, WIDTH))
    grad_x = memory.zeros(run.weights, *job.x.shape) if needs.x else None
    gate, up = run.ups[0], run.ups[-1]
    wanted = (
        (up, needs.up),
        (run.down, needs.down),
        (run.up_bias, needs.up_bias),
        (gate, needs.gate),
    )
    grad_up, grad_down, grad_up_bias, grad_gate = (
        _readable(memory.empty_like(p)) if need and p is not None else None for p, need in wanted
    )
    grad_parts = [matrix(own) for own in grad_pre.chunk(len(run.ups), 1)]
    # A bias is a weight whose input is always 1.
    ones = run.x.new_ones(1, 1).expand(hidden.height, 1)
    grad_bias_rows = None if grad_up_bias is None else grad_up_bias.unsqueeze(1)

    for wave, start, stop in run.waves():
        own_pre = rows(matrix(pre), start if kept else 0, stop - start)
        if not kept:
            run.project_up(wave, own_pre)
        operands = matrix(grad), stack(run.down), run.activation, own_pre
        own_scales = rows(matrix(grad_scales), start, stop - start)
        steps.through_down(crew, wave, *operands, hidden, matrix(grad_pre), own_scales)
        if grad_x is not None:
            for own, weights in zip(grad_parts, run.ups, strict=True):
                unscaled = own, stack(weights), ABSENT, ABSENT
                steps.project(run.owners, wave, *unscaled, matrix(grad_x))
        items = part(run.slots.items, start, stop)
        for left, right, out in (
            (grad_parts[0], picked(matrix(run.x), items), grad_gate),
            (grad_parts[-1], picked(matrix(run.x), items), grad_up),
            (picked(matrix(grad), items), hidden, grad_down),
            (matrix(ones), matrix(grad_pre), grad_bias_rows),
        ):
            if out is None:
                continue
            if out.stride(2) == 1:
                steps.weight_gradient(crew, wave, left, right, stack(out))
            else:  # The step writes dense rows.
                steps.weight_gradient(crew, wave, right, left, stack(out.mT))

    grad_weights = None
    if needs.weights:
        experts = torch.repeat_interleave(run.items.new_tensor(run.edges).diff())
        grad_weights = torch.zeros_like(job.weights)
        grad_weights[run.items, experts] = grad_scales.sum(1).to(job.weights.dtype)
    grad_x = None if grad_x is None else grad_x.to(job.x.dtype)
    return Gradients(grad_x, grad_weights, grad_up, grad_down, grad_up_bias, grad_gate)


class _Pass:
    """What both passes start with. It keeps alive the tensors whose addresses the steps get."""

    def __init__(self, job: Job, backward: bool) -> None:
        x, (_, down, *vectors, _) = job.x, job.parameters
        self.ups, self.down = [_readable(up) for up in job.parameters.ups], _readable(down)
        self.up_shape = job.parameters.up_shape
        self.up_bias, self.down_bias, self.up_scale, self.down_scale = (
            None if each is None else each.contiguous() for each in vectors
        )
        self.activation = activations.NAMES.index(ACTIVATIONS[job.activation].name)
        (_, outputs, units), features = down.shape, x.shape[1]
        pairs = host.PAIRS and features % 2 == units % 2 == outputs % 2 == 0
        self.x, self.weights = (x if pairs else x.float()).contiguous(), job.weights.float()
        self._lay_out(job.won.contiguous())

        threads = worth(self.edges[-1] * job.parameters.flops)
        scratch_bytes = steps.BACKWARD_SCRATCH if backward else steps.FORWARD_SCRATCH
        self._scratch = x.new_empty(threads * scratch_bytes, dtype=torch.uint8)
        scratch = self._scratch.data_ptr(), scratch_bytes
        self.crew = Crew(threads, threads * _SHARES_A_THREAD if threads > 1 else 1, *scratch)
        self.owners = Crew(threads, threads, *scratch)  # Each has one part of the output.

        slot_bytes = (units + backward * self.up_shape[1]) * self.x.itemsize
        room = threads * _WAVE_BYTES_A_THREAD // slot_bytes
        self._spans = _cut(self.edges, room)
        most = max(self.edges[stop] - self.edges[first] for first, stop in self._spans)
        self._hidden = memory.empty(self.x, most, units)
        self.hidden = matrix(self._hidden)

    def waves(self) -> Iterator[tuple[slots.Wave, int, int]]:
        """Each wave, with the span of its slots."""
        for first, stop in self._spans:
            yield slots.Wave(self.slots, first, stop), self.edges[first], self.edges[stop]

    def project_up(self, wave: slots.Wave, pre: Matrix) -> None:
        ups = [_as_linear(up) for up in self.ups]
        linear = ups[0], ups[-1], self.up_shape[1], matrix(self.up_scale), matrix(self.up_bias)
        steps.up(self.crew, wave, matrix(self.x), *linear, self.activation, pre, self.hidden)

    def _lay_out(self, won: Tensor) -> None:
        experts, flags = won.shape[1], matrix(won)
        self.edges = _zeros(experts + 1)
        slots.count(ALONE, flags, _table(self.edges))
        count, free = self.edges[-1], self.edges[:]
        self._runs = _zeros(experts + count // ROWS + 1), _zeros(experts + count // ROWS + 1)
        self.items = won.new_empty(count, dtype=torch.int64)
        self._scales = self.weights.new_empty(count, 1)
        edges, run_edges, run_experts = map(_table, (self.edges, *self._runs))
        items = Table(self.items.data_ptr(), count)
        self.slots = slots.Slots(edges, run_edges, run_experts, items, matrix(self._scales))
        slots.lay_out(ALONE, flags, matrix(self.weights), self.slots, _table(free))


def _cut(edges: Sequence[int], room: int) -> list[tuple[int, int]]:
    """Waves, as spans of experts: with at most `room` slots, or of one expert that has more.

    Examples:
        >>> _cut([0, 2, 4, 14, 14, 15], room=5)
        [(0, 2), (2, 3), (3, 5)]
    """
    spans, first = [], 0
    while first < len(edges) - 1:
        stop = max(bisect_right(edges, edges[first] + room) - 1, first + 1)
        spans.append((first, stop))
        first = stop
    return spans


def _zeros(count: int) -> array[int]:
    return array("q", [0]) * count


def _table(integers: array[int]) -> Table:
    return Table(*integers.buffer_info())


def _readable(weights: Tensor) -> Tensor:
    """The product reads a matrix as it is stored if its rows or its columns are dense."""
    return weights if 1 in weights.stride()[1:] else weights.contiguous()


def _as_linear(weights: Tensor) -> Stack:
    """[experts, outputs, inputs] as a right operand, as `F.linear` takes it."""
    first, spacing = stack(weights)
    return Stack(transposed(first), spacing)
