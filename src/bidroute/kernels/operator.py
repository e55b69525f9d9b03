"""`bidroute::feed_forward`: the kernels as one operator with a backward, shapes and FLOPs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from bidroute.kernels import grouped, reference
from bidroute.kernels.parameters import Parameters
from bidroute.precision import without_autocast

_INPUTS = (
    "Tensor x, Tensor won, Tensor weights,"
    " Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, str activation"
)
torch.library.define("bidroute::feed_forward", f"({_INPUTS}, bool keep) -> (Tensor, Tensor)")
torch.library.define(
    "bidroute::feed_forward_backward",
    f"({_INPUTS}, Tensor grad, Tensor kept, bool[] needs) -> Tensor[]",
)


def feed_forward(
    x: Tensor, won: Tensor, weights: Tensor, parameters: Parameters, activation: str
) -> Tensor:
    """Sum `weights[n, e] * expert_e(x[n])` over the experts that item n `won`.

    `x` is [N, D]; `won` and `weights` are [N, E]. The arithmetic is in the dtype of `x`:
    under autocast, only the winners' parameters are cast.
    """
    inputs = (x.contiguous(), won, weights, *parameters, activation)
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weights, *parameters)
    )
    # The number of slots depends on the data, so a compiled graph recomputes them instead.
    keep = trains and not torch.compiler.is_compiling()
    out: Tensor = torch.ops.bidroute.feed_forward.default(*inputs, keep)[0]
    return out


def _forward(x: Tensor, won: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *parameters, activation, keep = rest
    with without_autocast(x):
        return grouped.forward(x, won, weights, Parameters(*parameters), activation, keep)


def _backward(x: Tensor, won: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    *parameters, activation, grad, kept, needs = rest
    with without_autocast(x):
        grads = grouped.backward(
            grad.contiguous(), kept, x, won, weights, Parameters(*parameters), activation, needs
        )
    return [g for g in grads if g is not None]


def _forward_shapes(x: Tensor, won: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    up, down = rest[:2]
    return x.new_empty(x.shape[0], down.shape[1]), x.new_empty(0, up.shape[1])


def _backward_shapes(x: Tensor, won: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    tensors, needs = (x, weights, *rest[:4]), rest[-1]
    return [t.new_empty(t.shape) for t, need in zip(tensors, needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, _ = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    x, won, weights, *parameters, kept = ctx.saved_tensors
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2:7]]
    if torch.is_grad_enabled():  # create_graph=True: the gradients need a graph of their own.
        # Views, because `weights` may itself depend on `x`, and that path is autograd's to add.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weights, *parameters)]
        out = reference.feed_forward(
            inputs[0], won, inputs[1], Parameters(*inputs[2:]), ctx.activation
        )
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
    else:
        backward = torch.ops.bidroute.feed_forward_backward.default
        grads = iter(backward(x, won, weights, *parameters, ctx.activation, grad, kept, needs))
    grad_x, *others = (next(grads) if need else None for need in needs)
    return grad_x, None, *others, None, None


def _forward_flops(x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any) -> int:
    return int(won.sum()) * Parameters(*rest[:4]).flops


def _backward_flops(x: Tensor, won: Tensor, weights: Tensor, *rest: Any, **_: Any) -> int:
    up, down, *_unused, kept, (needs_x, _weights, needs_up, needs_down, *_biases) = rest
    up_products, down_products = needs_x + needs_up + (len(kept) == 0), 1 + needs_down
    return 2 * int(won.sum()) * int(up_products * up[0].numel() + down_products * down[0].numel())


torch.library.impl("bidroute::feed_forward", "default", _forward)
torch.library.impl("bidroute::feed_forward_backward", "default", _backward)
torch.library.register_fake("bidroute::feed_forward", _forward_shapes)
torch.library.register_fake("bidroute::feed_forward_backward", _backward_shapes)
torch.library.register_autograd("bidroute::feed_forward", _differentiate, setup_context=_save)
register_flop_formula(torch.ops.bidroute.feed_forward, get_raw=True)(_forward_flops)
register_flop_formula(torch.ops.bidroute.feed_forward_backward, get_raw=True)(_backward_flops)
