"""Lays the winners out in slots, expert by expert, so that few and regular products cover them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A block's rows should stay in cache from the gather to the sum.
_BLOCK_BYTES = 4 << 20
# What one more call costs, in the FLOPs that it could have done instead.
_CALL_FLOPS = 30e6
# Reading an expert's weights takes as long as multiplying this many rows by them.
_FREE_ROWS = 16
_MAX_GROUP = 16


class Group(NamedTuple):
    """Neighbouring experts, padded to the same number of rows, for one batched product."""

    first: int
    size: int
    rows: int


class Block(NamedTuple):
    """Groups that are gathered, activated and summed together."""

    groups: list[Group]
    slots: slice


class Plan(NamedTuple):
    """A padding slot repeats its expert's last winner, so a NaN cannot reach another item."""

    blocks: list[Block]
    items: Tensor  # [S]
    experts: Tensor  # [S]
    real: Tensor | None  # [S], false for padding; None if there is none

    def pick(self, table: Tensor) -> Tensor:
        """Read each slot's entry of an [N, E] table, with zeros for padding."""
        entries = table[self.items, self.experts]
        return entries if self.real is None else entries.where(self.real, 0)


def make_plan(won: Tensor, *, flops: int, row_bytes: int, batched: bool) -> Plan:
    """Plan for experts that take `flops` and `row_bytes` a row; group them only if `batched`."""
    experts, items = won.T.nonzero().unbind(1)
    loads = torch.bincount(experts, minlength=won.shape[1])
    groups = list(_groups(loads.tolist(), _CALL_FLOPS / flops if batched else 0))
    blocks = list(_blocks(groups, _BLOCK_BYTES // row_bytes))
    slots = blocks[-1].slots.stop if blocks else 0
    if slots == len(items):
        return Plan(blocks, items.contiguous(), experts.contiguous(), None)

    rows = [0] * won.shape[1]
    for group in groups:
        rows[group.first : group.first + group.size] = [group.rows] * group.size
    padded = loads.new_tensor(rows)
    experts = torch.repeat_interleave(padded, output_size=slots)
    ends = loads.cumsum(0)
    shifts = ends - loads - padded.cumsum(0) + padded
    winners = torch.arange(slots, device=won.device) + shifts.index_select(0, experts)
    last = (ends - 1).index_select(0, experts)
    return Plan(blocks, items.index_select(0, winners.minimum(last)), experts, winners <= last)


def _round_up(rows: int) -> int:
    """Keep to a few row counts: oneDNN compiles a kernel for each new one."""
    step = 1 if rows <= 4 else 4 if rows <= 16 else max(8, 1 << rows.bit_length() >> 5)
    return -(-rows // step) * step


def _groups(loads: list[int], call_rows: float) -> Iterator[Group]:
    """Double each group for as long as the added padding costs less than the call it saves."""
    first = 0
    while first < len(loads):
        size, rows = 1, loads[first]
        while rows and call_rows and size < _MAX_GROUP:
            more = loads[first + size : first + 2 * size]
            if len(more) < size or not all(more):
                break
            most = max(more)
            if size * abs(max(most, _FREE_ROWS) - max(rows, _FREE_ROWS)) > call_rows:
                break
            size, rows = 2 * size, max(rows, most)
        if rows:
            yield Group(first, size, _round_up(rows))
        first += size


def _blocks(groups: list[Group], capacity: int) -> Iterator[Block]:
    members: list[Group] = []
    start = stop = 0
    for group in groups:
        slots = group.size * group.rows
        if members and stop + slots - start > capacity:
            yield Block(members, slice(start, stop))
            members, start = [], stop
        members.append(group)
        stop += slots
    if members:
        yield Block(members, slice(start, stop))
