"""Reads the weights of the usual transformer block from the operators that a module runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bidroute._torch import tree_leaves
from bidroute._utils.rejections import call_theirs
from bidroute.kernels.activations import activation_between
from bidroute.kernels.block import LARGEST_HEAD, Affine, BlockWeights

ATTENTION = "scaled_dot_product_attention"
LAYOUTS = {
    *("__get__", "size", "dim", "view", "reshape", "transpose", "permute", "contiguous", "flatten"),
    *("unflatten", "unbind", "chunk", "split", "to"),
}
# These move numbers, or treat each by itself and smoothly, so a few tokens show what they do.
_PLAIN = LAYOUTS | {
    *("dropout", "add", "add_", "mul", "mul_", "pow"),
    *("gelu", "relu", "silu", "sigmoid", "tanh", "linear", "layer_norm", ATTENTION),
}


class _Product(NamedTuple):
    x: Tensor
    layer: Affine
    y: Tensor


class BlockTrace(TorchFunctionMode):
    """Notes a block's linear layers, norms and attention, and whether all the rest is plain.

    Args:
        unread: Arguments that it must not touch.
        mask: The one that only attention may get.
        dry: Whether to skip the products, and give zeros in their place.

    Attributes:
        steps: Each operator's name and float arguments, which must not depend on the length.
    """

    def __init__(self, unread: list[Tensor], mask: Tensor | None, dry: bool = False) -> None:
        super().__init__()
        self._unread, self._mask, self.plain = unread, mask, True
        self._dry = dry
        self.steps: list[tuple[Any, ...]] = []
        self._products: list[_Product] = []
        self._norms: list[tuple[Affine, float]] = []
        self._attentions: list[tuple[list[Tensor], float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        given = tree_leaves((args, kwargs))
        if self._dry and name == "linear" and len(args) > 1:
            out = args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        elif self._dry and name == ATTENTION and args:
            out = torch.zeros_like(args[0])
        else:
            out = call_theirs(func, *args, **kwargs)
        forbidden = self._unread if name in ("__get__", ATTENTION) else [*self._unread, self._mask]
        touched = any(t is each for t in given if t is not None for each in forbidden)
        self.plain &= name in _PLAIN and not touched
        if name != "__get__":
            self.steps.append((name, *(each for each in given if isinstance(each, float))))
        if note := getattr(self, f"_note_{name}", None):
            note(out, *args, **kwargs)
        return out

    @property
    def attended(self) -> list[int]:
        """How many tokens each query, key and value of attention had."""
        return [each.shape[-2] for inputs, _ in self._attentions for each in inputs]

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
        counts = len(self._products), len(self._norms), len(self._attentions)
        if not self.plain or counts not in ((4, 2, 1), (6, 2, 1)):
            return None
        (*firsts, out, up, down), ((inputs, scale),) = self._products, self._attentions
        if inputs[0].ndim != 4:
            return None
        (samples, tokens, dim), (_, heads, _, size) = x.shape, inputs[0].shape
        inner, hidden = heads * size, up.y.shape[-1]
        widths = [(dim, 3 * inner // len(firsts))] * len(firsts)
        widths += [(inner, dim), (dim, hidden), (hidden, dim)]
        found = [(each.x.shape, each.y.shape) for each in self._products]
        norms, epsilons = zip(*self._norms, strict=True)
        activation = activation_between(up.y, down.x)
        if (
            found != [((samples, tokens, a), (samples, tokens, b)) for a, b in widths]
            or any(each.shape != (samples, heads, tokens, size) for each in inputs)
            or any(weight.shape != (dim,) for weight, _ in norms)
            or size > LARGEST_HEAD
            or activation is None
        ):
            return None
        layers = _in_order(firsts, inputs, scale), out.layer, up.layer, down.layer
        return BlockWeights(*layers, norms, epsilons, heads, activation, firsts[0].x is not x)


def _in_order(products: list[_Product], inputs: list[Tensor], scale: float) -> Affine:
    """One layer for queries, keys and values, from the `products` behind those `inputs`."""
    outputs = torch.cat([each.y for each in products], 2).float().chunk(3, 2)
    weights, biases = (
        torch.cat([each.layer[part] for each in products]).float().chunk(3) for part in (0, 1)
    )
    parts = []
    for given, factor in zip(inputs, (scale, 1, 1), strict=True):
        wanted = given.transpose(1, 2).flatten().float()
        likeness = [float(F.cosine_similarity(y.flatten(), wanted, 0)) for y in outputs]
        third = likeness.index(max(likeness))
        factor *= float(wanted.norm() / outputs[third].norm())  # Some blocks scale their queries.
        parts.append((weights[third] * factor, biases[third] * factor))
    weight, bias = map(torch.cat, zip(*parts, strict=True))
    return weight, bias
