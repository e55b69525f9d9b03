"""Runs a C function on torch's own threads, where it can.

A second pool would fight torch's for the cores, since those spin for a while after each operator.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bidroute._torch import NATIVE_LIBRARY

# A forked child has OpenMP's records of its parent's threads, and would wait for them forever.
_PROCESS = os.getpid()
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run(address: int, argument: int, count: int) -> None:
    """Call the function at `address` on at least `count` threads at once, and wait for them all."""
    if count == 1:
        _Worker(address)(argument)
    elif os.getpid() == _PROCESS and (parallel := _openmp()):
        # Asking for fewer threads than torch does would make OpenMP end the others.
        parallel(address, argument, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(count) as pool:
            pool.map(_Worker(address), [argument] * count)


@functools.cache
def _openmp() -> Any:
    """What `#pragma omp parallel` calls, in whichever runtime torch is linked to. Or None."""
    parallel = getattr(ctypes.CDLL(NATIVE_LIBRARY), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
