"""Notices what happens around our layers, where nothing tells a module.

It is one hook on torch's registration of submodules, which `HOOK.remove()` takes off.

- A layer that is put into a transformers model by hand gets a placeholder for a stock weight
  that it replaces, so that a stock loader fails on its checkpoints.
- A converted MLP learns that one of its linear layers is being wrapped, or replaced.
- Once PEFT or a trainer is in use, `bidroute.hf.wrappers` gets its turn.
"""

import sys
from contextlib import ExitStack
from importlib import import_module

from torch import nn

from bidroute._torch import children_of
from bidroute._utils.wrappers import wrappers_of
from bidroute.checkpoint.placeholders import RESERVED, reserve
from bidroute.checkpoint.recorded import Recorded
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routers.base import Router
from bidroute.routes.mlp.layer import SplitMLP
from bidroute.routes.mlp.stacked import StackedMLP
from bidroute.routes.route import AddedLayer

# Whose modules say that one of the wrapped libraries is in use, and what is wrapped in those.
_USERS = "peft.", "sentence_transformers."
_WRAPPED = "peft.tuners.tuners_utils", "transformers.trainer"


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if new is None:
        return
    ours = isinstance(new, Recorded | Router) or type(parent).__module__.startswith(_USERS)
    if ours and any(each in sys.modules for each in _WRAPPED):
        import_module("bidroute.hf.wrappers").wrap()
    if (old := children_of(parent).get(name)) is not None and old is not new:
        _reserve_for(parent, old, new)
        if layer := _converted_mlp_of(old):
            layer.on_replacement(old, new)


def _converted_mlp_of(module: nn.Module) -> SplitMLP | None:
    """The layer whose linear layer this is, or is in PEFT's wrapper."""
    linear = getattr(module, "base_layer", module)
    for wrapper in wrappers_of(linear):
        layer = getattr(getattr(wrapper, "func", wrapper), "__self__", None)
        if isinstance(layer, SplitMLP) and linear in layer.experts.sources:
            return layer
    return None


def _reserve_for(parent: nn.Module, old: nn.Module, new: nn.Module) -> None:
    if not any(type(each).__module__.startswith("transformers") for each in (parent, old)):
        return
    inside = set(new.modules())
    layers = (
        m for m in inside if isinstance(m, MixtureOfExperts) and not isinstance(m, AddedLayer)
    )
    if old in inside or isinstance(new, StackedMLP) or next(layers, None) is None:
        return
    kept = dict(new.named_parameters(remove_duplicate=False))
    gone = [(key, p.ndim) for key, p in old.named_parameters() if p.ndim > 1 and key not in kept]
    # One layer may replace another, which knows what it replaced.
    if (found := vars(old).get(RESERVED, gone[-1] if gone else None)) and RESERVED not in vars(new):
        reserve(new, found[0], found[1], ExitStack())


HOOK = nn.modules.module.register_module_module_registration_hook(_on_registration)
