"""Weights that accelerate keeps elsewhere. Its hooks bring them in for each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bidroute.moe.mixture import MixtureOfExperts

Weights = Callable[[], dict[str, Tensor]]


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


def offload(layer: nn.Module, device: torch.device, weights: Weights) -> None:
    """Give a `layer` on the meta device room on `device`, but for its experts' `weights`."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    mixture = next(m for m in layer.modules() if isinstance(m, MixtureOfExperts))
    layer.to_empty(device=device)
    hook = AlignDevicesHook(device, True, weights_map=_OnDemand(weights), place_submodules=True)
    add_hook_to_module(mixture.experts, hook)


class _OnDemand:
    """Makes all `weights` when one is asked for, and keeps each only until it is taken."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._ready: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._ready:
            self._ready = self._weights()
        return self._ready.pop(name)


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
