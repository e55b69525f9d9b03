"""Gives each winner a slot, and sums each item's slots, with no sort and no atomics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# How many entries of `won` one program lays out.
_ENTRIES = 2048


class Slots(NamedTuple):
    """Where the winners lie. Slots past the last edge and places past a count hold junk."""

    edges: Tensor  # [E + 1], each expert's first slot, then the number of winners
    items: Tensor  # [S], each slot's item
    places: Tensor  # [N, most], each item's slots
    counts: Tensor  # [N], each item's number of winners


def lay_out(won: Tensor, most: int, size: int) -> Slots:
    """Lay out `size` slots for `won` [N, E], in which no item has over `most` winners."""
    items, experts = won.shape
    width = triton.next_power_of_2(experts)
    height = max(_ENTRIES // width, 1)
    chunks = triton.cdiv(items, height)
    shapes = (experts, chunks), (experts + 1,), (size,), (items, most), (items,)
    loads, *tables = (won.new_empty(shape, dtype=torch.int32) for shape in shapes)
    slots, sizes = Slots(*tables), (items, experts, chunks, most, height, width)
    _count[(chunks,)](won, loads, *sizes)
    _place[(chunks,)](won, loads.cumsum(1, dtype=torch.int32), *slots, *sizes)
    return slots


def sum_items(slots: Slots, rows: Tensor) -> Tensor:
    """Sum `rows` [S, features] into [N, features], in float32 and in the experts' order."""
    out = rows.new_empty(len(slots.counts), rows.shape[1])
    width = min(triton.next_power_of_2(rows.shape[1]), 1024)
    grid = len(out), triton.cdiv(rows.shape[1], width)
    _sum[grid](rows, slots.places, slots.counts, out, rows.shape[1], slots.places.shape[1], width)
    return out


@triton.jit
def _chunk(
    won: tl.tensor,
    N: tl.tensor,
    E: tl.tensor,
    MOST: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's items, the experts, and who won as 0 or 1."""
    items = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    experts = tl.arange(0, WIDTH).to(tl.int64)
    inside = (items < N)[:, None] & (experts < E)[None, :]
    wins = tl.load(won + items[:, None] * E + experts[None, :], inside, other=0).to(tl.int32)
    # A broken promise about `most` must not write past the buffers.
    return items, experts, tl.where(tl.cumsum(wins, 1) <= MOST, wins, 0)


@triton.jit(do_not_specialize=["N", "CHUNKS"])
def _count(
    won: tl.tensor,
    loads: tl.tensor,
    N: tl.tensor,
    E: tl.tensor,
    CHUNKS: tl.tensor,
    MOST: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    _, experts, wins = _chunk(won, N, E, MOST, HEIGHT, WIDTH)
    tl.store(loads + experts * CHUNKS + tl.program_id(0), tl.sum(wins, 0), experts < E)


@triton.jit(do_not_specialize=["N", "CHUNKS"])
def _place(
    won: tl.tensor,
    running_loads: tl.tensor,
    edges: tl.tensor,
    slot_items: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    N: tl.tensor,
    E: tl.tensor,
    CHUNKS: tl.tensor,
    MOST: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    items, experts, wins = _chunk(won, N, E, MOST, HEIGHT, WIDTH)
    running_loads += experts * CHUNKS
    loads = tl.load(running_loads + CHUNKS - 1, experts < E, other=0)
    before = tl.load(running_loads + chunk - 1, experts < tl.where(chunk > 0, E, 0), other=0)
    ends = tl.cumsum(loads, 0)
    slots = (ends - loads + before)[None, :] + tl.cumsum(wins, 0) - 1
    tl.store(slot_items + slots, items[:, None].to(tl.int32), wins > 0)
    tl.store(places + items[:, None] * MOST + tl.cumsum(wins, 1) - 1, slots, wins > 0)
    tl.store(counts + items, tl.sum(wins, 1), items < N)
    if chunk == 0:
        tl.store(edges, 0)
        tl.store(edges + 1 + experts, ends, experts < E)


@triton.jit
def _sum(
    rows: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    FEATURES: tl.tensor,
    MOST: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for place in range(tl.load(counts + item)):
        slot = tl.load(places + item * MOST + place).to(tl.int64)
        total += tl.load(rows + slot * FEATURES + columns, columns < FEATURES).to(tl.float32)
    tl.store(out + item * FEATURES + columns, total, columns < FEATURES)
