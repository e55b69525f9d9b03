"""Large CPU buffers on huge pages.

A fresh buffer faults once for each page. With 4 kB pages, first writing the experts' gradients
takes longer than computing them. NumPy gives Linux the same advice for its large arrays.
"""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`, quicker to fill."""
    return _on_huge_pages(like.new_empty(shape))


def empty_like(tensor: Tensor) -> Tensor:
    """`torch.empty_like`, quicker to fill."""
    return _on_huge_pages(torch.empty_like(tensor))


def _on_huge_pages(out: Tensor) -> Tensor:
    if _LIBC and out.is_cpu and out.nbytes >= 2 * _HUGE_PAGE:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, length = (
            ctypes.c_void_p(out.data_ptr() + skipped),
            ctypes.c_size_t(out.nbytes - skipped),
        )
        _LIBC.madvise(start, length, mmap.MADV_HUGEPAGE)
    return out


def zeros(like: Tensor, *shape: int) -> Tensor:
    """`like.new_zeros(shape)`, quicker."""
    return empty(like, *shape).zero_()
