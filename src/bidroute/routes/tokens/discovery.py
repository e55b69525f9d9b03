"""Finds the stacks of blocks whose tokens can be joined, by running them.

A block qualifies if a repeated token gives what one copy with log(copies) on its attention mask
gives, wherever the tokens stand. That finds the mask's argument too, and rules out causal, windowed
and position-biased blocks.
"""

import contextvars
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.probes import evaluating
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import error, mismatch, without_autocast
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import with_mask
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.task import is_within
from bidroute.routes.tokens.blocks import Block, Convention
from bidroute.routes.tokens.layer import TokenAuction

_SHORT = 24
_ORDERED = (
    "its blocks take no additive mask, or depend on where a token stands, as causal, windowed and "
    "rotary attention do"
)


class Stack(NamedTuple):
    """Blocks that run one after another, on the same tokens."""

    name: str
    blocks: list[nn.Module]
    convention: Convention
    dim: int
    length: int


class _Call(NamedTuple):
    x: Any
    named: dict[str, Any]
    y: Any


def find_stacks(
    model: nn.Module, run: Callable[[], object], names: Sequence[str] | None
) -> tuple[list[Stack], dict[str, str]]:
    """Return the stacks that `run` goes through and that qualify, and why the others don't."""
    stacks: list[Stack] = []
    left = {}
    for name, (blocks, calls) in _chosen(_chains(model, run), names).items():
        if any(name.startswith(f"{outer.name}.") for outer in stacks):
            continue
        # What we ask of the blocks is no pass of the model, and draws on none of its state.
        with torch.no_grad(), evaluating(model.modules()), without_autocast(calls[0].x):
            found = contextvars.Context().run(_convention, blocks, calls)
        if isinstance(found, str):
            left[name] = found
        else:
            _, length, dim = Block(blocks[0], found).turn(calls[0].x).shape
            stacks.append(Stack(name, blocks, found, dim, length))
    return stacks, left


def _chains(model: nn.Module, run: Callable[[], object]) -> dict[str, Any]:
    """The lists of like modules that hand sequences of one shape on, with each one's first call."""
    inside = {m for r in model.modules() if isinstance(r, MixtureOfExperts) for m in r.modules()}
    lists = {
        name: list(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and module not in inside
        if len({type(child) for child in module}) == 1 and len(set(module)) == len(module)
        if next(module[0].children(), None) is not None
    }
    calls: dict[nn.Module, _Call] = {}

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        x, named = Block(block, Convention("", 0)).parse(args, kwargs)
        if "position_ids" in named and named["position_ids"] is None and getattr(x, "ndim", 0) == 3:
            # transformers hands these down only if the caller gave them, so try with some.
            named["position_ids"] = torch.arange(x.shape[1], device=x.device)[None]
        calls.setdefault(block, _Call(x, named, out[0] if isinstance(out, tuple) else out))

    with ExitStack() as hooks:
        for block in {block for blocks in lists.values() for block in blocks}:
            hooks.enter_context(block.register_forward_hook(note, with_kwargs=True))
        run()

    def hands_on(call: _Call | None) -> bool:
        ends = (call.x, call.y) if call else (None,)
        sequences = all(
            isinstance(t, Tensor) and t.ndim == 3 and t.is_floating_point() for t in ends
        )
        return call is not None and sequences and call.x.shape == call.y.shape

    return {
        name: (blocks, [calls[block] for block in blocks])
        for name, blocks in lists.items()
        if all(hands_on(calls.get(block)) for block in blocks)
    }


def _chosen(chains: dict[str, Any], names: Sequence[str] | None) -> dict[str, Any]:
    if names is None:
        return chains
    named = set()
    for name in [names] if isinstance(names, str) else names:
        within = {chain for chain in chains if is_within(chain, name)}
        if not within:
            raise ValueError(
                f"layers names {name!r}, and no whole stack of blocks that ran is in it. They are: "
                f"{', '.join(chains) or 'none'}"
            )
        named |= within
    return {name: chain for name, chain in chains.items() if name in named}


def _convention(modules: list[nn.Module], calls: list[_Call]) -> Convention | str:
    """How these blocks take joined tokens, or why they don't."""
    routed = [m for module in modules for m in module.modules() if isinstance(m, RoutedLayer)]
    if any(isinstance(layer, TokenAuction) for layer in routed):
        return "its tokens bid already"
    if any(after.x is not before.y for before, after in pairwise(calls)):
        return "the model changes the tokens between its blocks"
    convention = with_mask(routed, None, _search, modules[0], calls[0])
    if convention is None:
        return _ORDERED
    for module, call in zip(modules, calls, strict=True):
        block, mask = Block(module, convention), call.named.get(convention.mask)
        x = block.turn(call.x)
        if mask is not None and not (block.padding(mask, x) or (None, False))[1]:
            return "its attention mask does more than hide padding"
        if obstacle := block.obstacle(call.named):
            return f"its blocks are called with {obstacle}"
        if not with_mask(routed, None, _joins, block, call, 1, max(x.shape[1], _SHORT)):
            return _ORDERED
    return convention


def _search(module: nn.Module, call: _Call) -> Convention | None:
    """Try each argument as the mask, in each shape and layout."""
    given = [name for name, value in call.named.items() if value is not None and value is not False]
    names = dict.fromkeys([*Block(module, Convention("", 0)).names[1:], *call.named])
    for mask, dims, length_first in product(names, (4, 2), (False, True)):
        harmless = tuple(name for name in given if name != mask)
        convention = Convention(mask, dims, length_first, harmless=harmless)
        if _joins(block := Block(module, convention), call, 2, _SHORT):
            return convention._replace(true_is_real=not _true_hides(block, call))
    return None


def _tokens(call: _Call, samples: int, length: int) -> Tensor:
    rows: Tensor = call.x.flatten(0, 1)
    return rows[
        torch.arange(samples * length, device=rows.device).view(samples, -1) * 7 % len(rows)
    ]


def _joins(block: Block, call: _Call, samples: int, length: int) -> bool:
    """Whether copies of a token act as one heavier token, in any order and beside a hidden one."""
    copies = length // 2
    x = _tokens(call, samples, length - copies + 2)
    distinct = x[:, 1:]
    repeated = torch.cat([distinct, distinct[:, -1:].expand(-1, copies - 1, -1)], 1)
    order = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    hidden = x.new_zeros(x.shape[:2])
    hidden[:, 0] = torch.finfo(x.dtype).min
    weighted = hidden.clone()
    weighted[:, -1] = math.log(copies)

    def shuffled(bias: Tensor) -> Tensor:
        y, _ = block.run(x[:, order], bias[:, order], call.named)
        return y[:, order.argsort()][:, 1:]

    # A block may reject an argument that is not its mask, or warn of it.
    with Rejection() as rejection, warnings.catch_warnings(action="ignore"):
        expected, out = block.run(repeated, None, {})
        # With no mask, a switch such as is_causal may count that a mask overrides.
        as_called, _ = block.run(repeated, None, call.named)
        right, wrong = shuffled(weighted), shuffled(hidden)
    if rejection:
        return False
    if isinstance(out, tuple) and any(extra is not None for extra in out[1:]):
        return False
    if mismatch(as_called, expected) >= 1:
        return False
    expected = expected[:, : distinct.shape[1]]
    # Across the wrong dimension, or within the rounding of 16 bits, an ignored mask would pass.
    heeded = error(wrong, expected) > max(3 * error(right, expected), 1e-6)
    return heeded and mismatch(right, expected) < 1


def _true_hides(block: Block, call: _Call) -> bool:
    """Whether true in a boolean mask hides a token. In torch's attention kernel it shows one."""
    x = _tokens(call, 2, _SHORT)
    marked = (torch.arange(_SHORT, device=x.device) >= 2).expand(2, -1)
    with Rejection() as rejection:
        actual, expected = block.run(x, marked, call.named)[0], block.run(x[:, :2], None, {})[0]
        shown = block.run(x[:, 2:], None, {})[0]
    if rejection:  # It takes no boolean mask, so it will be given none.
        return False
    return mismatch(actual[:, :2], expected) < min(1, mismatch(actual[:, 2:], shown))
