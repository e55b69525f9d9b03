"""Looks after optimizers that were built before a model's parameters changed.

A parameter cannot find its optimizer, so the first change adds one hook before every optimizer's
step. `step_hook().remove()` takes it off.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

# What to do with a parameter and its optimizer's state, at the next step.
type Visit = Callable[[Tensor, dict[str, Any]], None]

_PENDING = WeakIdKeyDictionary()


def retire(parameters: Iterable[Tensor], undo: ExitStack) -> None:
    """These have left their model. An optimizer that waits for their gradients will raise."""
    for parameter in parameters:
        _before_next_step(parameter, _refuse, undo)


def reorder(parameter: Tensor, dim: int, order: Tensor, undo: ExitStack) -> None:
    """Permute a parameter in place, with its gradient and any optimizer's state for it."""
    _permute([parameter, parameter.grad], parameter, dim, order)
    undo.callback(lambda: _permute([parameter, parameter.grad], parameter, dim, order.argsort()))
    _before_next_step(parameter, lambda p, state: _permute(state.values(), p, dim, order), undo)


def loaded(parameters: Iterable[Tensor], advice: str | None = None) -> None:
    """These come from a checkpoint, so an optimizer's state will too, in the same order.

    With `advice`, that state may be for other parameters, and is checked.
    """
    for parameter in parameters:
        _PENDING.pop(parameter, None)
        if advice:
            _before_next_step(parameter, partial(_check_shapes, advice), ExitStack())


@cache
def step_hook() -> RemovableHandle:
    """The hook, which is added at the first call."""
    return register_optimizer_step_pre_hook(_visit)


def _before_next_step(parameter: Tensor, visit: Visit, undo: ExitStack) -> None:
    step_hook()
    visits = _PENDING.setdefault(parameter, [])
    visits.append(visit)
    undo.callback(lambda: visit in visits and visits.remove(visit))


def _visit(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _PENDING:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _PENDING:
                for visit in _PENDING[parameter]:
                    visit(parameter, optimizer.state.get(parameter, {}))
                _PENDING[parameter] = [each for each in _PENDING[parameter] if each is _refuse]
                if not _PENDING[parameter]:
                    del _PENDING[parameter]


@torch.no_grad()
def _permute(values: Iterable[Any], like: Tensor, dim: int, order: Tensor) -> None:
    for value in values:
        if isinstance(value, Tensor) and value.ndim == like.ndim and value.size(dim) == len(order):
            value.copy_(value.index_select(dim, order.to(value.device)))


def _refuse(parameter: Tensor, _: object) -> None:
    if parameter.requires_grad and parameter.grad is None:  # Else another model still uses it.
        raise RuntimeError(
            "This optimizer holds weights that bidroute has since replaced by experts, which it "
            "would never train. Build the optimizer after upcycle, stack_experts, shard_experts, "
            "quantize_experts or restore."
        )


def _check_shapes(advice: str, parameter: Tensor, state: dict[str, Any]) -> None:
    if any(isinstance(t, Tensor) and t.ndim > parameter.ndim > 0 for t in state.values()):
        raise RuntimeError(f"This optimizer's state is for other parameters. {advice}")
