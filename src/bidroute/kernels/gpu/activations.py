"""The activations of `kernels.activations`, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the function and its slope at float32 `x`. Each is `x` times a gate."""
    if NAME == "relu" or NAME == "relu2":
        step = tl.where(x > 0, 1.0, 0.0)
        gate = step * x if NAME == "relu2" else step
        gate_slope = step if NAME == "relu2" else 0.0
    elif NAME == "gelu":
        gate = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        gate_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":  # 1 + tanh(z) is 2 sigmoid(2z).
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        gate_slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        tl.static_assert(NAME == "silu" or NAME == "quick_gelu")
        steepness = 1.702 if NAME == "quick_gelu" else 1.0
        gate = tl.sigmoid(steepness * x)
        gate_slope = gate * (1 - gate) * steepness
    return x * gate, gate + x * gate_slope
