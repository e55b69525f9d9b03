"""The runtimes "torch-bf16" and "torch-fp16": autocast, with weights that are cast only once."""

import copy
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bidroute._torch import parameters_of, tree_map
from bidroute.runtimes.runtime import Runtime, Stock, device_type, has_own_weight, linear_weight

# Autocast alone would run some of these in float32, and cast to and fro around them.
_OTHER_KINDS = nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.Conv2d
_CAPABILITIES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


class _Torch16(Runtime):
    dtype: ClassVar[torch.dtype]

    def __init__(self, model: nn.Module, notes: dict[str, Any]) -> None:
        super().__init__(model, notes)
        self._device = device_type(model)
        with torch.inference_mode(False):
            self._twins = {module: self._twin(module) for module in self.places(model)}

    @classmethod
    def obstacle(cls, model: nn.Module) -> str | None:
        if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
            return "the model's weights aren't all float32"
        native = _native(device_type(model), cls.dtype)
        return None if native else f"this device only emulates {cls.dtype}"

    @classmethod
    def places(cls, model: nn.Module) -> list[nn.Module]:
        return [
            module
            for module in model.modules()
            if linear_weight(module) is not None
            or any(has_own_weight(module, kind) for kind in _OTHER_KINDS)
        ]

    def enter(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        with torch.autocast(self._device, self.dtype):
            output = stock(*args, **kwargs)
        return tree_map(self._widened, output)

    def _widened(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.float() if leaf.dtype == self.dtype else leaf
        if is_dataclass(leaf) and not isinstance(leaf, type):  # torch's trees don't enter one.
            leaf = copy.copy(leaf)
            for field in fields(leaf):
                value = tree_map(self._widened, getattr(leaf, field.name))
                object.__setattr__(leaf, field.name, value)
        return leaf

    def run(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        twin = self._twins.get(module)
        # A model may switch autocast off for a part that needs the digits.
        if twin is None or kwargs or len(args) != 1 or not torch.is_autocast_enabled(self._device):
            return stock(*args, **kwargs)
        torch.set_autocast_enabled(self._device, False)
        try:
            return type(twin).forward(twin, args[0].to(self.dtype))
        finally:
            torch.set_autocast_enabled(self._device, True)

    def _twin(self, module: nn.Module) -> nn.Module:
        """A shallow copy, whose narrow weights hide the module's own."""
        twin = copy.copy(module)
        for name, weight in parameters_of(module).items():
            vars(twin)[name] = None if weight is None else weight.detach().to(self.dtype)
        return twin


class TorchBfloat16(_Torch16):
    name, dtype = "torch-bf16", torch.bfloat16


class TorchFloat16(_Torch16):
    name, dtype = "torch-fp16", torch.float16
    learns = False  # Its gradients would need scaling.


def _native(device: str, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for `dtype`."""
    if device == "cpu":
        return any(map(torch.cpu.get_capabilities().get, _CAPABILITIES[dtype]))
    if device == "cuda" and dtype == torch.bfloat16:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.amp.is_autocast_available(device)
