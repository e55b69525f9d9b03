"""Gives a bias to attention that is called without a mask.

Some blocks have no argument for one, as torchvision's. And causal attention is twice as fast
without one, since it then skips the future.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bidroute._utils.rejections import call_theirs
from bidroute._utils.threads import PerThread
from bidroute.core.padding import HIDDEN

# Whether a bias is in force. A kernel for a whole block would pass it by.
BIASED: PerThread[bool] = PerThread()
_ALIGNMENT = 8  # features


class KeyBias(TorchFunctionMode):
    """Adds `bias` [b, n] to the scores of the keys, in each attention within `call`."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self._bias = bias
        self._taken: list[bool] = []

    @property
    def heeded(self) -> bool:
        """Whether there was attention, and all of it took the bias."""
        return bool(self._taken) and all(self._taken)

    def call[R](self, function: Callable[..., R], *args: Any) -> R:
        """`function(*args)`, with the bias."""
        with self:
            return BIASED.during(True, function, *args)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            self._taken.append(free := kwargs.get("key_padding_mask") is None)
            kwargs = kwargs | {"key_padding_mask": self._bias} if free else kwargs
        return call_theirs(func, *args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        **more: Any,
    ) -> Tensor:
        bias, inputs, width = self._bias, (query, key, value), value.shape[-1]
        self._taken.append(attn_mask is None and key.ndim == 4 and key.shape[::2] == bias.shape)
        if self._taken[-1] and is_causal:
            # Causal attention takes no mask, so the bias becomes one more feature of each key.
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            logs = bias.clamp(min=HIDDEN)[:, None, :, None]
            extras = 1 / scale / _ALIGNMENT, logs, 0.0
            query, key, value = (_widened(*pair) for pair in zip(inputs, extras, strict=True))
        elif self._taken[-1]:
            attn_mask = bias[:, None, None]
        rest = attn_mask, dropout_p, is_causal
        attend = F.scaled_dot_product_attention
        return call_theirs(attend, query, key, value, *rest, scale=scale, **more)[..., :width]


def _widened(x: Tensor, extra: Tensor | float) -> Tensor:
    return torch.cat([x, (x.new_zeros(*x.shape[:-1], _ALIGNMENT) + extra).to(x.dtype)], -1)
