"""Modules that can say how they were built, and be built again from that."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class Rebuildable(nn.Module):
    """A module whose `options`, with `device` and `dtype`, build it again."""

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build this module again, as JSON can hold them."""
        return {}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def describe(module: nn.Module) -> dict[str, Any]:
    """The name of a module's class, and its options if it has any."""
    options = module.options if isinstance(module, Rebuildable) else {}
    return {"kind": kind_of(module), **options}


def kind_of(module: nn.Module) -> str:
    """The name of a module's class, past any that sharding or a parametrization has derived."""
    made_up = "torch.distributed.", "torch.nn.utils.", "bidroute.parallel."
    return next(c for c in type(module).__mro__ if not c.__module__.startswith(made_up)).__name__


def find(kind: str) -> type[Rebuildable] | None:
    """The one class of this name that is defined and can be rebuilt. Nothing is imported."""
    # A class that a notebook has defined again replaces the earlier one.
    found = {
        (each.__module__, each.__qualname__): each
        for each in _descendants(Rebuildable)
        if each.__name__ == kind
    }
    ours = [each for (module, _), each in found.items() if module.startswith("bidroute.")]
    candidates = ours or list(found.values())
    return candidates[0] if len(candidates) == 1 and _lists_its_options(candidates[0]) else None


def _lists_its_options(kind: type) -> bool:
    """Inherited options say nothing of the arguments of a newer `__init__`."""
    owner = next(each for each in kind.__mro__ if {"__init__", "options"} & vars(each).keys())
    return "options" in vars(owner)


def _descendants(base: type[Rebuildable]) -> Iterator[type[Rebuildable]]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def build(description: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    """The module that `describe` described, for a state to be loaded into."""
    kind: Any = find(description["kind"])
    options = {key: value for key, value in description.items() if key != "kind"}
    if kind.__module__.startswith("bidroute."):  # Drawing large weights can take minutes.
        return kind(**options, device="meta", dtype=dtype).to_empty(device=device)
    with torch.random.fork_rng([]):
        return kind(**options, device=device, dtype=dtype)
