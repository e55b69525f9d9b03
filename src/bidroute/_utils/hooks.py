"""Finds out whether a user's code is looking inside a module."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from bidroute._torch import backward_hooks_of, hooks_of

# Their hooks move weights, count FLOPs or collect outputs, and suit any shape. transformers leaves
# its own on a model for good, after one call that asks for hidden states.
_HOUSEKEEPERS = "torch.", "transformers.", "bidroute."


def watched(before: Iterable[nn.Module], after: Iterable[nn.Module]) -> bool:
    """Whether a user's hook runs `before` any of those modules, or `after` any of these."""
    for modules, side in (before, True), (after, False):
        for module in (None, *modules):
            if (hooks := hooks_of(module, before=side)) and any(map(_is_users, hooks.values())):
                return True
    return False


def unhooked(*modules: Any) -> bool:
    """Whether calling these modules would run their classes' `forward`, and nothing else."""
    if hooks_of(None, before=True) or hooks_of(None, before=False):
        return False
    for each in modules:
        if hooks_of(each, before=True) or hooks_of(each, before=False) or "forward" in vars(each):
            return False
    return True


def hook_tables(modules: Iterable[nn.Module | None]) -> list[Any]:
    """The live tables of their forward hooks, before and after. None stands for all modules."""
    return [hooks_of(m, before=side) for m in modules for side in (True, False)]


def watched_in_backward(modules: Iterable[nn.Module]) -> bool:
    """Whether a user's hook gets the gradients of any of these modules."""
    return any(_is_users(hook) for module in modules for hook in backward_hooks_of(module))


@contextmanager
def muted(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Have the user's forward hooks on these modules do nothing, in any thread, within `with`."""
    tables = hook_tables(modules)
    found = [
        (hooks, key, hook) for hooks in tables for key, hook in hooks.items() if _is_users(hook)
    ]
    try:
        for hooks, key, _ in found:
            hooks[key] = lambda *_: None  # in its place, which keeps their order
        yield
    finally:
        for hooks, key, hook in found:
            if key in hooks:
                hooks[key] = hook


def _is_users(hook: object) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return not (getattr(hook, "__module__", None) or "").startswith(_HOUSEKEEPERS)
