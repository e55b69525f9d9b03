"""Which kernel runs a job."""

from importlib import import_module
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from bidroute.kernels.job import Gradients, Job

# The device types that Triton serves. Its interpreter serves the CPU.
_triton_devices: tuple[str, ...] = ()


class Kernel(Protocol):
    """A module with these two functions, such as `grouped`."""

    def forward(self, job: Job, keep: bool) -> tuple[Tensor, Tensor]: ...

    def backward(self, job: Job, grad: Tensor, kept: Tensor, needs: list[bool]) -> Gradients: ...


def use_triton(enabled: bool = True) -> None:
    """Run this process's bfloat16 and float16 `FeedForwardExperts` on CUDA in Triton kernels.

    They are off by default: they are checked in Triton's interpreter and compile for NVIDIA GPUs,
    but have not been run on one. With `TRITON_INTERPRET=1` they also take CPU tensors.

    Examples:
        >>> use_triton(False)
    """
    global _triton_devices
    if not enabled:
        _triton_devices = ()
        return
    if find_spec("triton") is None:
        raise ModuleNotFoundError(
            "use_triton needs Triton, which torch's CUDA builds for Linux bring. Install one."
        )
    interpreted = import_module("triton").knobs.runtime.interpret
    _triton_devices = ("cpu", "cuda") if interpreted else ("cuda",)


def asynchronous(x: Tensor) -> bool:
    """Whether reading a value of `x` would stall a device, or the interpreter that acts as one."""
    return not x.is_cpu or "cpu" in _triton_devices


def choose(x: Tensor) -> str:
    """The name of the kernel for `x`."""
    half = x.dtype in (torch.bfloat16, torch.float16)
    return "gpu" if half and x.device.type in _triton_devices else "grouped"


def load(name: str) -> Kernel:
    """Import a kernel when it is first needed, since importing Triton is slow."""
    return import_module(f"bidroute.kernels.{name}")
