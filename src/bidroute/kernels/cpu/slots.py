"""Gives each winner a slot, and deals the slots out to threads.

The slots lie expert by expert. A run is up to `ROWS` slots of one expert, and a wave is the runs of
some neighbouring experts.
"""

from typing import NamedTuple

from bidroute.kernels.cpu import vectors
from bidroute.kernels.cpu.launch import Share, Step, inlined
from bidroute.kernels.cpu.matrices import (
    Matrix,
    Table,
    at,
    get,
    padded,
    part,
    pieces,
    put,
    rows,
    search,
)
from bidroute.kernels.cpu.products import ROWS
from bidroute.kernels.cpu.vectors import LENGTH

# Fetching an expert's weights takes about as long as multiplying this many rows by them.
_FETCH_ROWS = 16


class Slots(NamedTuple):
    edges: Table  # each expert's first slot, and then the number of slots
    run_edges: Table  # the same for runs, with at least one empty run at the end
    run_experts: Table
    items: Table  # of each slot, ascending within an expert
    scales: Matrix  # [S, 1], each slot's weight


class Wave(NamedTuple):
    slots: Slots
    first: int  # expert
    stop: int


class Run(NamedTuple):
    expert: int
    next_expert: int
    place: int  # of its first slot in the wave
    items: Table
    scales: Matrix


@Step
def count(share: Share, won: Matrix, edges: Table) -> None:
    """Fill in `edges`, which come as zeros."""
    for item in range(won.height):
        for first in range(0, won.width, LENGTH):
            flags = vectors.read_flags(padded(won, item, first, vectors.spare_vector()))
            while flags:
                expert = first + vectors.lowest_bit(flags)
                put(edges, expert + 1, get(edges, expert + 1) + 1)
                flags &= flags - 1
    for expert in range(won.width):
        put(edges, expert + 1, get(edges, expert + 1) + get(edges, expert))


@Step
def lay_out(share: Share, won: Matrix, weights: Matrix, slots: Slots, free: Table) -> None:
    """Fill in the rest of `slots`. `free` is a copy of their edges, to use up."""
    for item in range(won.height):
        for first in range(0, won.width, LENGTH):
            flags = vectors.read_flags(padded(won, item, first, vectors.spare_vector()))
            while flags:
                expert = first + vectors.lowest_bit(flags)
                slot = get(free, expert)
                put(free, expert, slot + 1)
                put(slots.items, slot, item)
                vectors.write_real(
                    at(slots.scales, slot, 0), vectors.read_real(at(weights, item, expert))
                )
                flags &= flags - 1
    run = 0
    for expert in range(won.width):
        start, load = (
            get(slots.edges, expert),
            get(slots.edges, expert + 1) - get(slots.edges, expert),
        )
        for number in range(pieces(load, ROWS)):
            put(slots.run_edges, run, start + load * number // pieces(load, ROWS))
            put(slots.run_experts, run, expert)
            run += 1
    for empty in range(run, slots.run_edges.length):
        put(slots.run_edges, empty, slots.items.length)


@inlined
def runs_of(wave: Wave) -> tuple[int, int]:
    """Its first run, and the one after its last."""
    edges, run_edges = wave.slots.edges, wave.slots.run_edges
    return search(run_edges, get(edges, wave.first)), search(run_edges, get(edges, wave.stop))


@inlined
def run_at(wave: Wave, index: int) -> Run:
    edges, run_edges, experts, items, scales = wave.slots
    start, stop = get(run_edges, index), get(run_edges, index + 1)
    own = part(items, start, stop), rows(scales, start, stop - start)
    return Run(
        get(experts, index), get(experts, index + 1), start - get(edges, wave.first), own[0], own[1]
    )


@inlined
def blocks_of(share: Share, edges: Table, groups: tuple[int, int], parts: int) -> range:
    """Cut a span of groups of slots into `parts` blocks each. Shares get equally long stretches."""
    start = _block_at(share.number, share.total, edges, groups, parts)
    return range(start, _block_at(share.number + 1, share.total, edges, groups, parts))


@inlined
def _block_at(
    numerator: int, denominator: int, edges: Table, groups: tuple[int, int], parts: int
) -> int:
    """The block at which that fraction of the work is done."""
    first, stop = groups
    work = 0
    for group in range(first, stop):
        work += _work(edges, group)
    before = work * parts * numerator // denominator
    for group in range(first, stop):
        each = _work(edges, group)
        if before < each * parts:
            return group * parts + (before + each // 2) // each
        before -= each * parts
    return stop * parts


@inlined
def _work(edges: Table, group: int) -> int:
    """Of a group, in rows. One without slots fetches nothing, and has at most zeros to write."""
    count = get(edges, group + 1) - get(edges, group)
    return count + _FETCH_ROWS if count else 1
