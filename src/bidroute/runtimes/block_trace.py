"""Reads the weights of the usual transformer block from the operators that a module runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bidroute._torch import tree_leaves
from bidroute._utils.rejections import call_theirs
from bidroute.kernels.activations import ACTIVATIONS, activation_between
from bidroute.kernels.block import Affine, BlockWeights

# These move numbers, or treat each by itself and smoothly, so a few tokens show what they do.
_PLAIN = {
    *("__get__", "size", "dim", "view", "reshape", "transpose", "permute", "contiguous", "flatten"),
    *(
        "unflatten",
        "unbind",
        "chunk",
        "split",
        "dropout",
        "add",
        "add_",
        "mul",
        "mul_",
        "pow",
        "to",
    ),
    *("gelu", "relu", "silu", "sigmoid", "tanh", "linear", "layer_norm"),
    "scaled_dot_product_attention",
}
_LARGEST_HEAD = 256  # features, which one panel of a product holds


class _Product(NamedTuple):
    x: Tensor
    layer: Affine
    y: Tensor


class BlockTrace(TorchFunctionMode):
    """Notes a block's linear layers, norms and attention, and whether all the rest is plain.

    Args:
        unread: Arguments that it must not touch.
        mask: The one that only attention may get.
    """

    def __init__(self, unread: list[Tensor], mask: Tensor | None) -> None:
        super().__init__()
        self._unread, self._mask, self.plain = unread, mask, True
        self._products: list[_Product] = []
        self._norms: list[tuple[Affine, float]] = []
        self._attentions: list[tuple[list[Tensor], float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        out, name = call_theirs(func, *args, **kwargs), func.__name__
        forbidden = (
            self._unread
            if name == "__get__" or func is F.scaled_dot_product_attention
            else [*self._unread, self._mask]
        )
        touched = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        self.plain &= name in _PLAIN and not any(t is each for t in touched for each in forbidden)
        if note := getattr(self, f"_note_{name}", None):
            note(out, *args, **kwargs)
        return out

    def _note_linear(self, y: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> None:
        shift = weight.new_zeros(len(weight)) if bias is None else bias
        self._products.append(_Product(input, (weight, shift), y))

    def _note_mul(self, y: Tensor, first: Any, second: Any = None, **_: Any) -> None:
        """A learned factor on each output of a linear layer, as in DINOv2, joins its weights."""
        for own, factors in (first, second), (second, first):
            if self._products and own is self._products[-1].y and isinstance(factors, nn.Parameter):
                x, (weight, bias), _y = self._products.pop()
                self.plain &= factors.shape == bias.shape
                layer = (
                    (weight * factors[:, None], bias * factors) if self.plain else (weight, bias)
                )
                self._products.append(_Product(x, layer, y))

    def _note_layer_norm(
        self,
        y: Tensor,
        x: Tensor,
        shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> None:
        self.plain &= len(shape) == 1
        ones = x.new_ones(x.shape[-1])
        self._norms.append(
            ((ones if weight is None else weight, 0 * ones if bias is None else bias), eps)
        )

    def _note_scaled_dot_product_attention(
        self,
        y: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> None:
        self.plain &= attn_mask is self._mask and not dropout_p and not is_causal
        self._attentions.append(
            ([query, key, value], query.shape[-1] ** -0.5 if scale is None else scale)
        )

    def weights(self, x: Tensor) -> BlockWeights | None:
        """Those of the usual block that this would be, if its input was `x`."""
        if len(self._products) not in (4, 6) or (len(self._norms), len(self._attentions)) != (2, 1):
            return None
        (*firsts, out, up, down), ((inputs, scale),) = self._products, self._attentions
        if inputs[0].ndim != 4 or any(t.shape != inputs[0].shape for t in inputs):
            return None
        (_, heads, _, size), dim = inputs[0].shape, x.shape[2]
        if any(each.y.shape != (*x.shape[:2], 3 * heads * size // len(firsts)) for each in firsts):
            return None
        columns = (
            [each.y.flatten(0, 1).T for each in firsts],
            *zip(*(each.layer for each in firsts), strict=True),
        )
        thirds = list(zip(*(torch.cat(list(each)).chunk(3) for each in columns), strict=True))
        qkv = []
        for given, factor in zip(inputs, (scale, 1, 1), strict=True):
            wanted = given.transpose(1, 2).flatten().float()
            if len(wanted) != thirds[0][0].numel():
                return None
            y, weight, bias = max(
                thirds,
                key=lambda t: float(F.cosine_similarity(t[0].T.flatten().float(), wanted, 0)),
            )
            factor *= float(wanted.norm() / y.float().norm())  # Some blocks scale the queries.
            qkv.append((weight.float() * factor, bias.float() * factor))
        activation = activation_between(up.y, down.x)
        shapes = [each.layer[0].shape for each in (out, up, down)]
        if activation is None or ACTIVATIONS[activation].gated or size > _LARGEST_HEAD:
            return None
        if shapes != [(dim, heads * size), (shapes[1][0], dim), (dim, shapes[1][0])]:
            return None
        weight, bias = (torch.cat(each) for each in zip(*qkv, strict=True))
        norms, epsilons = zip(*self._norms, strict=True)
        if weight.shape[1] != dim or any(norm[0].shape != (dim,) for norm in norms):
            return None
        layers = (weight, bias), out.layer, up.layer, down.layer
        return BlockWeights(*layers, norms, epsilons, heads, activation, firsts[0].x is not x)
