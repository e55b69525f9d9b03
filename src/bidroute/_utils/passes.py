"""What kind of forward pass is under way. torch has no public way to ask."""

import inspect
from types import NoneType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is on. They would pass an operator by, silently."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors whose operators no mode, tracer or transform would see."""
    plain = {Tensor, nn.Parameter, NoneType}.issuperset(map(type, tensors))
    watched = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    return plain and not watched and not transformed()


def in_reentrant_checkpoint() -> bool:
    """Whether this pass runs without gradients only because backward will run it again with them.

    Such a checkpoint is an `autograd.Function`, which joins a graph only if its caller has one.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            node = frame.f_locals["ctx"]
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node.next_functions:
                return True
        frame = frame.f_back
    return False


def in_checkpoint(grad_enabled: bool) -> bool:
    """Whether backward will run this pass again."""
    if not grad_enabled:
        return not torch._C._is_fwd_grad_enabled() and in_reentrant_checkpoint()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and "checkpoint" in getattr(hooks[0], "__qualname__", "")
