"""Recognises a block that knows where a token stands only from its arguments.

Such a block must give, for some tokens with their own entries of each argument, what it gives them
while all others are hidden. Copies of a token must count as log(copies) on its mask.
"""

import math
import warnings
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import InputError, Rejection
from bidroute._utils.tensors import error, mismatch
from bidroute._utils.wrappers import parts_of
from bidroute.routes.tokens.blocks import Block, Call, Convention
from bidroute.routes.tokens.roles import Places, Role, possible_roles

_MOST_TRIES, _KEPT, _COPIES = 24, 24, 12
# What can be wrong with a guess, from the first check to the last.
_REJECTED = "its blocks take no mask that is added to the attention scores"
_STATEFUL = "its blocks cannot run alone"
_UNSUITED = "its blocks reject arguments that are cut to some of the tokens"
_POSITIONAL = "its blocks work out for themselves where a token stands, or mix tokens past the mask"
_UNHEEDED = "its blocks don't add their mask to the attention scores"
_FAULTS = _REJECTED, _STATEFUL, _UNSUITED, _POSITIONAL, _UNHEEDED


def ordered_convention(module: nn.Module, call: Call) -> Convention | str:
    """Try each argument as the mask, and each role that the others' shapes allow."""
    for name, value in call.named.items():
        plain = (isinstance(each, Tensor | int | float | str | None) for each in parts_of(value))
        if not all(plain):
            return f"its blocks are called with {name}, a {type(value).__name__}"
    names = dict.fromkeys([*Block(module, Convention("", 0)).names[1:], *call.named])
    faults = [_REJECTED]
    # A position bias is added too, and would pass. But only the mask says what is padding.
    for mask in (name for name in names if "mask" in name):
        for convention in islice(_guesses(mask, call), _MOST_TRIES):
            convention = _with_order(module, convention, call)
            if (found := fault(Block(module, convention), call, 2)) is None:
                return convention
            faults.append(found)
    return max(faults, key=lambda each: _FAULTS.index(each) if each in _FAULTS else len(_FAULTS))


def _guesses(mask: str, call: Call) -> Iterator[Convention]:
    tensors = {
        (name, part): t
        for name, value in call.named.items()
        for part, t in enumerate(parts_of(value))
        if name != mask and isinstance(t, Tensor) and t.ndim
    }
    given = (n for n, value in call.named.items() if value is not None and value is not False)
    harmless = tuple(n for n in given if n != mask and (n, 0) not in tensors)
    options = {key: list(possible_roles(*key, t, *call.x.shape[:2])) for key, t in tensors.items()}
    # Tensors of one shape, as cos and sin, have one role.
    counts = {tensors[key].shape: range(len(own)) for key, own in options.items()}
    for picks in sorted(islice(product(*counts.values()), 1000), key=sum):
        pick = dict(zip(counts, picks, strict=True))
        roles: tuple[Role, ...] = tuple(own[pick[tensors[k].shape]] for k, own in options.items())
        yield Convention(mask, 4, harmless=harmless, roles=roles)


def _with_order(module: nn.Module, convention: Convention, call: Call) -> Convention:
    """`convention`, with whether tokens see their future, and what a boolean mask means."""
    block, length = Block(module, convention), call.x.shape[1]
    changed = call.x.clone()
    changed[:, length // 2 :] = changed[:, length // 2 :].flip(2)

    def past(x: Tensor, mask: Any) -> Tensor:
        return block.run_as_called(x, call.named | {convention.mask: mask})[0][:, : length // 2]

    def causal(mask: Any) -> bool:
        with Rejection(), warnings.catch_warnings(action="ignore"):
            return error(past(changed, mask), past(call.x, mask)) < 1e-5
        return False

    without = causal(None)
    true_is_real, own = True, call.named.get(convention.mask)
    with Rejection(), warnings.catch_warnings(action="ignore"):
        future = call.x.new_ones(len(call.x), 1, length, length, dtype=torch.bool).triu(1)
        additive = future * call.x.new_tensor(torch.finfo(call.x.dtype).min)
        true_is_real = mismatch(past(call.x, future), past(call.x, additive)) >= 1
    convention = convention._replace(true_is_real=true_is_real)
    # Padding hides the second half of a short sample, so a mask is read instead of tried.
    one_way = False
    if isinstance(own, Tensor) and Block(module, convention).padding(own, call.x):
        one_way = not Block(module, convention).padding(own, call.x)[1]  # type: ignore[index]
    return convention._replace(causal=without or one_way, causal_without_mask=without)


def fault(block: Block, call: Call, samples: int) -> str | None:
    """Why the block's convention doesn't hold for this call, tried on so many `samples` at once."""
    block.folds_bias = False  # That is exact, but a batch with padding will need the mask.
    x, mask = call.x, call.named.get(block.convention.mask)
    real = x.new_ones(x.shape[:2], dtype=torch.bool)
    if mask is not None:
        if (padding := block.padding(mask, x)) is None:
            return _REJECTED
        real = padding[0]
    row, first = int(real.sum(1).argmax()), block.convention.skipped
    own, draw = real[row].nonzero()[:, 0], torch.Generator().manual_seed(0)
    if len(own) < first + 5:
        return _REJECTED if first else "its first batch has no sample of five tokens"
    later, count = own[first + 3 :], min((len(own) - first - 2) // 2, _KEPT)
    orders = (torch.randperm(len(later), generator=draw, device="cpu") for _ in range(samples))
    kept = torch.stack([torch.cat([own[: first + 3], later[o[:count].sort()[0]]]) for o in orders])
    rows = kept.new_full((samples,), row)
    extras: list[bool] = []

    def run(tokens: Tensor, bias: Tensor) -> Tensor:
        named = block.placed(call.named, Places(rows[: len(tokens)], tokens, len(x)), x)
        y, out = block.run(x[row, tokens], bias, named)
        if y.shape[:2] != tokens.shape:
            raise InputError("An argument has broadcast the tokens to another shape.")
        extras.extend(each is not None for each in parts_of(out)[1:])
        return y

    lowest, level = torch.finfo(x.dtype).min, x.new_zeros(kept.shape)
    every = torch.arange(x.shape[1], device=x.device).expand(samples, -1)
    stage = _STATEFUL
    with Rejection(), warnings.catch_warnings(action="ignore"):
        stock = block.run_as_called(x, call.named)[0][row, own]
        stage = _REJECTED
        whole = run(every[:1], x.new_zeros(1, x.shape[1]).masked_fill(~real[row], lowest))
        if mismatch(whole[0, own], stock) >= 1:
            return stage
        stage = _UNSUITED
        hidden = run(every, x.new_full(every.shape, lowest).scatter(1, kept, 0))
        alone = run(kept, level)
        if mismatch(alone, hidden.gather(1, kept[..., None].expand_as(alone))) >= 1:
            return _POSITIONAL
        at, weighted = first + 1, level.clone()
        weighted[:, at] = math.log(_COPIES)
        copies = kept[:, at, None].expand(-1, _COPIES - 1)
        repeated = torch.cat([kept[:, :at], copies, kept[:, at:]], 1)
        expected = run(repeated, x.new_zeros(repeated.shape))[:, at + _COPIES - 1 :]
        right, wrong = run(kept, weighted)[:, at:], alone[:, at:]
        heeded = error(wrong, expected) > max(3 * error(right, expected), 1e-6)
        if not heeded or mismatch(right, expected) >= 1:
            return _UNHEEDED
        return "its blocks hand on more than tokens" if any(extras) else None
    return stage
