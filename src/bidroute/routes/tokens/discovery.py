"""Finds the stacks of blocks whose tokens can be joined, by running them."""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.probes import evaluating
from bidroute._utils.tensors import without_autocast
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import with_mask
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.task import is_within
from bidroute.routes.tokens.blocks import Block, Call, Convention
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.ordered import fault, ordered_convention
from bidroute.routes.tokens.prompts import has_cache
from bidroute.routes.tokens.roles import Role, resized
from bidroute.routes.tokens.unordered import SHORT, joins_anywhere, unordered_convention


class Stack(NamedTuple):
    """Blocks that run one after another, on the same tokens."""

    name: str
    blocks: list[nn.Module]
    convention: Convention
    dim: int
    length: int
    roles: list[tuple[Role, ...] | None]  # each block's, since their heads may differ in size


def find_stacks(
    model: nn.Module, run: Callable[[], object], names: Sequence[str] | None
) -> tuple[list[Stack], dict[str, str]]:
    """Return the stacks that `run` goes through and that qualify, and why the others don't."""
    stacks: list[Stack] = []
    left: dict[str, str] = {}
    for name, (blocks, calls) in _chosen(_chains(model, run), names).items():
        if any(name.startswith(f"{outer.name}.") for outer in stacks):
            continue
        if not all(map(_hands_on, calls)):
            if not any(name.startswith(f"{outer}.") for outer in left):
                left[name] = "its blocks don't each take and give [batch, tokens, features]"
            continue
        # What we ask of the blocks is no pass of the model, and draws on none of its state.
        with torch.no_grad(), evaluating(model.modules()), without_autocast(calls[0].x):
            found = contextvars.Context().run(_convention, blocks, calls)
        if isinstance(found, str):
            left[name] = found
        else:
            _, length, dim = Block(blocks[0], found).turn(calls[0].x).shape
            roles = [found.roles and resized(found.roles, call.named) for call in calls]
            stacks.append(Stack(name, blocks, found, dim, length, roles))
    return stacks, left


def _chains(model: nn.Module, run: Callable[[], object]) -> dict[str, Any]:
    """The lists of blocks that ran, with each one's first call."""
    inside = {m for r in model.modules() if isinstance(r, MixtureOfExperts) for m in r.modules()}
    lists = {
        name: list(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and module not in inside
        if 0 < len(set(module)) == len(module)
        if all(child is not None and any(True for _ in child.children()) for child in module)
    }
    calls: dict[nn.Module, Call] = {}

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        x, named = Block(block, Convention("", 0)).parse(args, kwargs)
        if "position_ids" in named and named["position_ids"] is None and getattr(x, "ndim", 0) == 3:
            # transformers hands these down only if the caller gave them, so try with some.
            named["position_ids"] = torch.arange(x.shape[1], device=x.device)[None]
        calls.setdefault(block, Call(x, named, out[0] if isinstance(out, tuple) else out))

    with ExitStack() as hooks:
        for block in {block for blocks in lists.values() for block in blocks}:
            hooks.enter_context(block.register_forward_hook(note, with_kwargs=True))
        run()

    return {
        name: (blocks, [calls[block] for block in blocks])
        for name, blocks in lists.items()
        if all(block in calls for block in blocks)
        if len(set(map(type, blocks))) == 1 or all(_hands_on(calls[block]) for block in blocks)
    }


def _hands_on(call: Call) -> bool:
    ends = call.x, call.y
    sequences = all(isinstance(t, Tensor) and t.ndim == 3 and t.is_floating_point() for t in ends)
    return sequences and call.x.shape == call.y.shape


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


def _convention(modules: list[nn.Module], calls: list[Call]) -> Convention | str:
    """How these blocks take joined tokens, or why they don't."""
    routed = [m for module in modules for m in module.modules() if isinstance(m, RoutedLayer)]
    if any(isinstance(layer, TokenAuction) for layer in routed):
        return "its tokens bid already"
    if has_cache(calls[0].named):
        return "its blocks fill a cache. If only the last token is read, pass use_cache=False"
    if any(after.x is not before.y for before, after in pairwise(calls)):
        return "the model changes the tokens between its blocks"
    return with_mask(routed, None, _common_convention, modules, calls)


def _common_convention(modules: list[nn.Module], calls: list[Call]) -> Convention | str:
    """The first block's, if it holds for all."""

    def for_all(convention: Convention) -> Convention | str:
        pairs = zip(modules, calls, strict=True)
        refusals = (_refusal(Block(module, convention), call) for module, call in pairs)
        return next(filter(None, refusals), convention)

    first = unordered_convention(modules[0], calls[0])
    if isinstance(unordered := first and for_all(first), Convention):
        return unordered
    ordered = ordered_convention(modules[0], calls[0])
    return (unordered or ordered) if isinstance(ordered, str) else for_all(ordered)


def _refusal(block: Block, call: Call) -> str | None:
    x, mask = block.turn(call.x), call.named.get(block.convention.mask)
    if mask is not None and not (block.padding(mask, x) or (None, False))[1]:
        return "its attention mask does more than hide padding"
    if obstacle := block.obstacle(call.named, x):
        return f"its blocks are called with {obstacle}"
    if block.convention.roles is not None:
        return fault(block, call, 1)
    if not joins_anywhere(block, call, 1, max(x.shape[1], SHORT)):
        return "one of its blocks works out for itself where a token stands"
    return None
