"""Works out which of a layer's items are padding. Whatever isn't certain counts as real."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from bidroute._torch import tree_map
from bidroute._utils.rejections import InputError

# The padding that may be skipped: all of it, or that before or after a sample's real tokens.
type Side = Literal["both", "left", "right"]

HIDDEN = -1e4  # An additive mask this low leaves a key no weight.


def real_tokens(arguments: Mapping[str, Any], name: str, side: Side = "both") -> Tensor | None:
    """[batch, length], false for padding on `side`, in a call whose mask is `arguments[name]`."""
    mask = arguments.get(name)
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if hasattr(cache, "get_seq_length"):
        return _beside_a_cache(mask, cache, arguments, side)
    if not isinstance(mask, Tensor) or mask.ndim not in (1, 2):
        return None
    if not marks_padding(name):
        return on_side(as_real(mask), side)
    return on_side(mask > HIDDEN if mask.is_floating_point() else mask == 0, side)


def marks_padding(name: str) -> bool:
    """Whether this is one of torch's own masks, which are true or -inf for padding."""
    return name.endswith("key_padding_mask")


def on_side(real: Tensor, side: Side) -> Tensor:
    """`real`, with all but the padding on `side` made real."""
    if side == "both":
        return real
    seen = real.cumsum(-1)
    total = seen[..., -1:]
    return real | (total == 0) | (seen > 0 if side == "left" else seen < total)


def lined_up(real: Tensor, shape: torch.Size, batch_first: bool | None) -> Tensor | None:
    """`real` for items of this shape, if they are all its tokens, in two dimensions or flattened.

    Where `batch_first` is None and both layouts fit, only what is padding in both counts as such.
    """
    if real.ndim == 1 or batch_first:
        return _fitted(real, shape)
    if batch_first is not None:
        return _fitted(real.T, shape)
    ours = _fitted(real, shape)
    if ours is None:
        return _fitted(real.T, shape)
    if len(shape) == 2 and torch.compiler.is_compiling():  # A branch would rule out square batches.
        square = real.new_full((), shape[0] - shape[1], dtype=torch.int64) == 0
        return ours | (square & real.T.flatten().view(shape))
    other = _fitted(real.T, shape)
    return ours if other is None else ours | other


def _fitted(real: Tensor, shape: torch.Size) -> Tensor | None:
    if len(shape) == 1:
        return real.flatten() if shape[0] == real.numel() else None
    return real if len(shape) == real.ndim and shape == real.shape else None


def _beside_a_cache(
    mask: Any, cache: Any, arguments: Mapping[str, Any], side: Side
) -> Tensor | None:
    """The new tokens' part of a mask that also covers a cache of transformers."""
    tokens = arguments.get("inputs_embeds")
    tokens = arguments.get("input_ids") if tokens is None else tokens
    if isinstance(mask, dict):  # one for each kind of attention
        mask = mask.get("full_attention", mask.get("sliding_attention"))
    if not isinstance(mask, Tensor) or tokens is None or tokens.ndim < 2 or tokens.shape[1] == 1:
        return None
    if mask.ndim == 4:
        # `generate` expands the mask for a static cache. Padding on the left attends to nothing.
        attends = mask > HIDDEN if mask.is_floating_point() else mask != 0
        return on_side(attends.any(-1).any(1), side)
    if mask.ndim != 2:
        return None
    # Only attention layers count their tokens.
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    counting = [layer for layer in layers if hasattr(layer, "get_seq_length")]
    start = counting[0].get_seq_length() if counting else 0
    start = start.to(mask.device) if isinstance(start, Tensor) else start
    real, width, length = as_real(mask), mask.shape[1], tokens.shape[1]
    columns = torch.arange(length, device=mask.device) + start
    # If the mask ends too early, or has real tokens after the new ones, they may lie elsewhere.
    later = real & (torch.arange(width, device=mask.device) > columns[-1])
    doubt = later.any() | (columns[-1] >= width)
    return on_side(real, side)[:, columns.clamp(max=width - 1)] | doubt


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
