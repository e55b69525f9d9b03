"""Feed-forward experts on plain torch operators, a cache-sized block of winners at a time."""

import torch
from torch import Tensor

from bidroute.kernels import memory, private
from bidroute.kernels.activations import ACTIVATIONS
from bidroute.kernels.job import Gradients, Job, Needs, Parameters
from bidroute.kernels.plan import Block, make_plan
from bidroute.kernels.products import project, weight_gradient


def refusal(job: Job) -> None:
    return None


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and the up projections [S, U] for `backward` (none unless `keep`)."""
    x, won, weights, parameters, activation, _ = job
    plan = make_plan(x, won, parameters)
    scales = plan.pick(weights).to(x.dtype).unsqueeze(1)
    out = _down_biases(job)
    kept = memory.empty(x, len(scales) if keep else 0, parameters.up.shape[1])
    for block in plan.blocks:
        items, scale = block.items, scales[block.slots]
        rows = x.index_select(0, items)
        pre = _up(block, rows, parameters, kept[block.slots] if keep else None)
        y = project(block, ACTIVATIONS[activation](pre).mul_(scale), parameters.down)
        _add_rows(out, items, y)
    return out, [kept] if keep else []


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    """Return the gradients of `x`, `weights`, `up`, `down` and `up_bias` that `needs` asks for."""
    x, won, weights, parameters, activation, _ = job
    plan = make_plan(x, won, parameters)
    scales = plan.pick(weights).to(x.dtype).unsqueeze(1)
    grad_x = memory.empty(x, *x.shape).zero_() if needs[0] else None
    grad_scales = weights.new_empty(len(scales)) if needs[1] else None
    idle = (~won.any(0)).nonzero().squeeze(1)
    grad_up, grad_down, grad_up_bias = grad_parameters = [
        memory.empty(p, *p.shape).index_fill_(0, idle, 0) if need and p is not None else None
        for p, need in zip(parameters[:3], needs[2:5], strict=True)
    ]

    for block in plan.blocks:
        items, scale = block.items, scales[block.slots]
        rows, grad_y = x.index_select(0, items), grad.index_select(0, items)
        pre = kept[0][block.slots] if kept else _up(block, rows, parameters)
        hidden, through_activation = ACTIVATIONS[activation].with_backward(pre)
        grad_hidden = project(block, grad_y, parameters.down.mT)
        if grad_scales is not None:
            grad_scales[block.slots] = (grad_hidden * hidden).sum(1)
        if grad_down is not None:
            weight_gradient(block, grad_y, hidden.mul_(scale), grad_down)
        grad_pre = through_activation(grad_hidden.mul_(scale))
        if grad_up is not None:
            weight_gradient(block, grad_pre, rows, grad_up)
        if grad_up_bias is not None:
            _bias_gradient(block, grad_pre, grad_up_bias)
        if grad_x is not None:
            _add_rows(grad_x, items, project(block, grad_pre, parameters.up.mT))

    grad_weights = None
    if grad_scales is not None:
        # A padding slot holds the same value as the winner that it repeats.
        grad_weights = torch.zeros_like(weights).index_put_((plan.items, plan.experts), grad_scales)
    return Gradients(grad_x, grad_weights, *grad_parameters)


def _down_biases(job: Job) -> Tensor:
    """What the down biases add. One thin product is cheaper than a pass over every winner."""
    x, bias = job.x, job.parameters.down_bias
    if bias is None:
        return memory.empty(x, len(x), job.parameters.down.shape[1]).zero_()
    scales, bias = (job.weights * job.won).to(x.dtype), bias.to(x.dtype)
    # oneDNN compiles a kernel for each new number of items, which only many of them repay.
    many = len(x) >= 512 and private.allows_linear(x)
    return private.linear(scales, bias.T) if many else scales @ bias


def _up(block: Block, rows: Tensor, parameters: Parameters, out: Tensor | None = None) -> Tensor:
    pre = project(block, rows, parameters.up, out)
    if parameters.up_bias is not None:
        pre += parameters.up_bias.to(pre.dtype).index_select(0, block.experts)
    return pre


def _bias_gradient(block: Block, grad: Tensor, out: Tensor) -> None:
    for (first, size, rows), part in zip(block.groups, block.split(grad), strict=True):
        out[first : first + size] = part.view(size, rows, -1).sum(1)


def _add_rows(out: Tensor, items: Tensor, rows: Tensor) -> None:
    if out.is_cpu:
        out.index_add_(0, items, rows)
    else:  # On a GPU index_add_ uses atomics, whose order varies from run to run.
        out.index_put_((items,), rows, accumulate=True)
