"""Lets a decoder attend to an encoder's joined tokens, once each.

A token that has lost leaves the encoder as a copy of its carrier. One copy with log(copies) on the
mask gives the same attention, from fewer keys. Copies are found by their values, so this holds for
any tensor, whatever the model has done between its encoder and its decoder.

It applies to inference on a CPU, and not with attention maps, a static cache or `torch.compile`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakIdKeyDictionary

from bidroute._utils.tensors import linear_dtype
from bidroute._utils.wrappers import arguments_of, unwrap_forward, wrap_forward, wrappers_of
from bidroute.routes.tokens.blocks import Block, Convention
from bidroute.routes.tokens.groups import at_hand

_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"  # as transformers names them
_KEY_FEATURES = 16


class _Distinct(NamedTuple):
    tokens: Tensor  # [B, n, D]
    owners: Tensor  # [B, L], which of them each token equals


_KNOWN = WeakIdKeyDictionary()  # by the encoder's output, for the blocks after the first


class ShortMemory:
    """Around the `forward` of one block of a decoder."""

    def __init__(self, module: nn.Module, index: int) -> None:
        self._block, self._index = Block(module, Convention(_MASK, 4)), index

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x, named = self._block.parse(args, kwargs)
        states, mask = named.get(_STATES), named.get(_MASK)
        if type(states) is not Tensor or states.ndim != 3 or torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        shown, plain = self._block.padding(mask, states) or (None, mask is None)
        if not plain or (found := self._find(named, states)) is None:
            return stock(*args, **kwargs)
        distinct, cache = found
        with cache:
            return stock(x, **named | {_STATES: distinct.tokens, _MASK: _bias(distinct, shown)})

    def _find(
        self, named: dict[str, Any], states: Tensor
    ) -> tuple[_Distinct, AbstractContextManager[None]] | None:
        """The tokens to attend to, and the context in which any cache takes just those."""
        learning = self._block.module.training or torch.is_grad_enabled()
        if learning or self._block.gives_attentions(named) or not at_hand(states):
            return None
        caches = (getattr(each, "cross_attention_cache", None) for each in named.values())
        if (cache := next((each for each in caches if each is not None), None)) is None:
            return (found, nullcontext()) if (found := self._distinct(states)) else None
        from bidroute.routes.tokens.short_cache import is_plain, opened, short_layer

        if not cache.get_seq_length(self._index):
            found = self._distinct(states) if is_plain(cache) else None
        elif (layer := short_layer(cache, self._index)) is None:
            found = None
        else:  # The keys are in the cache, so only the tokens' shape counts.
            found = _Distinct(states[:, : layer.short.get_seq_length()], layer.owners)
        return (found, opened(cache, self._index, found.owners)) if found else None

    def _distinct(self, states: Tensor) -> _Distinct | None:
        if self._block.watched:
            return None
        if states not in _KNOWN or not self._index:
            _KNOWN[states] = _distinct(states)
        found: _Distinct | None = _KNOWN[states]
        return found


def may_be_a_decoder(module: nn.Module) -> bool:
    """Whether it is a list of blocks that take an encoder's output and its mask."""
    blocks = list(module) if isinstance(module, nn.ModuleList) else []
    return bool(blocks) and all({_STATES, _MASK} <= {*arguments_of(b.forward)} for b in blocks)


def shorten(decoder: nn.Module) -> None:
    """Put a `ShortMemory` around each of these blocks."""
    unshorten(decoder)
    for index, block in enumerate(decoder.children()):
        wrap_forward(block, ShortMemory(block, index), ExitStack())


def unshorten(decoder: nn.Module) -> None:
    """Undo `shorten`."""
    for block in decoder.children():
        for wrapper in wrappers_of(block):
            if isinstance(wrapper, ShortMemory):
                unwrap_forward(block, wrapper)


def _distinct(states: Tensor) -> _Distinct | None:
    """None if every sample would keep all of its tokens."""
    # Whole numbers add up exactly, so equal tokens get equal keys.
    bits = states[..., :_KEY_FEATURES].float().contiguous().view(torch.int32).long()
    keys = (bits * (torch.arange(bits.shape[2]) * 7_654_321 + 1_000_003)).sum(2)
    owners = torch.stack([each.unique(return_inverse=True)[1] for each in keys])
    if owners.max() + 1 == states.shape[1]:
        return None
    own, rows = torch.arange(states.shape[1]), []
    for sample, owner in zip(states, owners, strict=True):
        rows.append(sample[own.new_zeros(int(owner.max()) + 1).scatter_(0, owner, own)])
        if not torch.equal(rows[-1][owner], sample):
            return None
    return _Distinct(pad_sequence(rows, batch_first=True), owners)


def _bias(distinct: _Distinct, shown: Tensor | None) -> Tensor:
    """[B, 1, 1, n], the log of each token's copies that are `shown` [B, L]."""
    tokens, owners = distinct
    copies = (torch.ones_like(owners) if shown is None else shown).float()
    counts = copies.new_zeros(tokens.shape[:2]).scatter_add_(1, owners, copies)
    logs = counts.log().to(linear_dtype(tokens))
    return logs.clamp_(min=torch.finfo(logs.dtype).min)[:, None, None]
