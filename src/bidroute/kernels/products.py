"""Matrix products over a block of slots, in which each slot meets its own expert's weights."""

import torch
from torch import Tensor

from bidroute.kernels import private
from bidroute.kernels.plan import Block, Group

# Libraries repack a product's second operand. For so few rows, let that be the rows and not the
# weights. (bfloat16 skips the repacking below this range; MKL beats oneDNN in the first range.)
_FEW_ROWS_MKL = range(2, 9)
_FEW_ROWS = range(9, 49)
_FEW_ROWS_16_BIT = range(17, 65)


def project(block: Block, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Apply each slot's expert as `F.linear` would: [S, in] and [E, out, in] give [S, out]."""
    if block.scattered and private.has_dots(x, weight):
        result = private.dots(x, weight, block.experts)
        return result if out is None else out.copy_(result)
    if out is None and len(block.groups) == 1:
        return _product(block.groups[0], x, weight, None).reshape(len(x), -1).contiguous()
    if out is None:
        out = x.new_empty(len(x), weight.shape[1])
    for group, rows, target in zip(block.groups, block.split(x), block.split(out), strict=True):
        result = _product(group, rows, weight, target)
        if result is not target:
            target.view(result.shape).copy_(result)
    return out


def weight_gradient(block: Block, grad: Tensor, x: Tensor, out: Tensor) -> None:
    """Write `grad.T @ x` of each expert's slots to its part of `out`, which is [E, out, in]."""
    for group, grads, rows in zip(block.groups, block.split(grad), block.split(x), strict=True):
        if group.size == 1 and private.allows_linear(x):
            out[group.first] = private.linear(grads.T, rows.T)
            continue
        target, grads, rows = _of(group, out), _stacked(group, grads).mT, _stacked(group, rows)
        if target.dtype == x.dtype:
            torch.matmul(grads, rows, out=target)
        else:
            target.copy_(grads @ rows)


def _product(group: Group, x: Tensor, weight: Tensor, out: Tensor | None) -> Tensor:
    """Return a group's result, which is `out` where the library can write there."""
    weight, x = _of(group, weight).to(x.dtype), _stacked(group, x)
    few = _FEW_ROWS_16_BIT if x.element_size() == 2 else _FEW_ROWS_MKL
    if x.is_cpu and group.rows in few and weight.is_contiguous():
        return (weight @ x.mT).mT
    if group.size == 1 and private.allows_linear(x):
        swap = group.rows in _FEW_ROWS and weight.is_contiguous()
        return private.linear(weight, x).T if swap else private.linear(x, weight)
    if out is None:
        return x @ weight.mT
    torch.matmul(x, weight.mT, out=_stacked(group, out))
    return out


def _of(group: Group, stack: Tensor) -> Tensor:
    return stack[group.first] if group.size == 1 else stack[group.first : group.first + group.size]


def _stacked(group: Group, rows: Tensor) -> Tensor:
    return rows if group.size == 1 else rows.view(group.size, group.rows, -1)
