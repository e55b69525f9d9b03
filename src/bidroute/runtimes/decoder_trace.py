"""Finds out whether a block of transformers is the usual one of a language model.

A stand-in for the block, in float32 and with a trivial MLP, runs on made-up tokens and a made-up
cache. It may use only plain operators, and `kernels.decoder` must give what it gave at each stage.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import mismatch
from bidroute.kernels.block import affine
from bidroute.kernels.decoder import DecoderCall, DecoderWeights, Norm, adding, projected, reference
from bidroute.runtimes.block_trace import ATTENTION, LAYOUTS
from bidroute.runtimes.runtime import has_own_weight
from bidroute.runtimes.stand_ins import Trace, Twins, noise, stock_children, unwatched

TOKENS, TABLES, MASK, CACHE = "hidden_states", "position_embeddings", "attention_mask", "cache"
# None of these has a threshold, which a few tokens might stay below.
_PLAIN = LAYOUTS | {
    *("__getitem__", "unsqueeze", "expand", "cat", "float", "type_as"),
    *("add", "mul", "neg", "pow", "mean", "rsqrt", "rms_norm", "linear", ATTENTION),
}
_SAMPLES, _NEW, _PAST = 2, 3, 4
_SMALL = 0.01  # The tokens are small, so that what the block adds to them shows.


class Parts(NamedTuple):
    """What the usual block is made of."""

    attention: nn.Module
    linears: list[nn.Module]  # for queries, keys, values and the output
    norms: list[nn.Module]  # as in `DecoderWeights`
    mlp: nn.Module

    @classmethod
    def of(cls, block: nn.Module) -> Parts | None:
        """Those of `block`, if it has the right kinds of modules."""
        if not type(block).__module__.startswith("transformers."):
            return None
        norms, others = _sorted_out(block)
        for attention, mlp in (others, others[::-1]) if len(others) == len(norms) == 2 else ():
            inner, linears = _sorted_out(attention)
            plain = all(has_own_weight(each, nn.Linear) for each in linears)
            if plain and len(linears) == 4 and len(inner) in (0, 2):
                return cls(attention, linears, norms + inner, mlp)
        return None


class Form(NamedTuple):
    """What a block does with one set of arguments."""

    weights: DecoderWeights
    layer: int | None  # its number in the cache
    forwarded: list[str] | None  # the arguments that the cache gets too, if it gets any


def recognise(block: nn.Module, parts: Parts, named: dict[str, Any]) -> Form | None:
    """The form of `block` for calls with arguments like these, if it is the usual one."""
    if not _attends_in_torch(parts.attention):
        return None
    twins = Twins([block, parts.attention, *parts.linears, *parts.norms], {parts.mlp: _mlp})
    made_up = noise()
    tokens, past = min(named[TOKENS].shape[1], _NEW), 0 if named.get(CACHE) is None else _PAST
    own: dict[str, Any] = {TOKENS: _SMALL * made_up(_SAMPLES, tokens, named[TOKENS].shape[2])}
    if named.get(TABLES):
        own[TABLES] = tuple(made_up(_SAMPLES, tokens, t.shape[2]) for t in named[TABLES])
    if named.get(MASK) is not None:
        own[MASK] = made_up(_SAMPLES, 1, tokens, past + tokens) > -0.5
        own[MASK][..., 0] = True
    cache = _Cache(made_up)
    if past:
        own[CACHE] = cache
    others = [value for name, value in named.items() if name not in own]
    given, twin = named | own, twins[block]
    with Trace(_PLAIN, unwatched(twins) + others) as trace:
        y = call_theirs(twin.forward, **given)
    if not trace.plain or len(trace.attentions) != 1 or len(cache.calls) != bool(past):
        return None

    ((q, k, scale),) = trace.attentions
    *firsts, out = (affine(twins[m].weight, twins[m].bias) for m in parts.linears)
    size, inner = q.shape[-1], len(firsts[0][0])
    if len(firsts[1][0]) != len(firsts[2][0]) or inner % len(firsts[1][0]) or inner % size:
        return None
    norms = tuple(_norm(twins[each]) for each in parts.norms)
    widths = [own[TOKENS].shape[2]] * 2 + [inner, len(firsts[1][0])]
    if any(width % len(norm[0]) for width, norm in zip(widths, norms, strict=False)):
        return None
    name = next(name for name, child in block.named_children() if child is parts.mlp)
    vars(twin)[name] = lambda x: _mlp(x) + 1
    branch = float((call_theirs(twin.forward, **given) - y).mean())
    vars(twin)[name] = lambda x: (_mlp(x), None)
    with Rejection():  # If it takes a tuple too, its own MLP may give one.
        call_theirs(twin.forward, **given)
        return None

    weight, bias = map(torch.cat, zip(*firsts, strict=True))
    call = DecoderCall(
        own[TOKENS],
        own.get(TABLES),
        own.get(MASK),
        cache.joined if past else None,
        partial(adding, _mlp),
    )
    turned = call.tables[0].shape[2] if call.tables else 0
    for rotates in (True, False) if 0 < turned <= size and turned % 2 == 0 else (False,):
        weights = DecoderWeights(
            (weight, bias), out, norms, inner // size, size, scale, branch, rotates
        )
        queries, keys, values = projected(weights, call)
        stages = [(queries.flatten(), q.flatten())]
        if past:
            stages += zip((keys, values), cache.calls[0][0], strict=False)
            keys, _ = cache.joined(keys, values)
        stages.append((keys[:, :, : k.shape[2]], k[:, :: max(k.shape[1] // keys.shape[1], 1)]))
        if type(y) is Tensor and all(mismatch(*each) < 1 for each in stages):
            return cache.form(weights, named) if mismatch(reference(weights, call), y) < 1 else None
    return None


class _Cache:
    """Has made-up earlier tokens, and nothing of a cache but `update`."""

    def __init__(self, made_up: Callable[..., Tensor]) -> None:
        self._noise = made_up(2, _SAMPLES, 1, _PAST, 1)
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.calls.append((args, kwargs))
        return call_theirs(self.joined, *args[:2])

    def joined(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (
            torch.cat([t[:, :, :1] * self._noise[n], t], 2) for n, t in enumerate((keys, values))
        )
        return first, second

    def form(self, weights: DecoderWeights, named: dict[str, Any]) -> Form | None:
        """None unless it got only the block's number, and some arguments of the block."""
        if not self.calls:
            return Form(weights, None, None)
        (_, _, *rest), options = self.calls[0]
        forwarded = options.get("kwargs", {})
        if [*map(type, rest)] != [int] or options.keys() - {"kwargs"}:
            return None
        if any(name not in named or value is not named[name] for name, value in forwarded.items()):
            return None
        return Form(weights, rest[0], list(forwarded) if options else None)


def _attends_in_torch(attention: nn.Module) -> bool:
    """Whether it calls transformers' own function. Another might branch on the length of a text."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config: Any = getattr(attention, "config", None)  # It has no public name for its choice.
    chosen = None if config is None else config._attn_implementation
    return ALL_ATTENTION_FUNCTIONS.get(chosen) is sdpa_attention_forward


def _sorted_out(module: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Its children that may be RMS norms, and the others."""
    norms: list[nn.Module] = []
    others: list[nn.Module] = []
    for child in stock_children(module):
        shapes = [(name, p.ndim) for name, p in child.named_parameters()]
        (norms if shapes == [("weight", 1)] else others).append(child)
    return norms, others


def _mlp(x: Tensor) -> Tensor:
    return _SMALL * x * x


def _norm(module: Any) -> Norm:
    """What its factors and epsilon are if it is an RMS norm, from a large and a small input."""
    ones, small = module.weight.new_ones(1, 1, len(module.weight)), 1e-4
    factors, shrunk = (call_theirs(module.forward, size * ones).flatten() for size in (1e6, small))
    return factors, max(small**2 * (float(factors.norm() / shrunk.norm()) ** 2 - 1), 0)
