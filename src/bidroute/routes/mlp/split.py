"""Cuts a feed-forward layer's hidden units into experts."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.tensors import without_autocast
from bidroute.experts import FeedForwardExperts
from bidroute.experts.dropout import DropoutExperts
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routers import BiddingRouter
from bidroute.routes.mlp.groups import group
from bidroute.routes.mlp.sites import Site, affine
from bidroute.routes.mlp.stacked import ConvertedLayer
from bidroute.routes.mlp.twin import regroup, stack

# How many items, and how many activations, to keep of one layer.
_MAX_ITEMS = 8192
_MAX_ENTRIES = 2**25


class Split(NamedTuple):
    layer: ConvertedLayer
    spread: float  # how much a feature of an expert's output typically varies


class Activations:
    """An even sample of a layer's hidden units, over `batches` batches."""

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self.rows: list[Tensor] = []

    def add(self, batch: object, _: nn.Module, args: tuple[Tensor]) -> None:
        """Sample the input of a down projection."""
        hidden = args[0]
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.shape == hidden.shape[:-1]:
            hidden = hidden[mask.to(hidden.device, torch.bool)]
        rows = hidden.reshape(-1, hidden.shape[-1])
        most = max(min(_MAX_ITEMS, _MAX_ENTRIES // rows.shape[1]) // self._batches, 1)
        count = min(most, len(rows))
        chosen = torch.arange(count, device=rows.device) * len(rows) // max(count, 1)
        self.rows.append(rows[chosen].to("cpu", torch.bfloat16))


@torch.no_grad()
def split(
    model: nn.Module, site: Site, sample: Activations, num_experts: int, compute: float
) -> Split:
    """Build a layer, grouped for `compute`, that equals `site` with every expert on."""
    *ups, (down, down_bias) = (affine(model.get_submodule(n)) for n in (*site.ups, site.down))
    up, up_bias = (torch.cat(parts) for parts in zip(*ups, strict=True))
    dim, (out_dim, hidden) = up.shape[1], down.shape
    size = _expert_size(hidden, num_experts)
    count = -(-hidden // size)
    spare = 0, count * size - hidden
    with without_autocast(down):
        mean, energy = _statistics(torch.cat(sample.rows).to(down.device).float(), down.float())
        order = group(F.pad(energy, spare), size, compute)

    kind = partial(DropoutExperts, dropout=site.dropout) if site.dropout else FeedForwardExperts
    experts = kind(
        dim, size, count, activation=site.activation, bias=True, out_dim=out_dim, device="meta"
    )
    # A skipped expert contributes its mean output, so one that runs adds only the difference.
    means = (regroup(down, order, size).float() * regroup(mean, order, size)).sum(-1).T
    means = means.to(down.dtype).contiguous()
    weights = stack(up.to(down), up_bias.to(down), down, order, size) | {"down_bias": -means}
    experts.load_state_dict(weights, assign=True)
    router = BiddingRouter(dim, count, bids="value", device=up.device, dtype=down.dtype)
    mixture = MixtureOfExperts(experts, router)
    layer = ConvertedLayer(mixture, (down_bias + means.float().sum(0)).to(down.dtype), site)
    layer.order = order.tolist()
    return Split(layer, float(energy.sum(1).median() / (count * out_dim)) ** 0.5)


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
    size = -(-hidden // num_experts)
    return size if size < 32 or hidden % num_experts == 0 else 16 * round(size / 16)
