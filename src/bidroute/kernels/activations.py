"""Activations with their derivatives, for kernels that run outside autograd."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


@dataclass(frozen=True)
class Activation:
    """Maps [..., U] to [..., H]. A gated one computes `function(gate) * value`."""

    name: str  # of the function
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor, Tensor], Tensor]  # (gradient of the output, input)
    gated: bool = False

    def __call__(self, *pre: Tensor) -> Tensor:
        """Takes one tensor, or the gate and the value."""
        if not self.gated:
            return self.function(*pre)
        gate, value = pre if len(pre) == 2 else pre[0].chunk(2, dim=-1)
        return self.function(gate).mul_(value)

    def with_backward(self, pre: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the output, and a function from its gradient to that of `pre`."""
        if not self.gated:
            return self.function(pre), lambda grad: self.derivative(grad, pre)
        gate, value = pre.chunk(2, dim=-1)
        opened = self.function(gate)
        return opened * value, lambda grad: torch.cat(
            [self.derivative(grad * value, gate), grad * opened], dim=-1
        )


_SILU = Activation("silu", F.silu, aten.silu_backward.default)
_GELU = Activation("gelu", F.gelu, aten.gelu_backward.default)
_GELU_TANH = Activation(
    "gelu_tanh",
    partial(F.gelu, approximate="tanh"),
    partial(aten.gelu_backward.default, approximate="tanh"),
)

ACTIVATIONS = {
    "swiglu": replace(_SILU, gated=True),
    "geglu": replace(_GELU, gated=True),
    "geglu_tanh": replace(_GELU_TANH, gated=True),
    "silu": _SILU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "quick_gelu": Activation(
        "quick_gelu",
        lambda x: F.silu(1.702 * x) / 1.702,
        lambda grad, x: _SILU.derivative(grad, 1.702 * x),
    ),
    "relu": Activation("relu", F.relu, lambda grad, x: aten.threshold_backward.default(grad, x, 0)),
    "relu2": Activation(
        "relu2", lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)
    ),
}


def activation_between(pre: Tensor, hidden: Tensor) -> str | None:
    """The name of the activation that turns each entry of `pre` into `hidden`'s, if we have it."""
    rounding = max(2e-5, *(8 * torch.finfo(t.dtype).eps for t in (pre, hidden)))
    limits, pre, errors = torch.finfo(hidden.dtype), pre.float(), {}
    for name, activation in ACTIVATIONS.items():
        if pre.shape == (*hidden.shape[:-1], hidden.shape[-1] * (1 + activation.gated)):
            # Where an activation is near zero, its rounding goes by the size of its input.
            size = activation(pre.abs())
            relative = (activation(pre) - hidden).abs() / (
                rounding * size + max(limits.tiny, 1e-30)
            )
            relative = relative.where(size < limits.max / 16, 0)  # It may have overflowed.
            if hidden.any() and relative.max() < 1:
                errors[name] = float(relative.mean())
    return min(errors, key=errors.__getitem__, default=None)
