"""Matrix products over a block of slots, in which each group meets its own experts' weights."""

import torch
from torch import Tensor

from bidroute.kernels import onednn
from bidroute.kernels.plan import Group

# Below this many FLOPs a call, oneDNN's faster float32 kernel doesn't repay its overhead.
_ONEDNN_FLOPS = 4e6
# Up to this many rows, repacking the rows is cheaper than repacking the weights.
_FEW_ROWS = 32


def prefers_batches(x: Tensor, rows: float, flops: int) -> bool:
    """Whether experts with this many rows each are better batched than run one by one."""
    return not onednn.suits(x) or rows * flops < 2 * _ONEDNN_FLOPS


def project(groups: list[Group], x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Apply each slot's expert as `F.linear` would: [S, in] and [E, out, in] give [S, out]."""
    if out is None:
        if len(groups) == 1 and _alone(groups[0], x, weight):
            return onednn.linear(x, weight[groups[0].first])
        out = x.new_empty(len(x), weight.shape[1])
    sizes = [group.size * group.rows for group in groups]
    for group, rows, target in zip(groups, x.split(sizes), out.split(sizes), strict=True):
        if _alone(group, x, weight):
            target.copy_(onednn.linear(rows, weight[group.first]))
            continue
        weights = weight[group.first : group.first + group.size].to(x.dtype)
        rows = rows.view(group.size, group.rows, -1)
        target = target.view(group.size, group.rows, -1)
        if 1 < group.rows <= _FEW_ROWS and weights.is_contiguous():
            target.copy_(torch.bmm(weights, rows.mT).mT)
        else:
            torch.bmm(rows, weights.mT, out=target)
    return out


def weight_gradient(groups: list[Group], grad: Tensor, x: Tensor, out: Tensor) -> None:
    """Write `grad.T @ x` of each expert's slots to its part of `out`, which is [E, out, in]."""
    sizes = [group.size * group.rows for group in groups]
    for group, grads, rows in zip(groups, grad.split(sizes), x.split(sizes), strict=True):
        if _alone(group, x, out) and group.rows > _FEW_ROWS:
            out[group.first] = onednn.linear(_transposed(grads), rows.T)
            continue
        target = out[group.first : group.first + group.size]
        grads = grads.view(group.size, group.rows, -1).mT
        rows = rows.view(group.size, group.rows, -1)
        if target.dtype == x.dtype:
            torch.bmm(grads, rows, out=target)
        else:
            target.copy_(torch.bmm(grads, rows))


def _alone(group: Group, x: Tensor, weight: Tensor) -> bool:
    return group.size == 1 and weight.dtype == x.dtype and onednn.serves(x)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous()
