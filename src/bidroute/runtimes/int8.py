"""Puts int8 weights in the place of stacked experts' own."""

from contextlib import ExitStack

import torch
from torch import nn

from bidroute._utils.wrappers import assign
from bidroute.checkpoint.placeholders import reserve
from bidroute.checkpoint.recorded import Recorded
from bidroute.checkpoint.records import Records
from bidroute.experts.int8 import (
    NAME,
    Int8Stacks,
    float_weights,
    in_float,
    int8_of,
    on_the_interface,
    weight_names,
)
from bidroute.routes.mlp.stacked import stack_all


class Int8Weights(Recorded, Int8Stacks):
    """The child `int8` of experts that `quantize_experts` has quantised."""

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        experts = model.get_submodule(name.rpartition(".")[0])
        _prepare(model, experts, undo)
        cls.like(experts).replace_floats(experts, undo)

    @classmethod
    def like(cls, experts: nn.Module) -> Int8Weights:
        """Room for the weights of `experts`."""
        int8, (up, down) = cls(), float_weights(experts)
        int8.make_room(up, down)
        int8._move_record(up.device)
        return int8.train(experts.training)

    def replace_floats(self, experts: nn.Module, undo: ExitStack) -> None:
        """Become the weights of `experts`. Closing `undo` gives them their own back."""
        for name in weight_names(experts):
            assign(experts, name, None, undo)
        if on_the_interface(experts):
            reserve(experts, name, 3, undo)
        experts.add_module(NAME, self)
        undo.callback(delattr, experts, NAME)


def _prepare(model: nn.Module, experts: nn.Module, undo: ExitStack) -> None:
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
        from bidroute.routes.gates.interface import require_kernels  # It needs transformers.

        require_kernels(model, experts, undo)


def quantize_experts[Model: nn.Module](model: Model) -> Model:
    """Store the weights of all stacked experts in `model` as int8, with a scale for each row.

    It takes `FeedForwardExperts`, converted layers and transformers' MoE models. It works in
    place, needs no data, frees the float weights, and returns `model`. Routers, biases and
    activations keep their precision, and the dial holds. The experts' weights can no longer train.
    After an error the model is as it was.

    It refuses experts that are offloaded, sharded, masked or under an unmerged adapter. Gradients
    still reach inputs, routers and biases, and `.to(dtype)` leaves the int8 weights as they are.
    Only the fused CPU kernel reads them directly. Others dequantise them in each call.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> layer = MixtureOfExperts(FeedForwardExperts(64, 32, 8), BiddingRouter(64, 8))
        >>> quantize_experts(layer).experts.int8.up.dtype
        torch.int8
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    with ExitStack() as undo:
        stack_all(model, undo)
        found = {name or type(m).__name__: m for name, m in model.named_modules() if in_float(m)}
        if not found and all(int8_of(module) is None for module in model.modules()):
            raise ValueError(
                f"{type(model).__name__} has no stacked experts. For nn.Linear layers, as in a "
                "token-routed model or a list of experts, use torchao's quantize_."
            )
        for name, experts in found.items():
            _prepare(model, experts, undo)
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
