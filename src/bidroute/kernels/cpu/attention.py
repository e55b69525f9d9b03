"""Attention in float32, for samples that lie end to end. Its softmax is as exact as int8 needs."""

import math

from bidroute.kernels.cpu import products
from bidroute.kernels.cpu.activations import rough_exp2
from bidroute.kernels.cpu.launch import Share, compiled, inlined, own_part
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    Matrix,
    Table,
    at,
    columns,
    dense,
    end_of,
    get,
    load,
    pieces,
    rows,
    store,
    transposed,
)
from bidroute.kernels.cpu.products import DEPTH, HEIGHT, WIDTH, Hints, pack, tiles
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    Address,
    highest,
    nowhere,
    read,
    read_real,
    splat,
    total,
    write,
    write_real,
)

LOG2_E = 1 / math.log(2)
_QUERIES = 8 * HEIGHT  # at a time, so that their scores stay in cache
_HIDDEN = -1e30


def scratch_bytes(longest: int, size: int) -> int:
    """What a thread needs, for heads of this `size`."""
    keys, features = pieces(longest, WIDTH) * WIDTH + LENGTH, pieces(size, WIDTH) * WIDTH
    numbers = (2 * features + _QUERIES + 1) * keys + _QUERIES * (features + 1)
    return products.SCRATCH + FLOAT32 * numbers


@compiled
def attend(share: Share, qkv: Matrix, bias: Matrix, edges: Table, heads: int, out: Matrix) -> None:
    """Write a share of attention's output. Samples start and end at the `edges`.

    A row of `qkv` has a token's queries, keys and values. The queries are scaled so that a score is
    a power of 2. `bias`, if present, is one row of natural logs, for each token as a key.
    """
    # With few heads in all, each is cut into parts of its queries.
    parts = pieces(share.total, (edges.length - 1) * heads)
    for number in range(*own_part(share, (edges.length - 1) * heads * parts)):
        _attend(
            Share(number % parts, parts, share.scratch, 0),
            qkv,
            bias,
            edges,
            heads,
            number // parts,
            out,
        )


@inlined
def _attend(
    share: Share, qkv: Matrix, bias: Matrix, edges: Table, heads: int, number: int, out: Matrix
) -> None:
    """A share of the queries of one head. They are numbered by head, and then by sample."""
    size, (head, sample) = out.width // heads, divmod(number, edges.length - 1)
    start, length = get(edges, sample), get(edges, sample + 1) - get(edges, sample)
    own, strips, features = rows(qkv, start, length), pieces(length, WIDTH), pieces(size, WIDTH)
    queries = columns(own, head * size, size)
    keys = columns(own, (heads + head) * size, size)
    values = columns(own, (2 * heads + head) * size, size)

    key_panels = dense(share.scratch + products.SCRATCH, strips * size, WIDTH)
    value_panels = dense(end_of(key_panels), features * length, WIDTH)
    logs = dense(end_of(value_panels), 1, strips * WIDTH)
    scores = dense(end_of(logs), _QUERIES, strips * WIDTH + LENGTH)  # A power of two would crowd.
    sums = dense(end_of(scores), _QUERIES, features * WIDTH)
    totals = dense(end_of(sums), _QUERIES, 1)
    for strip in range(strips):
        some = transposed(rows(keys, strip * WIDTH, WIDTH))
        pack(some, FLOAT32, rows(key_panels, strip * size, size), share.scratch)
    for strip in range(features):
        some = columns(values, strip * WIDTH, WIDTH)
        pack(some, FLOAT32, rows(value_panels, strip * length, length), share.scratch)
    for key in range(length):
        log = read_real(at(bias, 0, start + key)) if bias.address else 0
        write_real(at(logs, 0, key), max(log, _HIDDEN) * LOG2_E)

    hints, chunks = Hints(False, False, nowhere(), 0, 0), pieces(length, _QUERIES)
    for chunk in range(*own_part(share, chunks)):
        a = rows(queries, chunk * _QUERIES, _QUERIES)
        chances = columns(rows(scores, 0, a.height), 0, length)
        for strip in range(strips):
            panel = rows(key_panels, strip * size, size)
            tiles(a, panel, columns(chances, strip * WIDTH, WIDTH), False, hints, 0, 0)
        for row in range(a.height):
            write_real(at(totals, row, 0), _softmax(at(chances, row, 0), logs.address, length))
        for first in range(0, length, DEPTH):
            depth = min(DEPTH, length - first)
            for strip in range(features):
                panel = rows(value_panels, strip * length + first, depth)
                target = columns(columns(rows(sums, 0, a.height), 0, size), strip * WIDTH, WIDTH)
                tiles(columns(chances, first, depth), panel, target, first > 0, hints, 0, 0)
        target = columns(rows(out, start + chunk * _QUERIES, a.height), head * size, size)
        for row in range(a.height):
            factor = splat(1 / read_real(at(totals, row, 0)))
            for column in range(0, size, LENGTH):
                store(target, row, column, load(sums, row, column) * factor)


@inlined
def _softmax(scores: Address, logs: Address, length: int) -> float:
    """Turn a row of scores into chances, and return their sum, which they are yet to be over."""
    for key in range(length, pieces(length, LENGTH) * LENGTH):
        write_real(scores + FLOAT32 * key, -math.inf)
        write_real(logs + FLOAT32 * key, 0)
    best, sums = splat(-math.inf), splat(0)
    for offset in range(0, FLOAT32 * length, FLOAT32 * LENGTH):
        best = max(read(scores + offset) + read(logs + offset), best)
    best = splat(highest(best))
    for offset in range(0, FLOAT32 * length, FLOAT32 * LENGTH):
        chance = rough_exp2(read(scores + offset) + read(logs + offset) - best)
        write(scores + offset, chance)
        sums = sums + chance
    return total(sums)
