"""The usual transformer block: its weights, and what a kernel for it must compute."""

from typing import NamedTuple

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from bidroute.kernels.activations import ACTIVATIONS

type Affine = tuple[Tensor, Tensor]  # a weight and a bias

LARGEST_HEAD = 256  # features, which one panel of a product holds


class BlockWeights(NamedTuple):
    """Unordered attention and then an MLP, each with a residual and a layer norm."""

    qkv: Affine  # The queries are scaled already.
    out: Affine
    up: Affine
    down: Affine
    norms: tuple[Affine, Affine]
    epsilons: tuple[float, float]
    heads: int
    activation: str
    norm_first: bool


def affine(weight: Tensor, bias: Tensor | None) -> Affine:
    """In float32, with zeros for a missing `bias`."""
    return weight.float(), weight.new_zeros(len(weight)).float() if bias is None else bias.float()


def reference(block: BlockWeights, x: Tensor, bias: Tensor | None) -> Tensor:
    """In float32, for tokens [B, L, D] with a `bias` [B, 1, 1, L] on their scores as keys."""

    def linear(x: Tensor, layer: Affine) -> Tensor:
        return F.linear(x, layer[0].float(), layer[1].float())

    def attention(x: Tensor) -> Tensor:
        q, k, v = rearrange(linear(x, block.qkv), "b l (n h d) -> n b h l d", n=3, h=block.heads)
        y = F.scaled_dot_product_attention(q, k, v, None if bias is None else bias.float(), scale=1)
        return linear(rearrange(y, "b h l d -> b l (h d)"), block.out)

    def mlp(x: Tensor) -> Tensor:
        return linear(ACTIVATIONS[block.activation](linear(x, block.up)), block.down)

    def norm(x: Tensor, number: int) -> Tensor:
        weight, shift = block.norms[number]
        return F.layer_norm(x, weight.shape, weight.float(), shift.float(), block.epsilons[number])

    y = x.float()
    for number, branch in enumerate([attention, mlp]):
        y = y + branch(norm(y, number)) if block.norm_first else norm(y + branch(y), number)
    return y.to(x.dtype)
