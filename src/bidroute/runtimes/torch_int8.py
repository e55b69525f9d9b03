"""The runtime "torch-int8": linear layers, stacked experts and whole blocks on the int8 kernels."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.passes import unobserved
from bidroute.experts import FeedForwardExperts
from bidroute.kernels import cpu
from bidroute.runtimes.fused_blocks import FusedBlock, may_be_a_block
from bidroute.runtimes.runtime import Runtime, Stock, linear_weight
from bidroute.runtimes.torch_layers import FusedTorchLayer

_DTYPES = torch.float32, torch.bfloat16, torch.float16


class TorchInt8(Runtime):
    """Weights are packed when they are first needed. All between the products stays in float."""

    name = "torch-int8"

    def __init__(self, model: nn.Module, notes: dict[str, Any]) -> None:
        super().__init__(model, notes)
        self._shortcuts = {module: _shortcut(module) for module in self.places(model)}

    @classmethod
    def missing(cls) -> str | None:
        return cpu.missing()

    @classmethod
    def obstacle(cls, model: nn.Module) -> str | None:
        from bidroute.kernels.cpu.host import BYTE_PRODUCTS

        weights = [p for p in model.parameters() if p.is_floating_point()]
        if not all(weight.is_cpu and weight.dtype in _DTYPES for weight in weights):
            return "it needs weights of 16 or 32 bits on the CPU"
        if not BYTE_PRODUCTS:
            return "it needs an x86 processor with AVX2, and would only be emulated on this one"
        return None if cls.places(model) else "the model has no wide linear layer"

    @classmethod
    def places(cls, model: nn.Module) -> list[nn.Module]:
        return [
            module
            for name, module in model.named_modules()
            if isinstance(module, FeedForwardExperts)
            or type(module) is nn.TransformerEncoderLayer
            or may_be_a_block(module)
            # A published MoE model's router picks experts by small differences.
            or (linear_weight(module) is not None and not {"router", "gate"} & {*name.split(".")})
        ]

    def run(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        shortcut = self._shortcuts.get(module)
        output = None if shortcut is None else shortcut(*args, **kwargs)
        return stock(*args, **kwargs) if output is None else output


def _shortcut(module: nn.Module) -> Callable[..., Any]:
    """A function of a call's arguments, which gives None for a call that it leaves to `module`."""
    if isinstance(module, FeedForwardExperts):
        return _Experts(module)
    if type(module) is nn.TransformerEncoderLayer:
        return FusedTorchLayer(module)
    weight = linear_weight(module)
    return FusedBlock(module) if weight is None else _Linear(weight, getattr(module, "bias", None))


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        from bidroute.kernels.cpu import int8

        self._weight, self._bias, self.kernel = weight, bias, int8

    @cached_property
    def packed(self) -> Any:
        return self.kernel.pack(self._weight, self._bias)

    @cached_property
    def packed_for_backward(self) -> Any:
        return self.kernel.pack(self._weight.T, None)

    def __call__(self, x: Any = None, /, *more: Any, **named: Any) -> Tensor | None:
        weight = self._weight
        if more or named or not _plain(x, weight.shape[1]) or x.dtype != weight.dtype:
            return None
        if x.requires_grad and torch.is_grad_enabled():
            return _Straight.apply(x, self)  # type: ignore[no-any-return]
        return self.kernel.linear(x, self.packed)


class _Straight(torch.autograd.Function):
    """A frozen linear layer, whose gradient is an int8 product too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _Linear) -> Any:
        ctx.layer = layer
        return layer.kernel.linear(x, layer.packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.kernel.linear(grad, ctx.layer.packed_for_backward), None


class _Experts:
    def __init__(self, experts: FeedForwardExperts) -> None:
        self._experts = experts

    @cached_property
    def _packed(self) -> Any:
        from bidroute.kernels.cpu.int8 import PackedExperts

        return PackedExperts(self._experts.stacks(), self._experts.activation)

    def __call__(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: Any = None, run: bool = True
    ) -> Tensor | None:
        experts = self._experts
        if not run or torch.is_grad_enabled() or not _plain(x, experts.dim) or x.ndim != 2:
            return None
        shape = len(x), experts.num_experts
        if won.dtype != torch.bool or not (won.shape == weights.shape == shape and won.is_cpu):
            return None
        return self._packed(x, won, weights)  # type: ignore[no-any-return]


def _plain(x: Any, width: int) -> bool:
    """Whether `x` is dense memory that a kernel may read, with rows of this `width`."""
    if not isinstance(x, Tensor) or not unobserved(x) or x.is_nested or x.layout != torch.strided:
        return False
    return x.is_cpu and x.dtype in _DTYPES and x.shape[-1:] == (width,)
