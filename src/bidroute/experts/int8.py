"""Where stacked MLP experts, ours or transformers', keep their weights: in float, or in int8."""

import warnings
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute._utils import quantizers
from bidroute._utils.probes import modules_in
from bidroute.kernels import Parameters

# What experts call the child that holds them.
NAME = "int8"
_LARGEST = 127


class Int8Stacks(nn.Module):
    """The up and the down projections of stacked experts. They are buffers, since none can train.

    Attributes:
        up: int8 [experts, outputs, inputs], as is `down`.
        up_scale: float32 [experts, outputs], as is `down_scale`. It multiplies each row.
    """

    up: Tensor
    down: Tensor
    up_scale: Tensor
    down_scale: Tensor

    def make_room(self, up: Tensor, down: Tensor) -> None:
        """Allocate the buffers for weights like these."""
        for name, like in ("up", up), ("down", down):
            with torch.inference_mode(False):  # Backward may have to save them.
                rows = torch.empty(like.shape, dtype=torch.int8, device=like.device)
                self.register_buffer(name, rows)
                self.register_buffer(
                    f"{name}_scale", rows.new_empty(like.shape[:2], dtype=torch.float32)
                )

    @torch.no_grad()
    def fill(self, up: Tensor, down: Tensor) -> None:
        """Round these weights, so that the largest of each row is 127 steps from zero."""
        for stack, (rows, scales) in zip((up, down), self.pairs, strict=True):
            for expert, stored in enumerate(stack):  # One at a time, to need little memory.
                weight = stored.float()
                scale = weight.abs().amax(1, keepdim=True) / _LARGEST
                codes = weight / scale.where(scale > 0, 1)
                rows[expert], scales[expert] = (
                    codes.round_().clamp_(-_LARGEST, _LARGEST),
                    scale[:, 0],
                )

    @property
    def pairs(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """The rows and the scales of the up projections, and those of the down projections."""
        return (self.up, self.up_scale), (self.down, self.down_scale)

    def with_biases(self, up: Tensor | None = None, down: Tensor | None = None) -> Parameters:
        """What a kernel takes."""
        return Parameters(self.up, self.down, up, down, self.up_scale, self.down_scale)

    def extra_repr(self) -> str:
        return f"up={list(self.up.shape)}, down={list(self.down.shape)}"


def int8_of(experts: nn.Module) -> Int8Stacks | None:
    """The int8 weights of `experts`, if they have been quantised."""
    child = children_of(experts).get(NAME)
    return child if isinstance(child, Int8Stacks) else None


def on_the_interface(module: nn.Module) -> bool:
    """Whether `module` holds experts that transformers calls through its interface."""
    return "is_concatenated" in vars(module)


def weight_names(experts: Any) -> tuple[str, str]:
    """The names of the up and the down projections."""
    if not on_the_interface(experts):
        return "up", "down"
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def float_weights(experts: nn.Module) -> tuple[Tensor, Tensor]:
    """The up and the down projections, each [experts, outputs, inputs], without a copy."""
    up, down = weight_names(experts)
    return as_stored(experts, getattr(experts, up)), as_stored(experts, getattr(experts, down))


def as_stored(experts: nn.Module, stack: Tensor) -> Tensor:
    """From [experts, outputs, inputs] to the layout of the weights of `experts`, or back."""
    return stack.mT if vars(experts).get("is_transposed") else stack


_warned: WeakSet[nn.Module] = WeakSet()


def in_float(module: nn.Module) -> bool:
    """Whether `module` is stacked MLP experts, ours or transformers', that aren't int8 yet."""
    stacked = getattr(module, "is_feed_forward", False) or on_the_interface(module)
    sources = getattr(module, "sources", ())
    return stacked and not any(map(quantizers.changed, sources)) and int8_of(module) is None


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
