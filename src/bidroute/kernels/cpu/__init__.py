"""Feed-forward experts in Numba, for float32 and bfloat16 on any CPU, also with int8 weights.

Gathering the items, the activation and the sum of each item's winners all happen inside the
matrix products, while their operands are in cache. From the bottom up:

    host         what the processor has
    vectors      a vector type for Numba, and the few instructions that Python can't express
    threads      borrows torch's
    cache        keeps machine code on disk
    launch       compiles a step, and runs it on them
    matrices     views of a tensor's memory
    activations  on vectors
    products     the one matrix product
    slots        where the winners lie, and which thread gets which
    steps        what each thread does with it
    passes       forward and backward, as sequences of steps
    crews        threads and memory for a step with phases
    few          forward for a few items, as one step
    accounts     a controller's penalty and demand
    routing      a router and its auction for a few items; `gates` for a published model's

The files named `int8`, with `codes` and `attention`, are the kernels of the runtime "torch-int8".

Importing Numba is slow, so it waits for the first job.
"""

import functools
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor

from bidroute._utils.passes import unobserved
from bidroute.kernels.cpu import threads  # noqa: F401  (It must see this process before any fork.)
from bidroute.kernels.gpu import asynchronous
from bidroute.kernels.job import Gradients, Job, Needs

READS_INT8 = READS_GATE = True
DTYPES = torch.float32, torch.bfloat16
_STORED = *DTYPES, torch.int8
_MANY_BIDS = 4096  # Fewer don't repay compiling a step for them.
FEW_ITEMS = 16  # Up to so many go through `few`.
# A matrix unit's tile is 32 rows high.
_MATRIX_UNIT_ROWS = 32


def refusal(job: Job) -> str | None:
    x = job.x
    if not x.is_cpu or x.dtype not in DTYPES:
        return f"it needs float32 or bfloat16 on the CPU, got {x.dtype} on {x.device}"
    for parameter in job.parameters:
        if parameter is not None and parameter.dtype not in _STORED:
            return f"it needs float32, bfloat16 or int8 parameters, got {parameter.dtype}"
    if 0 in job.parameters.up.shape or 0 in job.parameters.down.shape:
        return "it needs at least one expert, feature and hidden unit"
    return missing()


def defers(job: Job) -> bool:
    """Whether the processor has a matrix unit, and the experts have the items to fill it."""
    from bidroute.kernels.cpu.host import MATRIX_UNITS

    won = job.won
    return MATRIX_UNITS[job.x.dtype] and int(won.sum()) >= _MATRIX_UNIT_ROWS * won.shape[1]


def forward(job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
    from bidroute.kernels.cpu import few, passes

    if not keep and 0 < job.x.shape[0] <= FEW_ITEMS and (out := few.forward(job)) is not None:
        return out, []
    return passes.forward(job, keep)


def backward(job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
    from bidroute.kernels.cpu import passes

    return passes.backward(job, grad, kept, needs)


@functools.cache
def missing() -> str | None:
    if find_spec("numba") is None:
        return "it needs Numba, which pip install 'bidroute[cpu]' brings"
    try:
        import numba
    except ImportError as error:  # as beside a NumPy that is too new for it
        reason = f"Numba cannot be imported ({error}), which pip install -U 'bidroute[cpu]' mends"
        warnings.warn(f"The fused CPU kernel is off: {reason}.", stacklevel=2)
        return reason
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


def can_read(*tensors: Tensor) -> bool:
    """Whether a kernel may read the memory of these now, in place of torch's operators."""
    if torch.compiler.is_compiling() or not unobserved(*tensors):
        return False
    return all(tensor.is_cpu for tensor in tensors) and missing() is None


def reads(bids: Tensor) -> bool:
    """Whether `accounts` can take these bids [items, experts] now."""
    if torch.compiler.is_compiling() or asynchronous(bids):
        return False
    return bids.dtype == torch.float32 and bids.numel() >= _MANY_BIDS and can_read(bids)
