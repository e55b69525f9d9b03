"""Chooses a product's tiles from its sizes alone, so that no run depends on a timing."""

import functools
from typing import Any

import torch
import triton

from bidroute.kernels.gpu.products import BAND

# Shared memory to leave for the work around the product.
_SPARE_BYTES = 2048
_H100_SHARED_BYTES = 227 * 1024


def options(rows: int, columns: int, inner: int, widest: int, operands: int = 1) -> dict[str, Any]:
    """Launch options for [rows, inner] times `operands` matrices of [inner, columns]."""
    height = _side(rows, 128)
    if _shared_bytes() < _H100_SHARED_BYTES:  # Such a GPU holds each operand in registers too.
        widest //= operands
    # Few rows are bound by reading the weights, which narrow tiles spread over more cores.
    width = _side(columns, widest if height > 32 else 64)
    depth = _side(inner, 64 if height > 32 else 128)
    stage_bytes = 2 * depth * (height + operands * width)
    return {
        "HEIGHT": height,
        "WIDTH": width,
        "DEPTH": depth,
        "num_warps": 8 if height * width >= 128 * 64 else 4,
        "num_stages": min(max((_shared_bytes() - _SPARE_BYTES) // stage_bytes, 1), 4),
    }


def over_slots(
    slots: int, experts: int, columns: int, inner: int, widest: int, operands: int = 1
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and options of a product whose rows are `slots`, however the experts share them."""
    busy = min(experts, slots)
    chosen = options(2 * slots // busy, columns, inner, widest, operands)
    bands = triton.cdiv(slots // chosen["HEIGHT"] + busy, BAND.value)
    return (bands * BAND.value * triton.cdiv(columns, chosen["WIDTH"]),), chosen


def _side(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), most)


def _shared_bytes() -> int:
    """The shared memory that one program can have. Without a GPU, an H100's."""
    if not torch.cuda.is_available():
        return _H100_SHARED_BYTES
    return _shared_bytes_of(torch.cuda.current_device())


@functools.cache
def _shared_bytes_of(device: int) -> int:
    return int(triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"])
