"""Reads what torch's and torchao's quantisers leave in a model, without importing torchao."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from bidroute import _torch

_PER_TENSOR = torch.per_tensor_affine, torch.per_tensor_symmetric


def parameters_of(module: Any) -> Mapping[str, Tensor | None]:
    """A module's own parameters, also those that torch's quantiser has packed."""
    if not _packed(module):
        return _torch.parameters_of(module)
    return {"weight": module.weight(), "bias": module.bias() if hasattr(module, "bias") else None}


def changed(module: nn.Module) -> bool:
    """Whether any quantiser has been at this layer."""
    weight = _torch.parameters_of(module).get("weight")
    if weight is None:
        return _packed(module)
    return made(weight) or not (weight.is_floating_point() or weight.is_complex())


def made(weight: Tensor) -> bool:
    """Whether `weight` is one of the quantised tensors that `read` takes."""
    return type(weight).__module__.startswith("torchao.quantization") or weight.is_quantized


def read(weight: Any) -> tuple[Tensor, float]:
    """The values of a quantised weight, and the usual step of its grid.

    If it isn't int8, that is the step that int8 would have at most.
    """
    values = weight.dequantize()
    if weight.is_quantized and weight.qscheme() in _PER_TENSOR:
        return values, weight.q_scale()
    if weight.is_quantized:
        steps = weight.q_per_channel_scales()
    elif getattr(weight, "qdata", values).dtype == torch.int8:
        steps = weight.scale
    else:
        steps = values.abs().max() / 127
    return values, float(steps.float().square().mean().sqrt())


def _packed(module: nn.Module) -> bool:
    return isinstance(module, quantized.Linear | quantized.Embedding)
