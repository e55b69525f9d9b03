"""Runs a whole block as one kernel, if it is the usual one: unordered attention, then an MLP.

No model is known by its name. A block is run once on made-up tokens while its operators are noted.
If they are only those of the usual block, its weights are read from them, and a plain reference
with those weights must give the block's own output.
"""

import contextvars
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._torch import hooks_of
from bidroute._utils.passes import own_precision, unobserved
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import mismatch
from bidroute._utils.wrappers import arguments_of, is_patched
from bidroute.core.layer import RoutedLayer
from bidroute.core.packed import PackedMask
from bidroute.kernels.block import reference
from bidroute.runtimes.block_trace import BlockTrace

_SAMPLES, _TOKENS, _MOST_FORMS = 2, 7, 16


def may_be_a_block(module: nn.Module) -> bool:
    """Whether it has the usual block's two layer norms and its linear layers."""
    kinds = [type(part) for part in _parts(module)]
    return kinds.count(nn.LayerNorm) == 2 and kinds.count(nn.Linear) in (4, 6)


def _parts(module: nn.Module) -> list[nn.Module]:
    """The modules inside a block, less any routed layer around it."""
    own = (child for child in module.children() if not isinstance(child, RoutedLayer))
    return [part for child in own for part in child.modules()]


class _Form(NamedTuple):
    """What a block does with one set of arguments."""

    kernel: Any
    rest: tuple[None, ...] | None  # what follows the tokens, if it returns a tuple


class FusedBlock:
    """A function of a block's arguments. It gives None for a call that the kernel cannot make."""

    def __init__(self, module: nn.Module) -> None:
        self._module, parts = module, _parts(module)
        self._names = list(arguments_of(type(module).forward))[1:]
        self._hooks = [hooks_of(m, before=side) for m in (None, *parts) for side in (True, False)]
        self._config = next((m.config for m in (module, *parts) if "config" in vars(m)), None)
        routed = any(isinstance(part, RoutedLayer) for part in parts)
        self._altered = routed or any(map(is_patched, (module, *parts)))
        self._forms: dict[Any, _Form | None] = {}
        self._kernel: tuple[Tensor, Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._altered or torch.is_grad_enabled() or len(args) > len(self._names):
            return None
        named = dict(zip(self._names, args, strict=False)) | kwargs
        x = named.pop(self._names[0], None)
        if type(x) is not Tensor or x.is_nested or x.ndim != 3 or not x.is_cpu or not x.numel():
            return None
        if self._looked_into() or not unobserved() or (key := _key(x, named)) is None:
            return None
        if key not in self._forms:
            if len(self._forms) >= _MOST_FORMS:
                return None
            self._forms[key] = contextvars.Context().run(self._form, x, named)
        if (form := self._forms[key]) is None:
            return None
        mask = named.get(_mask_name(named))
        if (layout := _layout(mask, *x.shape[:2])) is None:
            return None
        y = form.kernel(x.float().contiguous(), *layout).to(x.dtype)
        return y if form.rest is None else (y, *form.rest)

    def _looked_into(self) -> bool:
        """Whether a hook inside it must run. transformers' own only serve `output_attentions`."""
        if getattr(self._config, "output_attentions", False):
            return True
        return any(self._hooks) and any(
            not (getattr(hook, "__module__", None) or "").startswith("transformers.")
            for table in self._hooks
            for hook in table.values()
        )

    def _form(self, like: Tensor, named: dict[str, Any]) -> _Form | None:
        from bidroute.kernels.cpu.int8_block import Int8Block

        draw = torch.Generator().manual_seed(0)
        x = torch.randn(_SAMPLES, _TOKENS, like.shape[2], generator=draw, device="cpu").to(
            like.dtype
        )
        bias, name = None, _mask_name(named)
        if name:
            bias = torch.randn(_SAMPLES, 1, 1, _TOKENS, generator=draw, device="cpu").to(like.dtype)
            named = named | {name: bias}
        trace = BlockTrace(
            [t for t in named.values() if isinstance(t, Tensor) and t is not bias], bias
        )
        with Rejection() as rejection, own_precision(), trace:
            out = call_theirs(type(self._module).forward, self._module, x, **named)
        if rejection or not trace.plain:
            return None
        y, *rest = out if type(out) is tuple else (out,)
        weights = trace.weights(x)
        if weights is None or not isinstance(y, Tensor) or any(each is not None for each in rest):
            return None
        if y.dtype != x.dtype or mismatch(reference(weights, x, bias), y) >= 1:
            return None
        # Forms that compute the same share their packed weights.
        unmasked = reference(weights, x, None)
        if self._kernel is None or mismatch(unmasked, self._kernel[0]) >= 1:
            self._kernel = unmasked, Int8Block(weights)
        return _Form(self._kernel[1], tuple(rest) if type(out) is tuple else None)


def _key(x: Tensor, named: dict[str, Any]) -> Any:
    """What the block's code may branch on. None if an argument is an object, as a cache is."""
    key: list[Any] = [x.shape[2], x.dtype]
    for name, value in named.items():
        if isinstance(value, Tensor):
            key.append((name, Tensor, _is_mask(value)))
        elif isinstance(value, int | float | str):
            key.append((name, value))
        elif value is not None:
            return None
    return tuple(key)


def _is_mask(value: Any) -> bool:
    return isinstance(value, PackedMask) or (isinstance(value, Tensor) and value.ndim == 4)


def _mask_name(named: dict[str, Any]) -> str:
    return next((name for name, value in named.items() if _is_mask(value)), "")


def _layout(mask: Any, samples: int, length: int) -> tuple[Any, Tensor | None] | None:
    """The samples' edges, and a bias for each token. None if the mask says more than that."""
    if isinstance(mask, PackedMask):
        mask.used = True
        return mask.edges, mask.bias.float()
    edges = range(0, samples * length + 1, length)
    if mask is None:
        return edges, None
    fits = mask.shape[0] in (1, samples) and mask.shape[2] in (1, length)
    if not fits or mask.shape[1::2] != (1, length) or type(mask) is not Tensor or not mask.is_cpu:
        return None
    keys = mask[:, :, :1]
    if mask.shape[2] > 1 and mask.stride(2) and not torch.equal(mask, keys.expand_as(mask)):
        return None
    if not keys.is_floating_point():
        if keys.dtype != torch.bool:
            return None
        keys = torch.where(keys, 0.0, -math.inf)
    return edges, keys.float().expand(samples, 1, 1, length).contiguous()
