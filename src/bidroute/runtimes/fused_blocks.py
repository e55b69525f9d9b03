"""Runs a whole block as one kernel, if it is the usual one: unordered attention, then an MLP.

No model is known by its name. A block is run once on made-up tokens while its operators are noted.
If they are only those of the usual block, its weights are read from them, and a plain reference
with those weights must give the block's own output. A longer sample than any before must not
change the operators.
"""

import contextvars
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.hooks import hook_tables
from bidroute._utils.passes import own_precision, unobserved
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import mismatch
from bidroute._utils.wrappers import arguments_of, is_patched
from bidroute.core.key_bias import BIASED
from bidroute.core.layer import RoutedLayer
from bidroute.core.packed import PackedMask
from bidroute.kernels.block import reference
from bidroute.runtimes.block_trace import BlockTrace
from bidroute.runtimes.stand_ins import noise, unwatched
from bidroute.runtimes.watch import Attributes

_SAMPLES, _TOKENS, MOST_TRACES = 2, 7, 16


def may_be_a_block(module: nn.Module) -> bool:
    """Whether it has the usual block's two layer norms and its linear layers."""
    kinds = [type(part) for part in _parts(module)]
    return kinds.count(nn.LayerNorm) == 2 and kinds.count(nn.Linear) in (4, 6)


def _parts(module: nn.Module) -> list[nn.Module]:
    """The modules inside a block, less any routed layer around it."""
    own = (child for child in module.children() if not isinstance(child, RoutedLayer))
    return [part for child in own for part in child.modules()]


@dataclass
class _Form:
    """What a block does with one set of arguments."""

    kernel: Any
    rest: tuple[None, ...] | None  # what follows the tokens, if it returns a tuple
    steps: list[Any]  # as in a `BlockTrace`
    longest: int  # the most tokens for which it is known to take those steps


class FusedBlock:
    """A function of a block's arguments. It gives None for a call that the kernel cannot make."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._parts = module, _parts(module)
        every = [module, *self._parts]
        self._names = list(arguments_of(type(module).forward))[1:]
        self._hooks = hook_tables((None, *self._parts))
        self._altered = any(
            isinstance(m, RoutedLayer) or is_patched(m) or hasattr(m, "adapter_layer_names")
            for m in every
        )
        self._attributes = Attributes(every)
        self._forms: dict[Any, _Form | None] = {}
        self._traces = 0
        self._kernel: tuple[Tensor, Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._altered or BIASED.values or torch.is_grad_enabled():
            return None
        if len(args) > len(self._names):
            return None
        named = dict(zip(self._names, args, strict=False)) | kwargs
        x = named.pop(self._names[0], None)
        if type(x) is not Tensor or x.is_nested or x.ndim != 3 or not x.is_cpu or not x.numel():
            return None
        if looked_into(self._hooks) or not unobserved() or (form := self._form(x, named)) is None:
            return None
        mask = named.get(_mask_name(named))
        if (layout := layout_of(mask, *x.shape[:2])) is None:
            return None
        longest = max(stop - start for start, stop in pairwise(layout[0]))
        if longest > form.longest and not self._extends(form, x, named, 2 * longest):
            return None
        y = form.kernel(x.float().contiguous(), *layout).to(x.dtype)
        if isinstance(mask, PackedMask):
            mask.used = True
        return y if form.rest is None else (y, *form.rest)

    def _form(self, x: Tensor, named: dict[str, Any]) -> _Form | None:
        if not self._attributes.holds:
            self._attributes, self._forms = Attributes([self._module, *self._parts]), {}
        if (key := _key(x, named)) is None:
            return None
        if key not in self._forms and self._traces < MOST_TRACES:
            self._traces += 1
            self._forms[key] = self._recognised(x, named)
        return self._forms.get(key)

    def _recognised(self, like: Tensor, named: dict[str, Any]) -> _Form | None:
        from bidroute.kernels.cpu.int8_block import Int8Block

        if (found := self._trace(like, named, _SAMPLES, _TOKENS)) is None:
            return None
        trace, x, bias, out = found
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
        after = tuple(rest) if type(out) is tuple else None
        return _Form(self._kernel[1], after, trace.steps, _TOKENS)

    def _extends(self, form: _Form, like: Tensor, named: dict[str, Any], tokens: int) -> bool:
        """Whether the block takes the same steps for so many `tokens`. A window would not."""
        found = self._trace(like, named, 1, tokens, dry=True)
        if found and (found[0].steps, found[0].attended) == (form.steps, [tokens] * 3):
            form.longest = tokens
            return True
        self._altered = True
        return False

    def _trace(
        self, like: Tensor, named: dict[str, Any], samples: int, tokens: int, dry: bool = False
    ) -> tuple[BlockTrace, Tensor, Tensor | None, Any] | None:
        """The trace of a made-up call, with its tokens, its bias and its output."""
        made_up = noise()
        x, bias = made_up(samples, tokens, like.shape[2]).to(like.dtype), None
        if name := _mask_name(named):
            named = named | {name: (bias := made_up(samples, 1, 1, tokens).to(like.dtype))}
        others = unwatched([self._module, *self._parts])
        unread = [t for t in (*named.values(), *others) if isinstance(t, Tensor) and t is not bias]
        trace, forward = BlockTrace(unread, bias, dry), type(self._module).forward

        def run() -> Any:
            with own_precision(), trace:
                return call_theirs(forward, self._module, x, **named)

        with Rejection() as rejection:  # In a context of its own, it adds nothing to the output.
            out = contextvars.Context().run(run)
        usable = not rejection and trace.plain and self._attributes.holds
        return (trace, x, bias, out) if usable else None


def looked_into(hooks: list[Mapping[int, Any]]) -> bool:
    """Whether one of a block's `hooks` must run. transformers' own only wait for attention maps."""
    return any(hooks) and any(
        not (getattr(hook, "__module__", None) or "").startswith("transformers.")
        for table in hooks
        for hook in table.values()
    )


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


def layout_of(mask: Any, samples: int, length: int) -> tuple[Any, Tensor | None] | None:
    """The samples' edges, and a bias for each token. None if the mask says more than that."""
    if isinstance(mask, PackedMask):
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
