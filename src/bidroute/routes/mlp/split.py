"""Cuts a feed-forward layer's hidden units into experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._utils.tensors import without_autocast
from bidroute.checkpoint.records import relative
from bidroute.routers import BiddingRouter
from bidroute.routes.mlp.groups import group
from bidroute.routes.mlp.layer import LARGE, SplitMLP
from bidroute.routes.mlp.sites import Site, affine
from bidroute.routes.mlp.slices import SlicedExperts
from bidroute.routes.task import Task

# How many items, and how many activations, to keep of one layer.
_MAX_ITEMS = 8192
_MAX_ENTRIES = 2**25


class Activations:
    """An even sample of a layer's hidden units, over `batches` batches."""

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self.rows: list[Tensor] = []

    def add(self, hidden: Tensor, real: Tensor | None = None) -> None:
        """Sample the rows of `hidden` that are `real`."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        rows = rows if real is None else rows[real.flatten().to(rows.device)]
        most = max(min(_MAX_ITEMS, _MAX_ENTRIES // rows.shape[1]) // self._batches, 1)
        count = min(most, len(rows))
        chosen = torch.arange(count, device=rows.device) * len(rows) // max(count, 1)
        self.rows.append(rows[chosen].to("cpu", torch.bfloat16))


@torch.no_grad()
def split(task: Task, site: Site, sample: Activations) -> SplitMLP:
    """A layer, grouped for the task's budget, that equals `site` with every expert on."""
    linears = [task.model.get_submodule(name) for name in (*site.ups, site.down)]
    down, _ = affine(linears[-1])
    out_dim, hidden = down.shape
    size = _expert_size(hidden, task.num_experts)
    count = -(-hidden // size)
    spare = 0, count * size - hidden

    with without_autocast(down):
        mean, energy = _statistics(torch.cat(sample.rows).to(down.device).float(), down.float())
        order = group(F.pad(energy, spare), size, task.target)

    experts = SlicedExperts(linears, size, count, site.activation)
    experts.order = order.cpu()
    # A skipped expert contributes its mean output.
    means = F.pad(down.float() * mean, spare)[:, order].unflatten(1, (count, size)).sum(-1)
    experts.offsets.copy_(-means.T)
    router = BiddingRouter(experts.dim, count, bids="value", device=down.device, dtype=down.dtype)
    layer = SplitMLP(experts, router, [relative(up, site.down) for up in site.ups], site.dropout)
    layer.spread = float(energy.sum(1).median() / (count * out_dim)) ** 0.5
    return layer


def _statistics(hidden: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit's mean, and the energy [items, units] that its distance from that gives the output.

    A few items, such as a language model's first token, can be a thousand times as large as the
    rest. They count as no more than three usual ones.
    """
    hidden, gains = hidden.nan_to_num(0, 0, 0), down.square().sum(0)
    sizes = hidden.square() @ gains
    weights = (3 * sizes.median() / sizes).nan_to_num(1).clamp(1e-12, 1)
    mean = weights @ hidden / weights.sum()
    return mean, (hidden - mean).square_().mul_(gains).mul_(weights[:, None])


def _expert_size(hidden: int, num_experts: int) -> int:
    """Large experts divide the hidden units if they can, since spare places cost a copy a call.

    Examples:
        >>> [_expert_size(hidden, 24) for hidden in (3072, 4096, 2730, 100)]
        [128, 128, 105, 5]
    """
    size = -(-hidden // num_experts)
    near = [each for each in range(size // 2 + 1, 2 * size) if hidden % each == 0]
    if size < LARGE or not near or hidden % num_experts == 0:
        return size
    return min(near, key=lambda each: (each % 16 > 0, abs(math.log(each / size))))
