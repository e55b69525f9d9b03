"""Feed-forward experts on plain torch operators, for any device and dtype.

The winners lie in slots, expert by expert, and each step handles all the slots at once.
"""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.job import Gradients, Job, Needs, dequantize

READS_INT8 = True  # It dequantises one busy expert at a time.
READS_GATE = True

# BLAS repacks a product's right operand. Up to this many rows an expert, let that be the rows.
_FEW_ROWS = 8


def refusal(job: Job) -> None:
    """It takes every job."""


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and with `keep`, the up projections [S, U]."""
    slots, (_, down, _, down_bias, _, down_scale, _) = Slots(job), job.parameters
    pre = _up(job, slots, slots.gather(job.x))
    hidden = ACTIVATIONS[job.activation](pre).mul_(slots.scales)
    kept = [pre] if keep else []
    del pre
    out = slots.sum(slots.linear(hidden, down, down_scale))
    if down_bias is not None:  # One thin product is cheaper than a pass over every slot.
        out.addmm_(job.weights.where(job.won, 0).to(out.dtype), down_bias.to(out.dtype))
    return out, kept


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    slots, (up, down, up_bias, *_, gate) = Slots(job), job.parameters
    pre = kept[0] if kept else _up(job, slots, slots.gather(job.x))
    hidden, through_activation = ACTIVATIONS[job.activation].with_backward(pre)
    grad_x = grad_weights = grad_up = grad_down = grad_up_bias = grad_gate = None

    grad = slots.gather(grad)
    grad_hidden = slots.multiply(grad, down)
    if needs.weights:
        grad_weights = torch.zeros_like(job.weights)
        grad_weights[slots.items, slots.experts] = (grad_hidden * hidden).sum(1).to(grad_weights)
    if needs.down:
        grad_down = slots.outer_products(grad, hidden.mul_(slots.scales), down)
    grad_pre = through_activation(grad_hidden.mul_(slots.scales))
    del grad, grad_hidden, hidden, through_activation
    grad_parts = grad_pre.chunk(len(job.parameters.ups), 1)
    if needs.up:
        grad_up = slots.outer_products(grad_parts[-1], slots.gather(job.x), up)
    if needs.gate and gate is not None:
        grad_gate = slots.outer_products(grad_parts[0], slots.gather(job.x), gate)
    if needs.up_bias and up_bias is not None:
        grad_up_bias = _sum_spans(
            grad_pre, torch.arange(len(grad_pre), device=up.device), slots.loads
        ).to(up_bias.dtype)
    if needs.x:
        terms = map(slots.multiply, grad_parts, job.parameters.ups, strict=True)
        grad_x = slots.sum(reduce(Tensor.add_, terms))
    return Gradients(grad_x, grad_weights, grad_up, grad_down, grad_up_bias, grad_gate)


class Slots:
    """A job's winners, and the operations on tensors that have a row for each."""

    def __init__(self, job: Job) -> None:
        self.won = job.won
        self.experts, self.items = job.won.T.nonzero().unbind(1)  # This waits for the device.
        self.scales = job.weights[self.items, self.experts].to(job.x.dtype).unsqueeze(1)
        self.loads = job.won.sum(0)

    def gather(self, of_items: Tensor) -> Tensor:
        return of_items.index_select(0, self.items)

    def sum(self, rows: Tensor) -> Tensor:
        """Sum each item's slots."""
        return _sum_spans(rows, self.items.argsort(stable=True), self.won.sum(1))

    def linear(self, rows: Tensor, stack: Tensor, scales: Tensor | None) -> Tensor:
        """`multiply`, for a `stack` [E, out, in] that may be int8."""
        if scales is None:
            return self.multiply(rows, stack.mT)
        out = rows.new_empty(len(rows), stack.shape[1])
        for expert, own, result in self._by_expert(rows, out):
            torch.mm(own, dequantize(stack[expert], scales[expert], rows.dtype).T, out=result)
        return out

    def multiply(self, rows: Tensor, stack: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix: [S, in] and [E, in, out] give [S, out]."""
        if self._few(rows, stack):
            return torch.cat([(stack[expert].T @ own.T).T for expert, own in self._by_expert(rows)])
        if self._groupable(rows, stack):
            return F.grouped_mm(rows, stack.to(rows.dtype), offs=self._ends)
        out = rows.new_empty(len(rows), stack.shape[2])
        for expert, own, result in self._by_expert(rows, out):
            torch.mm(own, stack[expert].to(rows.dtype), out=result)
        return out

    def outer_products(self, left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        """`left.T @ right` over each expert's slots: [S, a] and [S, b] give `like` [E, a, b]."""
        # `grouped_mm` writes only contiguous results. On a CPU, a loop is cheaper than a copy.
        if self._groupable(left, right) and (like.is_contiguous() or not like.is_cpu):
            out = F.grouped_mm(left.T, right, offs=self._ends)
        else:
            out = torch.empty_like(like, dtype=left.dtype)
            for expert, own_left, own_right in self._by_expert(left, right):
                torch.mm(own_left.T, own_right, out=out[expert])
        return out.index_fill_(0, (self.loads == 0).nonzero().squeeze(1), 0).to(like.dtype)

    @cached_property
    def _ends(self) -> Tensor:
        return self.loads.cumsum(0, dtype=torch.int32)

    @cached_property
    def _busy(self) -> dict[int, int]:
        """The load of each expert that has one."""
        return {expert: load for expert, load in enumerate(self.loads.tolist()) if load}

    def _by_expert(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        sizes = list(self._busy.values())
        return zip(self._busy, *(t.split_with_sizes(sizes) for t in tensors), strict=True)

    def _few(self, rows: Tensor, stack: Tensor) -> bool:
        """Whether BLAS would take longer to repack the weights than to multiply by them."""
        on_blas = rows.is_cpu and rows.dtype == stack.dtype == torch.float32
        # With fewer rows most experts have just one, and that product repacks nothing.
        few = len(self.loads) // 2 < len(rows) <= _FEW_ROWS * len(self.loads)
        return on_blas and few and stack.stride(1) == 1

    def _groupable(self, rows: Tensor, other: Tensor) -> bool:
        """Whether `grouped_mm` takes these operands, and would beat a loop over the experts."""
        if rows.is_cpu:  # There it is a loop too, which also visits the idle experts.
            worthwhile = len(rows) >= len(self.loads)
        else:
            worthwhile = (
                rows.is_cuda and len(rows) > 0 and _has_grouped_mm(rows.device, len(self.loads))
            )
        return (
            worthwhile
            and rows.dtype != torch.float64
            and all(_aligned(t, rows.dtype) for t in (rows, other))
        )


def _up(job: Job, slots: Slots, rows: Tensor) -> Tensor:
    _, _, bias, _, scales, *_ = job.parameters
    parts = [slots.linear(rows, up, scales) for up in job.parameters.ups]
    pre = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return pre if bias is None else pre.add_(bias.to(pre.dtype).index_select(0, slots.experts))


def _sum_spans(rows: Tensor, order: Tensor, lengths: Tensor) -> Tensor:
    """Sum consecutive spans of `rows[order]`. On a GPU `index_add` would vary from run to run."""
    return F.embedding_bag(order, rows, lengths.cumsum(0) - lengths, mode="sum")


def _has_grouped_mm(device: torch.device, experts: int) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0) and experts < 1024


def _aligned(t: Tensor, dtype: torch.dtype) -> bool:
    """Whether each dense row or column of `t`, in `dtype`, starts at a multiple of 16 bytes."""
    dense, *others = sorted(t.stride())
    sizes = *others, *t.shape[1:]
    return (
        dense == 1 and t.data_ptr() % 16 == 0 and all(n * dtype.itemsize % 16 == 0 for n in sizes)
    )
