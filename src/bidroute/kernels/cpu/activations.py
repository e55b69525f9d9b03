"""The activations of `kernels.activations`, on vectors."""

from bidroute.kernels.cpu.launch import inlined
from bidroute.kernels.cpu.vectors import Vector, as_exponent, splat, where_positive

NAMES = "silu", "quick_gelu", "gelu_tanh", "gelu", "relu", "relu2"
_SILU, _QUICK_GELU, _GELU_TANH, _GELU, _RELU, _RELU2 = range(len(NAMES))

# Adding this to a float32 rounds it to a whole number, and leaves that plus an exponent's bias of
# 127 in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def activate(x: Vector, name: int) -> tuple[Vector, Vector]:
    """Return the function `NAMES[name]` and its slope. Each function is `x` times a gate."""
    if name in (_RELU, _RELU2):
        step = where_positive(x, splat(1), splat(0))
        gate, gate_slope = (step, splat(0)) if name == _RELU else (step * x, step)
    elif name == _GELU:
        bell = exp(-0.5 * x * x)
        tail = bell * _tail_ratio(max(x, 0 - x))
        gate, gate_slope = where_positive(x, 1 - tail, tail), 0.3989422804014327 * bell
    else:
        if name == _GELU_TANH:  # 1 + tanh(z) is 2 sigmoid(2z).
            logit = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
            logit_slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
        else:
            logit_slope = splat(1.702 if name == _QUICK_GELU else 1.0)
            logit = logit_slope * x
        gate = 1 / (1 + exp(0 - logit))
        gate_slope = gate * (1 - gate) * logit_slope
    return x * gate, gate + x * gate_slope


@inlined
def roughly(x: Vector, name: int) -> Vector:
    """The function `NAMES[name]`, within 0.001, for a result that is rounded to int8."""
    if name != _GELU and name != _GELU_TANH:
        return activate(x, name)[0]
    # The gate is an odd polynomial that reaches 0 and 1 at its ends.
    z = min(max(x, -3.75), 3.75)
    s = z * z
    high = -6.05256793e-4 + s * (2.60115985e-5 - s * 4.66889045e-7)
    return x * (0.5 + z * (0.396303698 + s * (-6.23840923e-2 + s * (7.77232305e-3 + s * high))))


@inlined
def rough_exp2(x: Vector) -> Vector:
    """`2 ** x` within 0.01%, for x up to 0."""
    power = max(-80, x)  # which keeps a NaN
    nearest = power + _ROUNDER
    f = power - (nearest - _ROUNDER)
    return (0.999928 + f * (0.693261 + f * (0.242611 + f * 0.0551717))) * as_exponent(nearest)


@inlined
def exp(x: Vector) -> Vector:
    """A whole power of two, times a polynomial for the fraction that is left."""
    # Well inside float32's range, since later products that underflow would be slow.
    power = min(max(x * 1.4426950408889634, -80), 80)
    nearest = power + _ROUNDER
    f = power - (nearest - _ROUNDER)
    high = 5.550332e-2 + f * (9.618437e-3 + f * (1.339887e-3 + f * 1.535336e-4))
    return (1 + f * (0.6931472 + f * (0.2402265 + f * high))) * as_exponent(nearest)


@inlined
def _tail_ratio(x: Vector) -> Vector:
    """The normal distribution's mass above `x`, over exp(-x² / 2). Abramowitz and Stegun's fit."""
    t = 1 / (1 + 0.2316419 * x)
    high = 0.7107068705 + t * (-0.7265760135 + t * 0.5307027145)
    return t * (0.127414796 + t * (-0.142248368 + t * high))
