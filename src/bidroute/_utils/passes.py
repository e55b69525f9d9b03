"""What kind of forward pass is under way."""

from types import NoneType

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from bidroute._torch import in_dispatch_mode, transformed

_TRACKER = ModuleTracker()  # It is never entered, so it hooks nothing.


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors whose operators no mode, tracer or transform would see."""
    plain = {Tensor, nn.Parameter, NoneType}.issuperset(map(type, tensors))
    return plain and not (in_dispatch_mode() or torch.jit.is_tracing() or transformed())  # type: ignore[attr-defined]
