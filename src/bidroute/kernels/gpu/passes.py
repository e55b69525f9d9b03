"""Forward and backward: allocates the buffers, and launches the kernels in order."""

from contextlib import AbstractContextManager

import torch
import triton
from torch import Tensor

from bidroute._torch import assert_on_device
from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.gpu import products, tiles
from bidroute.kernels.gpu.slots import Slots, lay_out, sum_items
from bidroute.kernels.job import Gradients, Job, Needs


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and with `keep`, the up projections [S, U] and the slots."""
    x, (up, down, _, down_bias, *_) = job.x, job.parameters
    with _on_device(x):
        slots = _lay_out(job)
        pre = x.new_empty(len(slots.items), up.shape[1]) if keep else None
        hidden = x.new_empty(len(slots.items), down.shape[2])
        _up(job, slots, pre, hidden)
        return _project(job, slots, hidden, down, down_bias), [] if pre is None else [pre, *slots]


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    """Return the gradients of `x`, `weights`, `up`, `down` and `up_bias` that `needs` asks for."""
    x, (up, down, up_bias, *_) = job.x, job.parameters
    with _on_device(x):
        if kept:
            pre, slots = kept[0], Slots(*kept[1:])
        else:
            slots = _lay_out(job)
            pre = x.new_empty(len(slots.items), up.shape[1])
            _up(job, slots, pre, None)
        hidden, grad_pre, grad_scales = _through_down(job, slots, grad, pre)

        grad_x = _project(job, slots, grad_pre, up.mT) if needs.x else None
        grad_weights = None
        if needs.weights:  # Slots are in the order of `won.T`.
            grad_weights = job.weights.new_zeros(job.won.T.shape)
            grad_weights.masked_scatter_(job.won.T, grad_scales.sum(1).to(grad_weights.dtype))
            grad_weights = grad_weights.T.contiguous()
        grad_up, grad_down, grad_up_bias = (
            p.new_empty(p.shape) if need and p is not None else None
            for p, need in ((up, needs.up), (down, needs.down), (up_bias, needs.up_bias))
        )
        if grad_up is not None:
            _weight_gradient(slots, grad_pre, x, grad_up)
        if grad_down is not None:
            _weight_gradient(slots, hidden, grad, grad_down.mT)
        if grad_up_bias is not None:
            _weight_gradient(
                slots, grad_pre, x.new_ones(1).expand(len(x), 1), grad_up_bias[..., None]
            )
    return Gradients(grad_x, grad_weights, grad_up, grad_down, grad_up_bias)


def _lay_out(job: Job) -> Slots:
    items, experts = job.won.shape
    if job.max_winners is None:
        size = max(int(job.won.sum()), 1)  # the one host sync
    else:
        size = items * job.max_winners
        assert_on_device((job.won.sum(1) <= job.max_winners).all(), "Over max_winners experts won")
    if size >= 2**31 - 128:
        raise ValueError(
            f"The Triton kernels take under 2^31 winners, got {size}. Split the batch."
        )
    return lay_out(job.won.contiguous(), job.max_winners or experts, size)


def _up(job: Job, slots: Slots, kept: Tensor | None, hidden: Tensor | None) -> None:
    x, activation = job.x, ACTIVATIONS[job.activation]
    stack, (experts, _, units) = job.parameters.up.to(x.dtype), job.parameters.down.shape
    sizes = experts, x.shape[1], units
    grid, options = tiles.over_slots(
        len(slots.items), experts, units, x.shape[1], 128, 1 + activation.gated
    )
    inputs = x, x.stride(0), stack, stack.stride(), _dense(job.parameters.up_bias), job.weights
    products.up[grid](
        *inputs, kept, hidden, *slots[:2], *sizes, activation.name, activation.gated, **options
    )


def _project(
    job: Job, slots: Slots, rows: Tensor, stack: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Apply each slot's expert to its row, and sum the results of each item."""
    stack, (experts, outputs, inputs) = stack.to(rows.dtype), stack.shape
    out = rows.new_empty(len(rows), outputs)
    grid, options = tiles.over_slots(len(rows), experts, outputs, inputs, 256)
    operands = rows, stack, stack.stride(), _dense(bias), job.weights
    products.project[grid](*operands, out, *slots[:2], experts, inputs, outputs, **options)
    return sum_items(slots, out)


def _through_down(job: Job, slots: Slots, grad: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
    stack, activation = job.parameters.down.to(grad.dtype).mT, ACTIVATIONS[job.activation]
    experts, units, outputs = stack.shape
    # Narrower tiles, since the activation's derivative needs the registers.
    grid, options = tiles.over_slots(len(kept), experts, units, outputs, 64)
    parts = triton.cdiv(units, options["WIDTH"])
    results = (
        kept.new_empty(len(kept), units),
        torch.empty_like(kept),
        kept.new_empty(len(kept), parts, dtype=torch.float32),
    )
    inputs = grad, stack, stack.stride(), job.weights, kept
    sizes = experts, outputs, units
    products.hidden_gradient[grid](
        *inputs, *results, *slots[:2], *sizes, activation.name, activation.gated, **options
    )
    return results


def _weight_gradient(slots: Slots, of_slots: Tensor, of_items: Tensor, out: Tensor) -> None:
    experts, rows, columns = out.shape
    options = tiles.options(rows, columns, 64, 256)
    # The loop loads indices and then rows, and Triton shares the stages between the two.
    options["num_stages"] = 2 * options["num_stages"] - 1
    grid = (
        experts * triton.cdiv(rows, options["HEIGHT"]) * triton.cdiv(columns, options["WIDTH"]),
    )
    operands = of_slots, of_items, of_items.stride(0), out, out.stride()
    products.weight_gradient[grid](*operands, *slots[:2], rows, columns, **options)


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _on_device(x: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever the tensors are on."""
    return torch.cuda.device_of(x)
