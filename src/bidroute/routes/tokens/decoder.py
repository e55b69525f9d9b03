"""Lets a decoder attend to an encoder's joined tokens, once each.

A token that has lost leaves the encoder as a copy of its carrier. One copy with log(copies) on the
mask gives the same attention, from fewer keys. Copies are found by their values, so this holds for
any tensor, whatever the model has done between its encoder and its decoder.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakIdKeyDictionary

from bidroute._utils.tensors import linear_dtype
from bidroute._utils.wrappers import arguments_of, unwrap_forward, wrap_forward, wrappers_of
from bidroute.core.padding import HIDDEN
from bidroute.routes.tokens.blocks import Block, Convention
from bidroute.routes.tokens.groups import at_hand

_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"  # as transformers names them
_KEY_FEATURES = 16


class _Distinct(NamedTuple):
    tokens: Tensor  # [B, n, D]
    owners: Tensor  # [B, L], which of them each token equals
    bias: Tensor  # [B, 1, 1, n], where no token is hidden


_KNOWN = WeakIdKeyDictionary()  # by the encoder's output, for the steps of a generation


class ShortMemory:
    """Around the `forward` of one block of a decoder."""

    def __init__(self, module: nn.Module, index: int) -> None:
        self._block, self._index = Block(module, Convention("", 0)), index

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x, named = self._block.parse(args, kwargs)
        if short := self._short(named):
            return stock(x, **named | short)
        return stock(*args, **kwargs)

    def _short(self, named: dict[str, Any]) -> dict[str, Tensor] | None:
        states, mask, block = named.get(_STATES), named.get(_MASK), self._block
        if type(states) is not Tensor or states.ndim != 3 or torch.compiler.is_compiling():
            return None
        caches = [each for each in named.values() if hasattr(each, "cross_attention_cache")]
        if any(each.is_compileable for each in caches):
            return None
        # Once a cache has keys, they decide.
        cached = max(
            (c.cross_attention_cache.get_seq_length(self._index) for c in caches), default=0
        )
        if cached == states.shape[1]:
            return None
        if not cached:
            learning = block.module.training or torch.is_grad_enabled()
            if learning or block.watched or block.gives_attentions(named) or not at_hand(states):
                return None
            if mask is not None and not _hides_keys(mask):
                return None
        if states not in _KNOWN or not (cached or self._index):
            _KNOWN[states] = _distinct(states)
        if (found := _KNOWN[states]) is None:
            return None
        bias = found.bias
        if mask is not None:
            shown = _shown(mask[:, 0, 0]).expand_as(found.owners)
            bias = _bias(found.owners, shown, found.tokens)
        return {_STATES: found.tokens, _MASK: bias}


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
    tokens = pad_sequence(rows, batch_first=True)
    return _Distinct(tokens, owners, _bias(owners, torch.ones_like(owners), tokens))


def _bias(owners: Tensor, shown: Tensor, tokens: Tensor) -> Tensor:
    counts = torch.zeros_like(tokens[..., 0], dtype=torch.float32)
    logs = counts.scatter_add_(1, owners, shown.float()).log().to(linear_dtype(tokens))
    return logs.clamp_(min=torch.finfo(logs.dtype).min)[:, None, None]


def _shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask


def _hides_keys(mask: Any) -> bool:
    """Whether a mask only hides some keys from all queries."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or not (mask == mask[:, :1, :1]).all():
        return False
    return mask.dtype == torch.bool or bool(((mask == 0) | (mask <= HIDDEN)).all())
