"""The usual block of a language model: its weights, and what a kernel for it must compute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from bidroute.kernels.block import Affine

type Norm = tuple[Tensor, float]  # the factors of an RMS norm, and its epsilon
type Update = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class DecoderWeights(NamedTuple):
    """Attention and then any MLP, each with an RMS norm before it and a residual around it."""

    qkv: Affine
    out: Affine
    norms: tuple[Norm, ...]  # Two more are for queries and keys: of each head, or of all at once.
    heads: int
    size: int  # of a head. Keys and values may have fewer heads.
    scale: float  # on the scores
    branch: float  # on what attention and the MLP add
    rotates: bool

    @property
    def widths(self) -> tuple[int, int, int]:
        """Those of a token's queries, keys and values."""
        inner = self.heads * self.size
        shared = (len(self.qkv[0]) - inner) // 2
        return inner, shared, shared


class DecoderCall(NamedTuple):
    """B samples of T new tokens each."""

    x: Tensor  # [B, T, D]
    tables: tuple[Tensor, Tensor] | None  # cosines and sines [B or 1, T, features that rotate]
    mask: Tensor | None  # as torch's attention takes it. Without one, attention is causal.
    update: Update | None  # from the new keys and values [B, heads, T, size] to all of them
    mlp: Callable[[Tensor, Tensor, float], Tensor]  # `adding`, with its first argument


def adding(mlp: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, factor: float) -> Tensor:
    """Add so many times `mlp(x)` to `y`."""
    return y.add_(mlp(x), alpha=factor)


def projected(block: DecoderWeights, call: DecoderCall) -> list[Tensor]:
    """The new queries, keys and values, each [B, heads, T, size]."""
    parts = list(F.linear(_normed(call.x, block.norms[0]), *block.qkv).split(block.widths, -1))
    for number, norm in enumerate(block.norms[2:]):
        parts[number] = _normed(parts[number], norm)
    parts = [rearrange(t, "b t (h d) -> b h t d", d=block.size) for t in parts]
    if block.rotates and call.tables:
        cosines, sines = (t[:, None] for t in call.tables)
        for own in (t[..., : cosines.shape[-1]] for t in parts[:2]):
            first, second = own.chunk(2, -1)
            own.copy_(own * cosines + torch.cat([-second, first], -1) * sines)
    return parts


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """[B, T, features], in float32."""
    causal = mask is None and q.shape[2] > 1
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    y = F.scaled_dot_product_attention(
        q, k.float(), v.float(), mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return y.transpose(1, 2).flatten(2)


def reference(block: DecoderWeights, call: DecoderCall) -> Tensor:
    """The block's output, for float32 weights and tokens."""
    q, k, v = projected(block, call)
    k, v = call.update(k, v) if call.update else (k, v)
    y = call.x + block.branch * F.linear(attention(q, k, v, call.mask, block.scale), *block.out)
    return call.mlp(_normed(y, block.norms[1]), y, block.branch)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    factors, epsilon = norm
    return F.rms_norm(x.unflatten(-1, (-1, len(factors))), factors.shape, factors, epsilon).flatten(
        -2
    )
