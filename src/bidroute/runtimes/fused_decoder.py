"""Runs the usual block of a language model on `kernels.cpu.int8_decoder`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from bidroute._utils.hooks import hook_tables
from bidroute._utils.passes import unobserved
from bidroute._utils.wrappers import arguments_of, is_patched, wrappers_of
from bidroute.core.key_bias import BIASED
from bidroute.kernels import cpu
from bidroute.kernels.decoder import DecoderCall, DecoderWeights
from bidroute.runtimes.decoder_trace import CACHE, MASK, TABLES, TOKENS, Parts, recognise
from bidroute.runtimes.entrances import Shortcut
from bidroute.runtimes.fused_blocks import MOST_TRACES, looked_into
from bidroute.runtimes.stand_ins import apart
from bidroute.runtimes.watch import Attributes


class _Way(NamedTuple):
    """A `Form`, with a kernel in the place of its weights."""

    kernel: Any
    layer: int | None
    forwarded: list[str] | None


class FusedDecoder:
    """A function of a block's arguments. It gives None for a call that the kernel cannot make.

    The block's cache is called as it always was, and `mlp` is as in a `DecoderCall`.
    """

    def __init__(self, module: nn.Module, parts: Parts, mlp: Callable[..., Tensor]) -> None:
        self._module, self._parts, self._mlp = module, parts, mlp
        inside = [parts.attention, *parts.linears, *parts.norms]
        self._watched, self._weight = [module, *inside], parts.linears[0].get_parameter("weight")
        self._names = list(arguments_of(type(module).forward))[1:]
        self._hooks = hook_tables((None, *inside))
        wrapped = any(not isinstance(w, Shortcut) for m in inside for w in wrappers_of(m))
        self._altered = wrapped or any(map(is_patched, self._watched))
        self._attributes = Attributes(self._watched)
        self._ways: dict[Any, _Way | None] = {}
        self._kernels: dict[Any, Any] = {}
        self._traces = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if self._altered or BIASED.values or torch.is_grad_enabled() or looked_into(self._hooks):
            return None
        named = dict(zip(self._names, args, strict=False)) | kwargs
        if len(named) < len(args) + len(kwargs) or (key := self._key(named)) is None:
            return None
        if not self._attributes.holds:
            self._attributes, self._ways, self._kernels = Attributes(self._watched), {}, {}
        if key not in self._ways and self._traces < MOST_TRACES:
            self._traces += 1
            self._ways[key] = self._way(named)
        if (way := self._ways.get(key)) is None:
            return None
        update = None
        if way.layer is not None:
            rest = None if way.forwarded is None else {name: named[name] for name in way.forwarded}
            update = partial(_update, named[CACHE], way.layer, rest)
        call = DecoderCall(named[TOKENS], named.get(TABLES), named.get(MASK), update, self._mlp)
        return way.kernel(call)  # type: ignore[no-any-return]

    def _key(self, named: dict[str, Any]) -> Any:
        """What the block's code may branch on. None if the kernel cannot read the arguments."""
        x, tables, mask, weight = (
            named.get(TOKENS),
            named.get(TABLES),
            named.get(MASK),
            self._weight,
        )
        if not _readable(x) or x.dtype != weight.dtype or not unobserved():
            return None
        samples, tokens, dim = x.shape
        if dim != weight.shape[1] or not samples or not tokens:
            return None
        if mask is not None and not (type(mask) is Tensor and mask.ndim == 4 and mask.is_cpu):
            return None
        key: list[Any] = [tokens == 1]
        if tables is not None:
            if type(tables) is not tuple or len(tables) != 2 or not all(map(_readable, tables)):
                return None
            count, length, width = shape = tables[0].shape
            if shape != tables[1].shape or count not in (1, samples) or length != tokens:
                return None
            key.append(width)
        for name, value in named.items():
            if value is None or isinstance(value, int | float | str):
                key.append((name, value))
            elif name in (TABLES, CACHE) or isinstance(value, Tensor):
                key.append(name)
            else:
                return None
        return tuple(key)

    def _way(self, named: dict[str, Any]) -> _Way | None:
        form = apart(recognise, self._module, self._parts, named)
        return None if form is None else _Way(self._kernel(form.weights), *form[1:])

    def _kernel(self, weights: DecoderWeights) -> Any:
        """Forms that compute the same share their packed weights."""
        from bidroute.kernels.cpu.int8_decoder import Int8Decoder

        key = weights.size, weights.scale, round(weights.branch, 4), weights.rotates
        if key not in self._kernels:
            self._kernels[key] = Int8Decoder(weights)
        return self._kernels[key]


def _update(cache: Any, layer: int, rest: dict[str, Any] | None, *new: Tensor) -> Any:
    """Call the cache as the block would."""
    return cache.update(*new, layer) if rest is None else cache.update(*new, layer, kwargs=rest)


def _readable(t: Any) -> TypeGuard[Tensor]:
    """Whether it is three dimensions of dense rows in memory."""
    plain = type(t) is Tensor and t.is_cpu and not t.is_nested and t.dtype in cpu.DTYPES
    return plain and t.ndim == 3 and t.stride(2) == 1
