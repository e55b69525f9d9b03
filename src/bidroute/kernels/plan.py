"""Lays the winners out in slots, expert by expert, so that few and regular products cover them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels import private
from bidroute.kernels.job import Parameters

# A block's rows should stay in cache from the gather to the sum.
_BLOCK_BYTES = 4 << 20
# An accelerator gains more from few launches.
_ACCELERATOR_BLOCK_BYTES = 256 << 20
# What one more call costs, in the FLOPs that it could have done instead.
_CALL_FLOPS = 25e6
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
    items: Tensor
    experts: Tensor
    scattered: bool  # whether its experts have about one row each

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut [slots, ...] into the rows of each group."""
        if len(self.groups) == 1:
            return (rows,)
        return rows.split_with_sizes([group.size * group.rows for group in self.groups])


class Plan(NamedTuple):
    """A padding slot repeats its expert's last winner, so a NaN cannot reach another item."""

    blocks: list[Block]
    items: Tensor  # [S]
    experts: Tensor  # [S]
    real: Tensor | None  # [S], false for padding; None if there is none

    def pick(self, table: Tensor) -> Tensor:
        """Read each slot's entry of an [N, E] table, with zeros for padding."""
        entries = table.take(self.experts.add(self.items, alpha=table.shape[1]))
        return entries if self.real is None else entries.where(self.real, 0)


def make_plan(x: Tensor, won: Tensor, parameters: Parameters) -> Plan:
    """Plan how `x` [N, D] goes through the experts that it `won` [N, E]."""
    experts, items = won.T.nonzero().unbind(1)
    counts = torch.bincount(experts, minlength=won.shape[1])
    loads, flops = counts.tolist(), parameters.flops
    mean_load = len(items) / max(len(loads) - loads.count(0), 1)
    scattered = private.has_dots(x, parameters.up) and mean_load < _scattered_load(x, flops)
    if scattered:
        groups = [Group(expert, 1, load) for expert, load in enumerate(loads) if load]
    else:
        # oneDNN's float32 product takes one expert a call, and repays that unless they are tiny.
        batched = not private.has_linear(x) or (flops < 1e5 and mean_load * flops < 1e7)
        groups = list(_groups(loads, _CALL_FLOPS / flops, _MAX_GROUP if batched else 1))

    real, slots = None, sum(group.size * group.rows for group in groups)
    if slots > len(items):
        rows = [0] * len(loads)
        for group in groups:
            rows[group.first : group.first + group.size] = [group.rows] * group.size
        padded, ends = counts.new_tensor(rows), counts.cumsum(0)
        experts = torch.repeat_interleave(padded, output_size=slots)
        shifts = ends - counts - padded.cumsum(0) + padded
        winners = torch.arange(slots, device=won.device) + shifts.index_select(0, experts)
        last = (ends - 1).index_select(0, experts)
        items, real = items.index_select(0, winners.minimum(last)), winners <= last

    row_bytes = 2 * sum(parameters.up.shape[1:]) * x.element_size()
    block_bytes = _BLOCK_BYTES if x.is_cpu else _ACCELERATOR_BLOCK_BYTES
    blocks = [
        Block(members, span, items[span], experts[span], scattered)
        for members, span in _blocks(groups, block_bytes // row_bytes)
    ]
    return Plan(blocks, items, experts, real)


def _scattered_load(x: Tensor, flops: int) -> float:
    """Below this many rows an expert, plain dot products beat a matrix product for each."""
    if x.element_size() > 2:
        return 2.5
    return 1.3 if flops < 1e6 else 0  # Their 16-bit form is slow, so it only saves on calls.


def _groups(loads: list[int], call_rows: float, max_size: int) -> Iterator[Group]:
    """Double each group for as long as the added padding costs less than the call it saves."""
    first = 0
    while first < len(loads):
        size, rows = 1, loads[first]
        while rows and size < max_size:
            more = loads[first + size : first + 2 * size]
            if len(more) < size or not all(more):
                break
            most = max(more)
            if size * abs(max(most, _FREE_ROWS) - max(rows, _FREE_ROWS)) > call_rows:
                break
            size, rows = 2 * size, max(rows, most)
        if rows:
            yield Group(first, size, _round_up(rows, call_rows))
        first += size


def _round_up(rows: int, call_rows: float) -> int:
    """Keep to a few row counts: oneDNN compiles a kernel for each new one."""
    cheap = min(max(int(call_rows) // 4, 8), 32)
    step = max(min(cheap, rows // 2), rows // 32, 1)
    step = 1 << step.bit_length() - 1
    return -(-rows // step) * step


def _blocks(groups: list[Group], capacity: int) -> Iterator[tuple[list[Group], slice]]:
    members: list[Group] = []
    start = stop = 0
    for group in groups:
        slots = group.size * group.rows
        if members and stop + slots - start > capacity:
            yield members, slice(start, stop)
            members, start = [], stop
        members.append(group)
        stop += slots
    if members:
        yield members, slice(start, stop)
