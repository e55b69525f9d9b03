"""Keeps padding away from the parts of a layer that take every item."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bidroute._torch import tree_map
from bidroute._utils.rejections import InputError


def real_items(mask: Tensor, shape: torch.Size) -> Tensor:
    """Check a user's mask for items of this shape, and return it flat and boolean."""
    if not isinstance(mask, Tensor) or mask.shape != shape:
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"mask must have one entry an item, shape {list(shape)}, got {got}")
    return as_real(mask).flatten()


def as_real(mask: Tensor) -> Tensor:
    """A user's mask as booleans."""
    if mask.is_floating_point() and not torch.compiler.is_compiling() and (mask < 0).any():
        raise InputError(
            "mask must be 1 for real items and 0 for padding, got negative entries. For an "
            "additive attention mask, pass mask == 0."
        )
    return mask.bool()


def skipping(function: Callable[..., Any], real: Tensor | None, *inputs: Any) -> Any:
    """Call `function` on the `real` rows of `inputs` alone. Its results get zeros for the rest.

    An input that has no rows, such as a number, is passed on as it is.
    """
    if real is None:
        return function(*inputs)
    rows = real.nonzero().squeeze(1)
    return tree_map(
        lambda y: y.new_zeros(real.shape[0], *y.shape[1:]).index_copy_(0, rows, y),
        function(*(x.index_select(0, rows) if _has_rows(x) else x for x in inputs)),
    )


def blanking(function: Callable[..., Any], real: Tensor | None, *inputs: Any) -> Any:
    """`skipping` with no host sync, for a `function` of matrices that treats each row alone."""
    if real is None:
        return function(*inputs)
    rows = real[:, None]
    return tree_map(
        # ONNX Runtime has no `where` for booleans.
        lambda y: y & rows if y.dtype == torch.bool else y.where(rows, y.new_zeros(())),
        function(*(x.where(rows, 0) if _has_rows(x) else x for x in inputs)),
    )


def _has_rows(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0
