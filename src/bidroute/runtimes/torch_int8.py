"""The runtime "torch-int8": linear layers, stacked experts and whole blocks on the int8 kernels."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute.experts import FeedForwardExperts
from bidroute.experts.int8 import on_the_interface
from bidroute.kernels import cpu
from bidroute.kernels.decoder import adding
from bidroute.runtimes.decoder_trace import Parts
from bidroute.runtimes.fused_blocks import FusedBlock, may_be_a_block
from bidroute.runtimes.fused_decoder import FusedDecoder
from bidroute.runtimes.fused_experts import FusedExperts, FusedMixture
from bidroute.runtimes.runtime import FLOATS, Runtime, Stock, linear_weight, plain_rows
from bidroute.runtimes.torch_layers import FusedTorchLayer


class TorchInt8(Runtime):
    """Weights are packed when they are first needed. All between the products stays in float.

    So do routers, convolutions, a lone `nn.MultiheadAttention` and narrow linear layers.
    """

    name = "torch-int8"

    def __init__(self, model: nn.Module, notes: dict[str, Any]) -> None:
        super().__init__(model, notes)
        self._shortcuts: dict[nn.Module, Any] = {}
        for module in reversed(self.places(model)):  # A block's builds on those of its parts.
            self._shortcuts[module] = self._shortcut(module)

    @classmethod
    def missing(cls) -> str | None:
        return cpu.missing()

    @classmethod
    def obstacle(cls, model: nn.Module) -> str | None:
        from bidroute.kernels.cpu.host import BYTE_PRODUCTS

        weights = [p for p in model.parameters() if p.is_floating_point()]
        if not all(weight.is_cpu and weight.dtype in FLOATS for weight in weights):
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
            or Parts.of(module) is not None
            or on_the_interface(module)
            or FusedMixture.experts_in(module) is not None
            # A published MoE model's router picks experts by small differences.
            or (linear_weight(module) is not None and not {"router", "gate"} & {*name.split(".")})
        ]

    def run(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        shortcut = self._shortcuts.get(module)
        output = None if shortcut is None else shortcut(*args, **kwargs)
        return stock(*args, **kwargs) if output is None else output

    def _shortcut(self, module: nn.Module) -> Callable[..., Any]:
        """A function of a call's arguments. It gives None for a call that it leaves to `module`."""
        if isinstance(module, FeedForwardExperts):
            return _Experts(module)
        if type(module) is nn.TransformerEncoderLayer:
            return FusedTorchLayer(module)
        if on_the_interface(module):
            return FusedExperts(module)
        if (experts := FusedMixture.experts_in(module)) is not None:
            return FusedMixture(module, self._shortcuts.get(experts) or FusedExperts(experts))
        if (parts := Parts.of(module)) is not None:
            own = self._shortcuts.get(parts.mlp)
            mlp = own.adding if isinstance(own, FusedMixture) else partial(adding, parts.mlp)
            return FusedDecoder(module, parts, mlp)
        if (weight := linear_weight(module)) is None:
            return FusedBlock(module)
        return _Linear(weight, getattr(module, "bias", None))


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
        if more or named or not plain_rows(x, weight.shape[1]) or x.dtype != weight.dtype:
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
        from bidroute.kernels.cpu.int8_experts import PackedExperts

        return PackedExperts(self._experts.stacks(), self._experts.activation)

    def __call__(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: Any = None, run: bool = True
    ) -> Tensor | None:
        experts = self._experts
        if not run or torch.is_grad_enabled() or not plain_rows(x, experts.dim) or x.ndim != 2:
            return None
        shape = len(x), experts.num_experts
        if won.dtype != torch.bool or not (won.shape == weights.shape == shape and won.is_cpu):
            return None
        return self._packed(x, won, weights)  # type: ignore[no-any-return]
