"""Weights that accelerate keeps elsewhere. Its hooks bring them in for each call."""

from typing import Any

import torch
from torch import Tensor, nn

from bidroute.checkpoint.records import State, under
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.mlp.stacked import StackedMLP


def stored(model: nn.Module, key: str) -> Tensor:
    """The value of a parameter or buffer of `model`, even if it is offloaded."""
    *path, leaf = key.split(".")
    tensor: Tensor = getattr(model.get_submodule(".".join(path)), leaf)
    if not tensor.is_meta:
        return tensor.detach()
    for depth in range(len(path), -1, -1):
        for hook in _hooks(model.get_submodule(".".join(path[:depth]))):
            value: Tensor = hook.weights_map[".".join([*path[depth:], leaf])]
            return value.to(tensor.dtype)
    raise ValueError(f"{key} is on the meta device, and has no value. Load the weights first.")


def execution_device(model: nn.Module) -> torch.device | None:
    """Where the offloaded modules of `model` run, if it has any."""
    hooks = (hook for module in model.modules() for hook in _hooks(module))
    return next((torch.device(hook.execution_device) for hook in hooks), None)


def offload_stacks(model: nn.Module, device: torch.device, state: State) -> dict[str, Tensor]:
    """Give new layers on the meta device room on `device`, but leave their experts in `state`.

    Returns stand-ins for those entries.
    """
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    left: dict[str, Tensor] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, StackedMLP | MixtureOfExperts) and layer.device.type == "meta":
            inner = "mixture.experts" if isinstance(layer, StackedMLP) else "experts"
            weights = under(state, f"{name}.{inner}.")
            layer.to_empty(device=device)
            hook = AlignDevicesHook(device, True, weights_map=weights, place_submodules=True)
            add_hook_to_module(layer.get_submodule(inner), hook)
            left |= {f"{name}.{inner}.{key}": t.to("meta") for key, t in weights.items()}
    return left


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
