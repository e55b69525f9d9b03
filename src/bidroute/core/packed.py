"""A mask for samples that lie end to end in one sequence.

Only attention mixes tokens. It is reached without knowing the block, through the mask: a tensor
subclass for which `scaled_dot_product_attention` runs on each sample by itself.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_HARMLESS = {"__get__", "dim", "size", "is_floating_point"}  # These only describe a tensor.


class Unpackable(Exception):
    """The block does something else with its mask."""


class PackedMask(Tensor):
    """Its attributes are set by whoever makes one.

    Attributes:
        attend: Takes the queries, keys and values, and attention's arguments after the mask.
        edges: Where the samples start and end, unless a graph is being traced.
        bias: [1, 1, 1, tokens], what is added to each one's score as a key. It comes with `edges`.
        used: Whether attention has heeded it.
    """

    attend: Callable[..., Tensor]
    edges: list[int]
    bias: Tensor
    used = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        if func.__name__ in _HARMLESS:
            fact = super().__torch_function__(func, types, args, kwargs)
            if not isinstance(fact, Tensor):
                return fact
        raise Unpackable


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    if not isinstance(attn_mask, PackedMask):
        raise Unpackable
    attn_mask.used = True
    return attn_mask.attend((query, key, value), *args, **kwargs)
