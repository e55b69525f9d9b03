"""Any modules as experts."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._torch import assume
from bidroute._utils.passes import unobserved
from bidroute._utils.probes import evaluating, probe
from bidroute._utils.rejections import InputError
from bidroute._utils.tensors import linear_dtype
from bidroute.experts.base import Experts
from bidroute.kernels.routing import serving


class ExpertList(nn.ModuleList, Experts):
    """Calls each module on the items that it won. `MixtureOfExperts` wraps a sequence in one."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        nn.Module.__init__(self)
        self.extend(modules)
        # From an item's shape to its output's, for batches in which no expert runs.
        self._output_shapes: dict[torch.Size, torch.Size] = {}

    @property
    def num_experts(self) -> int:  # type: ignore[override]
        return len(self)

    def measure(self, example: Tensor) -> list[float]:
        """Return each expert's FLOPs for one item of the batch `example`."""
        results = [probe(expert, example) for expert in self]
        shape = None
        for index, (y, _) in enumerate(results):
            shape = _checked_shape(index, y, len(example), shape)
            self._output_shapes[example.shape[1:]] = shape
        return [flops / len(example) for _, flops in results]

    def forward(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: int | None = None
    ) -> Tensor:
        """Run `x` [items, ...] through the experts that it `won` [items, experts]."""
        if is_exporting():
            return self._exported(x, won, weights)
        if serving(self) and x.shape[0] == 1 and x.is_floating_point() and unobserved(x, weights):
            return self._one(x, won, weights)
        counts = won.sum(0).tolist()
        winners = won.T.nonzero()[:, 1].split(counts) if any(counts) else ()
        idle: list[Tensor] = []
        results, shape = [], None
        for index, expert in enumerate(self):
            if counts[index] == 0:
                idle += expert.parameters() if torch.is_grad_enabled() else ()
                continue
            items = winners[index]
            y = _call(expert, _take(x, items))
            shape = _checked_shape(index, y, len(items), shape)
            results.append((items, y, weights[:, index].index_select(0, items)))

        if shape is None:
            shape = self._output_shape(x)
            idle += x, weights
        like = x if x.is_floating_point() else results[0][1] if results else weights
        out = zeros_from(idle, (len(x), *shape), linear_dtype(like), x.device)
        for items, y, weight in results:
            out.index_add_(
                0, items, y.to(out.dtype) * weight.to(out.dtype).view(-1, *[1] * len(shape))
            )
        return out

    def _one(self, x: Tensor, won: Tensor, weights: Tensor) -> Tensor:
        """`forward` for one item and no gradient, with nothing to gather or to scatter."""
        out, ((wins,), (factors,)) = None, (won.tolist(), weights.tolist())
        for index, expert in enumerate(self):
            if wins[index]:
                y = _call(expert, x.clone())  # An expert may write to its input.
                shape = _checked_shape(index, y, 1, None if out is None else out.shape[1:])
                out = x.new_zeros((1, *shape), dtype=linear_dtype(x)) if out is None else out
                out.add_(y.to(out.dtype), alpha=factors[index])
        return (
            x.new_zeros((1, *self._output_shape(x)), dtype=linear_dtype(x)) if out is None else out
        )

    def _exported(self, x: Tensor, won: Tensor, weights: Tensor) -> Tensor:
        """`forward` as a graph, with a branch around each expert."""
        fixed = all(isinstance(size, int) for size in x.shape[1:])
        if not fixed or (shape := self._output_shapes.get(x.shape[1:])) is None:
            raise NotImplementedError(
                "An export of a list of experts needs items of a fixed shape that it has seen, and "
                f"got {list(x.shape[1:])}. Give the layer an example_input of that shape."
            )
        out = x.new_zeros(
            (x.shape[0], *shape), dtype=linear_dtype(x if x.is_floating_point() else weights)
        )
        for index, expert in enumerate(self):
            wins, state = (
                won[:, index],
                dict(chain(expert.named_parameters(), expert.named_buffers())),
            )
            operands = out, x, wins, weights[:, index], *state.values()
            (out,) = torch.cond(
                wins.any(), partial(_adding, expert, list(state)), _unchanged, operands
            )
        return out

    def _output_shape(self, x: Tensor) -> torch.Size:
        if x.shape[1:] not in self._output_shapes:
            self.measure(x.new_zeros(1, *x.shape[1:]))
        return self._output_shapes[x.shape[1:]]


def _adding(
    expert: nn.Module,
    names: list[str],
    out: Tensor,
    x: Tensor,
    wins: Tensor,
    weights: Tensor,
    *state: Tensor,
) -> tuple[Tensor]:
    """A branch sees only its arguments, so they hold the expert's `state`, by these `names`."""
    items = wins.nonzero()[:, 0]
    assume(items.shape[0] > 0)
    y = torch.func.functional_call(
        expert, dict(zip(names, state, strict=True)), x.index_select(0, items)
    )
    factors = weights.index_select(0, items).to(out.dtype).view(-1, *[1] * (out.ndim - 1))
    return (out.index_add(0, items, y.to(out.dtype) * factors),)


def _unchanged(out: Tensor, *_: Tensor) -> tuple[Tensor]:
    return (out.clone(),)


def zeros_from(
    sources: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Zeros that send zero gradients to `sources`: DDP waits for one from every parameter."""
    if not torch.is_grad_enabled():
        return torch.zeros(shape, dtype=dtype, device=device)
    out: Tensor = _Zeros.apply(shape, dtype, device, *(t for t in sources if t.requires_grad))
    return out


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: Any, device: Any, *sources: Tensor) -> Any:
        ctx.save_for_backward(*sources)
        return torch.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(torch.zeros_like, ctx.saved_tensors)


def _take(x: Tensor, items: Tensor) -> Tensor:
    if x.ndim == 4 and x.stride(1) == 1:  # Keep channels last, which convolutions prefer.
        return x.movedim(1, -1).index_select(0, items).movedim(-1, 1)
    return x.index_select(0, items)


def _call(expert: nn.Module, x: Tensor) -> Any:
    if len(x) > 1 or not expert.training:
        return expert(x)
    # One item has no batch statistics, and BatchNorm1d would raise: use the running ones.
    with evaluating(m for m in expert.modules() if isinstance(m, nn.BatchNorm1d)):
        return expert(x)


def _checked_shape(index: int, y: object, items: int, expected: torch.Size | None) -> torch.Size:
    if not isinstance(y, Tensor):
        raise TypeError(f"Expert {index} must return a tensor, got {type(y).__name__}")
    wanted = [items, *(y.shape[1:] if expected is None else expected)]
    if list(y.shape) != wanted:
        raise InputError(
            f"Expert {index} returned shape {list(y.shape)} for {items} item(s), expected "
            f"{wanted}. All experts must return one output of the same shape for each item."
        )
    return y.shape[1:]
