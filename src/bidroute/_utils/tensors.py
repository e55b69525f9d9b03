"""Tensors in any precision, on any device: dtypes under autocast, rounding, and sampling."""

import functools
import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, override

import torch
from torch import Tensor

from bidroute._torch import Module, without_dispatch_modes


class FullPrecisionBuffers(Module):
    """A module whose own buffers follow it to a device, but stay float32."""

    @override
    def _after_moving(self, before: dict[str, Tensor]) -> None:
        for name, after in self.named_buffers(recurse=False):
            if after.dtype != before[name].dtype and after.numel():  # An empty one shows a dtype.
                setattr(self, name, before[name].to(after.device))

    @override
    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if isinstance(saved := state.get(prefix + name), Tensor):
                state[prefix + name] = saved.to(buffer.dtype)  # for assign=True


def autocasts(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Switch autocast off for the device of `x`, at no cost where it is off already."""
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()


def linear_dtype(x: Tensor) -> torch.dtype:
    """The dtype that an `nn.Linear` would give for `x`."""
    if autocasts(x) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` as a tensor that no one may change. It is copied to its device only once."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _constant(values, dtype, device)


@functools.lru_cache(4096)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # A selective checkpoint must see the same operators whether or not the cache has this.
    with torch.inference_mode(False), without_dispatch_modes():
        return torch.tensor(values, dtype=dtype, device=device)


def take(tensor: Tensor, places: Tensor) -> Tensor:
    """`Tensor.take`, which MPS lacks. Flattening first would copy a tensor that is not dense."""
    tensor = torch.atleast_1d(tensor)
    shape = tensor.shape
    return tensor[tuple(places // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))]


def sharded(parameter: Tensor) -> bool:
    """Whether other ranks hold parts of it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(parameter, module.DTensor)


def error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of `expected`, where that is finite."""
    if actual.shape != expected.shape:
        return torch.inf
    finite = expected.isfinite()
    actual, expected = (t.float().where(finite, 0) for t in (actual, expected))
    return float(((actual - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(1))


def mismatch(actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> float:
    """The error of `actual` over what rounding explains in `dtype`, by default its own."""
    dtype = dtype or actual.dtype
    if dtype == torch.float32:
        backend = torch.backends.cuda if actual.is_cuda else torch.backends.mkldnn
        # TF32 has the digits of float16.
        reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}
        dtype = reduced.get(backend.matmul.fp32_precision, dtype)
    return error(actual, expected) / max(1e-4, 4 * torch.finfo(dtype).eps)


def gathered(tensor: Tensor) -> Tensor:
    """All of a tensor that may be `sharded`. Every rank must call."""
    return tensor.full_tensor() if sharded(tensor) else tensor  # type: ignore[attr-defined]
