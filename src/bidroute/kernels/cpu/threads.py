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
# Less work than this doesn't repay waking a thread: one of torch's, which spin, or one of ours.
_OPENMP_FLOPS, _POOL_FLOPS = 1 << 16, 1 << 24


def worth(flops: int) -> int:
    """How many threads a job of this size should get."""
    each = _OPENMP_FLOPS if _borrowed() else _POOL_FLOPS
    return min(flops // each + 1, torch.get_num_threads())


def run(address: int, argument: int, count: int) -> None:
    """Call the function at `address` on this thread and on `count - 1` more, and wait for them.

    Each call must take work until none is left, since a thread that comes late is left out.
    """
    if count == 1:
        _Worker(address)(argument)
    elif parallel := _borrowed():
        # Asking for fewer threads than torch does would make OpenMP end the others.
        parallel(address, argument, torch.get_num_threads(), 0)
    else:
        pool, worker = _pool(os.getpid()), _Worker(address)
        helpers = [pool.submit(worker, argument) for _ in range(count - 1)]
        try:
            worker(argument)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


@functools.lru_cache(1)
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads that last, for where there is no OpenMP. A forked child needs its own."""
    return ThreadPoolExecutor(os.process_cpu_count(), "bidroute")


def _borrowed() -> Any:
    return _openmp() if os.getpid() == _PROCESS else None


@functools.cache
def _openmp() -> Any:
    """What `#pragma omp parallel` calls, in whichever runtime torch is linked to. Or None."""
    parallel = getattr(ctypes.CDLL(NATIVE_LIBRARY), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
