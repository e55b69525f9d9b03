"""Cuts a feed-forward layer's hidden units into experts."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from bidroute.conversion.discovery import Site, matrix
from bidroute.conversion.surgery import ConvertedLayer
from bidroute.experts import FeedForwardExperts
from bidroute.mixture import MixtureOfExperts
from bidroute.routers import BiddingRouter


class Moments:
    """The mean and deviation of each hidden unit."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Tensor | float = 0.0

    def add(self, batch: object, _: nn.Module, args: tuple[Tensor]) -> None:
        """Count the input of a down projection."""
        hidden = args[0]
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.shape == hidden.shape[:-1]:
            hidden = hidden[mask.to(hidden.device, torch.bool)]
        rows = hidden.reshape(-1, hidden.shape[-1]).float()
        self._count += len(rows)
        self._sums += torch.stack([rows.sum(0), rows.square().sum(0)])

    def result(self) -> tuple[Tensor, Tensor]:
        mean, square = torch.as_tensor(self._sums) / max(self._count, 1)
        return mean, (square - mean.square()).clamp(min=0).sqrt()


@torch.no_grad()
def split(model: nn.Module, site: Site, moments: Moments, num_experts: int) -> ConvertedLayer:
    """Return a layer that computes the same as `site` with every expert on."""
    ups, (down, down_bias) = [_affine(model, name) for name in site.ups], _affine(model, site.down)
    up, up_bias = (torch.cat(parts) for parts in zip(*ups, strict=True))
    dim, (out_dim, hidden) = up.shape[1], down.shape
    size = _expert_size(hidden, num_experts)
    count = -(-hidden // size)
    mean, deviation = moments.result()
    order = (deviation * down.float().norm(dim=0)).argsort(descending=True, stable=True)

    def cut(units: Tensor) -> Tensor:
        """From [..., hidden] to [..., experts, size]. Units of zeros fill the last expert."""
        padded = F.pad(units[..., order], (0, count * size - hidden))
        return rearrange(padded, "... (e h) -> ... e h", h=size)

    experts = FeedForwardExperts(
        dim, size, count, activation=site.activation, bias=True, out_dim=out_dim, device="meta"
    )
    # A skipped expert contributes its mean output, so one that runs adds only the difference.
    means = (cut(down).float() * cut(mean)).sum(-1).T.to(up.dtype)
    weights = {
        "up": rearrange(cut(rearrange(up, "(g h) d -> g d h", h=hidden)), "g d e h -> e (g h) d"),
        "up_bias": rearrange(cut(up_bias.view(-1, hidden)), "g e h -> e (g h)"),
        "down": rearrange(cut(down), "d e h -> e d h").to(up.dtype),
        "down_bias": -means,
    }
    experts.load_state_dict({name: w.contiguous() for name, w in weights.items()}, assign=True)
    router = BiddingRouter(dim, count, bids="value", device=up.device, dtype=up.dtype)
    mixture = MixtureOfExperts(experts, router)
    layer = ConvertedLayer(mixture, (down_bias + means.float().sum(0)).to(up.dtype), site)
    for part in experts, layer.bias:
        part.requires_grad_(down.requires_grad)
    return layer


def _affine(model: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    module = model.get_submodule(name)
    weight, bias = matrix(module), getattr(module, "bias", None)
    assert weight is not None  # Discovery found it.
    return weight, weight.new_zeros(len(weight)) if bias is None else bias


def _expert_size(hidden: int, num_experts: int) -> int:
    size = -(-hidden // num_experts)
    return size if size < 32 or hidden % num_experts == 0 else 16 * round(size / 16)
