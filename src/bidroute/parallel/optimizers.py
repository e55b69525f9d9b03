"""An optimizer step for parameters on different meshes, which torch cannot take in one list."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from bidroute.experts import FeedForwardExperts


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Return an optimizer's groups: all other parameters, and then the experts'.

    A fused or foreach optimizer, as is the default on a GPU, needs sharded experts in a group of
    their own. The groups are the same without sharding, so one process can load the saved state.

    Examples:
        >>> from bidroute import BiddingRouter, MixtureOfExperts
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 4), BiddingRouter(16, 4))
        >>> len(torch.optim.AdamW(parameter_groups(model)).param_groups)
        2
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    stacks = (module for module in model.modules() if isinstance(module, FeedForwardExperts))
    experts = {p for stack in stacks for p in stack.parameters()}
    groups = ([p for p in model.parameters() if (p in experts) == side] for side in (False, True))
    return [{"params": group} for group in groups if group]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with one norm over all meshes. All ranks must call.

    Gradients that are plain tensors count once, since DDP has made them the same on every rank.

    Returns:
        The norm before clipping, as a plain tensor that is the same on every rank.

    Examples:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([weight], 1.0).item()
        5.0
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    by_mesh: dict[object, list[Tensor]] = defaultdict(list)
    for p in [parameters] if isinstance(parameters, Tensor) else parameters:
        if p.grad is not None:
            by_mesh[p.grad.device_mesh if isinstance(p.grad, DTensor) else None].append(p)
    norms = [_norm(group, norm_type) for group in by_mesh.values()]
    total = nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    for group in by_mesh.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def _norm(parameters: list[Tensor], norm_type: float) -> Tensor:
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm
