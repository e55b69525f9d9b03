"""`bidroute::feed_forward`: the kernels as one operator with a backward and shapes."""

from typing import Any

import torch
from torch import Tensor

from bidroute._utils.precision import without_autocast
from bidroute.kernels import backends, dense, reference
from bidroute.kernels.job import Job, Parameters

_JOB = (
    "Tensor x, Tensor won, Tensor weights,"
    " Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, str activation"
)
_HOW = "str backend='grouped', int? max_winners=None"
torch.library.define("bidroute::feed_forward", f"({_JOB}, bool keep, {_HOW}) -> (Tensor, Tensor)")
torch.library.define(
    "bidroute::feed_forward_backward",
    f"({_JOB}, Tensor grad, Tensor kept, bool[] needs, {_HOW}) -> Tensor[]",
)


def feed_forward(job: Job) -> Tensor:
    """Run `job` on the best kernel for it."""
    x, won, weights, parameters, activation, max_winners = job
    backend = backends.choose(x)
    if backend == "grouped" and dense.suits(job):
        return dense.feed_forward(job)
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weights, *parameters)
    )
    # The number of slots depends on the data, so a compiled graph recomputes them instead.
    keep = trains and not torch.compiler.is_compiling()
    inputs = x.contiguous(), won, weights.contiguous(), *parameters, activation
    out: Tensor = torch.ops.bidroute.feed_forward.default(*inputs, keep, backend, max_winners)[0]
    return out


def _unpack(
    inputs: tuple[Any, ...], backend: str = "grouped", max_winners: int | None = None
) -> tuple[backends.Kernel, Job]:
    x, won, weights, up, down, up_bias, down_bias, activation = inputs
    job = Job(x, won, weights, Parameters(up, down, up_bias, down_bias), activation, max_winners)
    return backends.load(backend if len(x) else "grouped"), job


def _forward(*args: Any, **how: Any) -> tuple[Tensor, Tensor]:
    kernel, job = _unpack(args[:8], *args[9:], **how)
    with without_autocast(job.x):
        return kernel.forward(job, args[8])


def _backward(*args: Any, **how: Any) -> list[Tensor]:
    (kernel, job), (grad, kept, needs) = _unpack(args[:8], *args[11:], **how), args[8:11]
    bias = job.parameters.down_bias
    with without_autocast(job.x):
        grads = kernel.backward(job, grad.contiguous(), kept, needs)
        # The down bias adds `weights @ bias`, so two thin products do for every kernel.
        if bias is not None and grads[1] is not None:
            grads[1] += (grad @ bias.to(grad.dtype).T).where(job.won, 0)
        if bias is not None and needs[5]:
            grad = grad.where(job.won.any(1, True), 0)  # That of padding may be NaN.
            grads.append(((job.weights * job.won).to(grad.dtype).T @ grad).to(bias.dtype))
    return [g for g in grads if g is not None]


def _forward_shapes(
    x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any
) -> tuple[Tensor, Tensor]:
    up, down = rest[:2]
    return x.new_empty(x.shape[0], down.shape[1]), x.new_empty(0, up.shape[1])


def _backward_shapes(x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any) -> list[Tensor]:
    tensors, needs = (x, weights, *rest[:4]), rest[7]
    return [t.new_empty(t.shape) for t, need in zip(tensors, needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.activation, ctx.how = inputs[7], inputs[9:]
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    unused = (None,) * len(ctx.needs_input_grad)
    if grad is None:
        return unused
    x, won, weights, *parameters, kept = ctx.saved_tensors
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2:7]]
    if torch.is_grad_enabled():  # create_graph=True: the gradients need a graph of their own.
        # Views, because `weights` may itself depend on `x`, and that path is autograd's to add.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weights, *parameters)]
        job = Job(inputs[0], won, inputs[1], Parameters(*inputs[2:]), ctx.activation)
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        found = torch.autograd.grad(reference.feed_forward(job), wanted, grad, create_graph=True)
    else:
        found = torch.ops.bidroute.feed_forward_backward.default(
            x, won, weights, *parameters, ctx.activation, grad, kept, needs, *ctx.how
        )
    grads = iter(found)
    grad_x, *others = (next(grads) if need else None for need in needs)
    return grad_x, None, *others, *unused[7:]


torch.library.impl("bidroute::feed_forward", "default", _forward)
torch.library.impl("bidroute::feed_forward_backward", "default", _backward)
torch.library.register_fake("bidroute::feed_forward", _forward_shapes)
torch.library.register_fake("bidroute::feed_forward_backward", _backward_shapes)
torch.library.register_autograd("bidroute::feed_forward", _differentiate, setup_context=_save)
