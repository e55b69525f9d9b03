"""Puts int8 weights in the place of the experts' own, and says where a quantiser has not."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from bidroute._utils import quantizers
from bidroute._utils.probes import modules_in
from bidroute._utils.threads import PerThread
from bidroute.checkpoint.records import Added
from bidroute.experts import FeedForwardExperts
from bidroute.experts.int8 import (
    NAME,
    Int8Stacks,
    float_weights,
    int8_of,
    on_the_interface,
    weight_names,
)

_warned: WeakSet[nn.Module] = WeakSet()
_running: PerThread[object] = PerThread()


class Int8Weights(Added, Int8Stacks):
    """The child `int8` of experts that `quantize_experts` has quantised.

    Unlike other added modules it replaces stock weights, so its model has no stock form.
    """

    @classmethod
    def install(cls, model: nn.Module, name: str, record: dict[str, Any], undo: ExitStack) -> None:
        experts = model.get_submodule(name.rpartition(".")[0])
        prepare(model, experts, undo)
        cls.like(experts).replace_floats(experts, undo)

    @classmethod
    def like(cls, experts: nn.Module) -> Int8Weights:
        """Room for the weights of `experts`."""
        int8, (up, down) = cls(), float_weights(experts)
        int8.make_room(up, down)
        int8.move_record(up.device)
        return int8.train(experts.training)

    def replace_floats(self, experts: nn.Module, undo: ExitStack) -> None:
        """Become the weights of `experts`. Closing `undo` gives them their own back."""
        for name in weight_names(experts):
            undo.callback(setattr, experts, name, getattr(experts, name))
            setattr(experts, name, None)
        experts.add_module(NAME, self)
        undo.callback(delattr, experts, NAME)

    def record(self) -> dict[str, Any]:
        return {}


def in_float(module: nn.Module) -> bool:
    """Whether `module` is stacked MLP experts, ours or transformers', that aren't int8 yet."""
    stacked = isinstance(module, FeedForwardExperts) or on_the_interface(module)
    return stacked and int8_of(module) is None


def prepare(model: nn.Module, experts: nn.Module, undo: ExitStack) -> None:
    """Get the `experts` of `model` ready to run on int8 weights, or raise if they can't."""
    for name in weight_names(experts):
        weight = dict(experts.named_parameters(recurse=False)).get(name)
        if type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point():
            raise ValueError(
                f"int8 experts are made from plain float weights, and {name} of "
                f"{type(experts).__name__} is offloaded, sharded, masked or quantised. Load it "
                "whole, without a device_map, and bake any mask in."
            )
    if on_the_interface(experts):
        import_module("bidroute.routes.gates.interface").require_kernels(model, experts, undo)


def warn_of_float_experts(model: nn.Module) -> None:
    """Warn, once, if other layers of `model` are quantised and experts that could be are not."""
    modules = modules_in(model)
    left = {
        module
        for module in filter(in_float, modules)
        if not on_the_interface(module) or vars(module).get("bidroute_activation")
    }
    if any(module not in _warned for module in left) and any(map(quantizers.changed, modules)):
        _warned.update(left)
        warnings.warn(
            f"This {type(model).__name__} has quantised layers, but its stacked experts are still "
            "in float, since quantisers only see nn.Linear. Call bidroute.quantize_experts(model) "
            "too. If you call it first, this warning goes away.",
            stacklevel=3,
        )


def after_quantizer(quantize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run another library's `quantize`, and warn of the experts that it has passed by."""
    result = _running.during(quantize, partial(quantize, *args, **kwargs))
    if not _running.values:  # torchao's calls itself for each child.
        model = args[0] if args else kwargs["model"]
        warn_of_float_experts(result if isinstance(result, nn.Module) else model)
    return result


def quantize_experts[Model: nn.Module](model: Model) -> Model:
    """Store the weights of all stacked experts in `model` as int8, with a scale for each row.

    It takes `FeedForwardExperts`, converted layers and transformers' MoE models. It works in
    place, needs no data, frees the float weights, and returns `model`. Routers, biases and
    activations keep their precision, and the dial holds. The experts' weights can no longer train.
    After an error the model is as it was.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> layer = MixtureOfExperts(FeedForwardExperts(64, 32, 8), BiddingRouter(64, 8))
        >>> quantize_experts(layer).experts.int8.up.dtype
        torch.int8
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    found = {name or type(m).__name__: m for name, m in model.named_modules() if in_float(m)}
    if not found and all(int8_of(module) is None for module in model.modules()):
        raise ValueError(
            f"{type(model).__name__} has no stacked experts. For nn.Linear layers, as in a "
            "token-routed model or a list of experts, use torchao's quantize_."
        )
    with ExitStack() as undo:
        for name, experts in found.items():
            prepare(model, experts, undo)
            _check(name, experts)
        undo.pop_all()
    for experts in found.values():  # With nothing to undo, each layer's floats go at once.
        int8 = Int8Weights.like(experts)
        int8.fill(*float_weights(experts))
        int8.replace_floats(experts, ExitStack())
    return model


@torch.no_grad()
def _check(name: str, experts: nn.Module) -> None:
    if name.endswith("base_layer"):
        raise ValueError(f"{name} has an adapter on its weights. Call merge_and_unload first.")
    ends = (end for weight in float_weights(experts) for end in (weight.amin(), weight.amax()))
    if not all(end.float().isfinite() for end in ends):
        raise ValueError(f"{name} has infinite or NaN weights. Load a sound checkpoint first.")
