"""Argument checks whose errors show what came and what was expected."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def whole(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer {_span(low, high)}, got {value!r}")
    return int(number(name, value, low, high))


def number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number {_span(low, high)}, got {value!r}")
    if not (math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{name} must be a finite number {_span(low, high)}, got {value!r}")
    return float(value)


def choice(name: str, value: str, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def _span(low: float, high: float) -> str:
    return f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
