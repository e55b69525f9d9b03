"""One call that turns a model's stacked experts to int8."""

from contextlib import ExitStack

import torch
from torch import nn

from bidroute.experts.int8 import int8_of
from bidroute.experts.stacked import float_weights
from bidroute.layers.int8 import Int8Weights, in_float, prepare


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
