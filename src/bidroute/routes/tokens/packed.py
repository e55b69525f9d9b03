"""Runs a block on the samples of a group end to end, as one sequence with no filler."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._torch import assume
from bidroute._utils.passes import beforehand
from bidroute.core.packed import PackedMask, Unpackable
from bidroute.routes.tokens.blocks import Block
from bidroute.routes.tokens.groups import surely


def run_packed(
    block: Block, x: Tensor, bias: Tensor, counts: list[int], named: dict[str, Any]
) -> tuple[Tensor, Any] | None:
    """`block.run`, on the first `counts` tokens of each sample. None if the block can't do that."""
    places = torch.arange(x.shape[1], device=x.device)
    index, rows = _packing(places < places.new_tensor(counts)[:, None])
    own = bias.flatten().index_select(0, index).view(1, 1, 1, -1)
    mask, edges = own.as_subclass(PackedMask), sorted({0, *accumulate(counts)})
    mask.edges, mask.bias = edges, own

    def attend(inputs: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Tensor:
        parts = []
        for start, stop in pairwise(edges):
            q, k, v = (t.narrow(2, start, stop - start) for t in inputs)
            y = F.scaled_dot_product_attention(q, k, v, own[..., start:stop], *args, **kwargs)
            parts.append(y.transpose(1, 2))
        return torch.cat(parts, 1)

    return _run(block, x, index, rows, mask, attend, named)


def trace_packed(
    block: Block, x: Tensor, bias: Tensor, real: Tensor, named: dict[str, Any]
) -> tuple[Tensor, Any] | None:
    """`run_packed` on the `real` tokens, in an export. Attention gets its filler back.

    A graph has no loop over samples, but most of a block's work is outside attention.
    """
    # With two tokens or more, no operator of the block has a special case to guard against.
    first_two = torch.arange(real.numel(), device=x.device).view_as(real) < 2
    index, rows = _packing(real | first_two)
    assume(index.shape[0] >= 2)

    width = x.shape[1]
    places = index.fmod(width)

    def attend(inputs: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Tensor:
        if len(counts := {t.shape[1] for t in inputs}) > 1:
            raise Unpackable
        # Each head of a token is a row to look up, so the lookups do the transposing too.
        count = counts.pop()
        heads = torch.arange(count, device=x.device)
        there = (rows * count).unsqueeze(1) + heads.unsqueeze(1)
        back = (index * count - places * (count - 1)).unsqueeze(1) + heads * width
        q, k, v = (F.embedding(there, t.transpose(1, 2).flatten(0, 2)) for t in inputs)
        y = F.scaled_dot_product_attention(q, k, v, bias.unsqueeze(1).unsqueeze(1), *args, **kwargs)
        return F.embedding(back.unsqueeze(0), y.flatten(0, 2))

    # A traced tensor cannot become a subclass, and no one reads this one's values.
    mask = beforehand(lambda: torch.empty(1, 1, 1, 0, dtype=bias.dtype).as_subclass(PackedMask))
    assert mask is not None
    return _run(block, x, index, rows, mask, attend, named)


def _packing(real: Tensor) -> tuple[Tensor, Tensor]:
    """The flat places of the `real` [b, n] tokens, and the packed row [b, n] for each place.

    Filler gets the row of a real token, which no one reads.
    """
    flat = real.flatten()
    return flat.nonzero().squeeze(1), flat.cumsum(0).sub_(1).clamp_(min=0).view_as(real)


def _run(
    block: Block,
    x: Tensor,
    index: Tensor,
    rows: Tensor,
    mask: PackedMask,
    attend: Callable[..., Tensor],
    named: dict[str, Any],
) -> tuple[Tensor, Any] | None:
    """`attend` goes from [1, heads, tokens, d] to [1, tokens, heads, d]."""

    def checked(inputs: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Tensor:
        if not all(t.ndim == 4 and surely(t.shape[2] == index.shape[0]) for t in inputs):
            raise Unpackable
        return attend(inputs, *args, **kwargs).transpose(1, 2)  # as the kernel itself lays it out

    mask.attend = checked
    try:
        y, like = block.run(F.embedding(index.unsqueeze(0), x.flatten(0, 1)), mask, named)
    except Unpackable:
        return None
    return (F.embedding(rows, y.squeeze(0)), like) if mask.used else None
