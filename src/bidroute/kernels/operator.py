"""`bidroute::feed_forward`: the kernels as one operator with a backward and shapes.

The operator and its backward each take their own arguments first, and then the `Arguments`.
"""

from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_exporting

from bidroute._torch import transformed
from bidroute._utils.passes import unobserved
from bidroute._utils.tensors import without_autocast
from bidroute.kernels import dense, gpu, portable, reference
from bidroute.kernels.choice import KERNELS, choose
from bidroute.kernels.job import Gradients, Job, Needs, Parameters


class Arguments(NamedTuple):
    """A job and its kernel, flat as an operator needs them. The first seven have gradients."""

    x: Tensor
    weights: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    gate: Tensor | None
    up_scale: Tensor | None
    down_scale: Tensor | None
    won: Tensor
    activation: str
    max_winners: int | None
    kernel: str | None

    @property
    def job(self) -> Job:
        biases, scales = (self.up_bias, self.down_bias), (self.up_scale, self.down_scale)
        parameters = Parameters(self.up, self.down, *biases, *scales, self.gate)
        return Job(self.x, self.won, self.weights, parameters, self.activation, self.max_winners)


_ARGUMENTS = (
    "Tensor x, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias,"
    " Tensor? gate, Tensor? up_scale, Tensor? down_scale, Tensor won, str activation,"
    " int? max_winners, str? kernel"
)


def feed_forward(job: Job, kernel: str | None = None) -> Tensor:
    """Run `job` on the kernel of that name in `KERNELS`, or else on the first that takes it.

    Under `torch.func` and forward-mode AD, and in an export, it runs in plain torch instead.
    """
    x, won, weights, parameters, activation, max_winners = job
    if is_exporting():
        return portable.feed_forward(job)
    if transformed():
        return _differentiable(job)
    x, weights = x.contiguous(), weights.contiguous()
    job = Job(x, won, weights, parameters, activation, max_winners)
    # What a kernel keeps has a size that depends on the data, so a compiled graph recomputes it.
    # The graph also chooses its kernel as it runs, perhaps on another machine.
    keep = False
    if not torch.compiler.is_compiling():
        named, kernel = kernel, choose(job, kernel)
        if named is None and kernel == "torch" and dense.suits(job):
            return dense.feed_forward(job)
        keep = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (x, weights, *parameters)
        )
        # The dispatcher would do nothing but call the kernel, which is quicker without it.
        if not keep and unobserved(*job[:3], *parameters) and not x.is_meta:
            return _run(job, kernel, keep)[0]
    operator = _overload(torch.ops.bidroute.feed_forward, job, kernel)
    *layers, up_scale, down_scale, gate = parameters
    tensors = x, weights, *layers, gate, up_scale, down_scale, won
    out: Tensor = operator(keep, *tensors, activation, max_winners, kernel)[0]
    return out


def _overload(operator: Any, job: Job, kernel: str | None) -> Any:
    """Only Triton with a bound on the winners never waits, and so can go in a CUDA graph."""
    bounded = job.max_winners is not None and kernel in (None, "triton")
    return operator.capturable if bounded and gpu.refusal(job) is None else operator.default


def _differentiable(job: Job) -> Tensor:
    # A graph can't branch on the winners, and under vmap they may differ by sample.
    if torch.compiler.is_compiling() or torch.func.debug_unwrap(job.won).ndim > 2:
        return dense.masked(job)
    return reference.feed_forward(job)


def _run(job: Job, kernel: str, keep: bool) -> list[Tensor]:
    job.check()
    if not getattr(KERNELS[kernel], "READS_INT8", False):
        job = job.dequantized()
    with without_autocast(job.x):
        out, kept = KERNELS[kernel].forward(_joined_for(kernel, job), keep)
    return [out, *kept]


def _joined_for(kernel: str, job: Job) -> Job:
    if job.parameters.gate is None or getattr(KERNELS[kernel], "READS_GATE", False):
        return job
    return job._replace(parameters=job.parameters.joined())


def _forward(keep: bool, *flat: Any) -> list[Tensor]:
    arguments = Arguments(*flat)
    return _run(arguments.job, choose(arguments.job, arguments.kernel), keep)


def _backward(grad: Tensor, kept: list[Tensor], flags: list[bool], *flat: Any) -> list[Tensor]:
    arguments, needs = Arguments(*flat), Needs(*flags)
    job, bias = arguments.job.dequantized(), arguments.down_bias
    with without_autocast(job.x):
        kernel, grad_bias = choose(arguments.job, arguments.kernel), None
        grads = _gradients(kernel, job, grad.contiguous(), kept, needs)
        # The down bias adds `weights @ bias`, so two thin products do for every kernel.
        if bias is not None and grads.weights is not None:
            grads.weights.add_((grad @ bias.to(grad.dtype).T).where(job.won, 0))
        if bias is not None and needs.down_bias:
            grad = grad.where(job.won.any(1, keepdim=True), 0)  # That of padding may be NaN.
            grad_bias = (job.weights.where(job.won, 0).to(grad.dtype).T @ grad).to(bias.dtype)
    found = *grads[:-1], grad_bias, grads.gate
    return [_laid_out(g, t) for g, t in compress(zip(found, flat, strict=False), needs)]


def _gradients(kernel: str, job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    taken = _joined_for(kernel, job)
    if taken is job:
        return KERNELS[kernel].backward(job, grad, kept, needs)
    needs = needs._replace(up=needs.up or needs.gate, gate=False)
    grads = KERNELS[kernel].backward(taken, grad, kept, needs)
    if grads.up is None:
        return grads
    gate, up = (half.clone() for half in grads.up.chunk(2, 1))  # Outputs may not share memory.
    return grads._replace(gate=gate, up=up)


def _laid_out(grad: Any, tensor: Tensor) -> Any:
    """Give `grad` the strides that a graph expects, and that autograd un-views with no copy."""
    if grad.stride() == tensor.stride():
        return grad
    like = torch.empty_like(tensor)
    return grad if grad.stride() == like.stride() else like.copy_(grad)


def _forward_shapes(keep: bool, *flat: Any) -> list[Tensor]:
    arguments = Arguments(*flat)
    return [arguments.x.new_empty(arguments.x.shape[0], arguments.down.shape[1])]


def _backward_shapes(
    grad: Tensor, kept: list[Tensor], needs: list[bool], *flat: Any
) -> list[Tensor]:
    return [torch.empty_like(t) for t in compress(flat, needs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (_keep, *tensors, activation, max_winners, kernel), (_out, *kept) = inputs, output
    ctx.options, ctx.num_kept = (activation, max_winners, kernel), len(kept)
    ctx.save_for_backward(*kept, *tensors)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    _keep, *needs = ctx.needs_input_grad
    grad, saved = grads[0], ctx.saved_tensors
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    kept, flat = saved[: ctx.num_kept], (*saved[ctx.num_kept :], *ctx.options)
    if torch.is_grad_enabled() or transformed():
        found = _through_reference(grad, needs, flat)
    else:
        flags = needs[: len(Needs._fields)]
        arguments = Arguments(*flat)
        operator = _overload(
            torch.ops.bidroute.feed_forward_backward, arguments.job, arguments.kernel
        )
        found = operator(grad, kept, flags, *flat)
    remaining = iter(found)
    return None, *(next(remaining) if need else None for need in needs)


def _through_reference(grad: Tensor, needs: list[bool], flat: Any) -> tuple[Tensor, ...]:
    """Gradients that can be differentiated in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, because `weights` may itself depend on `x`, and that path is autograd's to add.
        flat = [t.view_as(t) if need else t for t, need in zip(flat, needs, strict=True)]
        out = reference.feed_forward(Arguments(*flat).job)
    return torch.autograd.grad(out, list(compress(flat, needs)), grad, create_graph=create_graph)


def _register(overload: str, *tags: torch.Tag) -> None:
    forward, backward = (
        f"bidroute::feed_forward{overload}",
        f"bidroute::feed_forward_backward{overload}",
    )
    for name, own, function, shapes in (
        # This one returns the output, and then whatever the kernel keeps for its backward.
        (forward, "bool keep", _forward, _forward_shapes),
        (backward, "Tensor grad, Tensor[] kept, bool[] needs", _backward, _backward_shapes),
    ):
        torch.library.define(name, f"({own}, {_ARGUMENTS}) -> Tensor[]", tags=tags)
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, shapes)
    torch.library.register_autograd(forward, _differentiate, setup_context=_save)


_register("", torch.Tag.cudagraph_unsafe)
_register(".capturable")
