"""What each thread does in int8: round rows to codes, and multiply those with packed weights.

A matrix of codes has a row of bytes for each row of numbers: all its codes, then all its steps.
"""

import math
from typing import NamedTuple

from bidroute.kernels.cpu import codes, vectors
from bidroute.kernels.cpu.activations import roughly
from bidroute.kernels.cpu.codes import BLOCK, FETCHED, STRIP_BLOCK
from bidroute.kernels.cpu.launch import Share, Step, compiled, inlined, linked
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    INT64,
    LINE,
    Matrix,
    Table,
    at,
    check,
    dense,
    get,
    load,
    pieces,
    put,
    rows,
    store,
)
from bidroute.kernels.cpu.products import HEIGHT, WIDTH
from bidroute.kernels.cpu.vectors import LENGTH, Address, nowhere, read, splat, total, write

NO_ACTIVATION = -1
ROWS = 192  # the most of one product
_CHUNK_BYTES = 200_000  # of codes, which stay in the second level of cache
SCRATCH = 2 * FLOAT32 * (ROWS + HEIGHT) * BLOCK


class Weights(NamedTuple):
    """A linear layer, as `int8.pack` lays it out. A panel is `BLOCK` of its outputs."""

    strips: Address
    scales: Address  # for each panel, those of its outputs and then their biases
    blocks: int  # of its input
    panels: int
    activation: int  # a number in `activations.NAMES`, or `NO_ACTIVATION`
    gated: int  # whether as many panels follow, which multiply the activations


@inlined
def code_bytes(width: int) -> int:
    """What the codes and the steps of a row take."""
    return pieces(pieces(width, BLOCK) * (BLOCK + FLOAT32), LINE) * LINE


@Step
def to_codes(share: Share, x: Matrix, out: Matrix) -> None:
    round_rows(share, x, nowhere(), dense(nowhere(), 0, 0), out)


@Step
def linear(share: Share, x: Matrix, weights: Weights, out: Matrix) -> None:
    project_share(share, x, weights, dense(nowhere(), 0, 0), out)


@inlined
def own_part(share: Share, count: int) -> tuple[int, int]:
    """The span of so many things that is this share's."""
    return count * share.number // share.total, count * (share.number + 1) // share.total


@compiled
def round_rows(share: Share, x: Matrix, norm: Address, normed: Matrix, out: Matrix) -> None:
    """Normalise the rows of `x`. Write them to `normed` and their codes to `out`, where present.

    `norm` has the factors, the shifts and epsilon of a layer norm, or is nowhere.
    """
    spare = dense(share.scratch, 1, pieces(x.width, BLOCK) * BLOCK)
    for row in range(*own_part(share, x.height)):
        source = at(x, row, 0)
        if norm:
            _normalise(rows(x, row, 1), norm, rows(normed, row, 1) if normed.address else spare)
            source = at(normed, row, 0) if normed.address else spare.address
        if out.address:
            _round_row(source, x.width, at(out, row, 0), share.scratch + spare.stride)


def rounding_scratch(width: int) -> int:
    """What a thread needs for `round_rows`."""
    return FLOAT32 * (width + 2 * BLOCK)


@compiled
def project_share(share: Share, x: Matrix, weights: Weights, added: Matrix, out: Matrix) -> None:
    """`project` for a share of all panels of all chunks of rows. A chunk stays in cache."""
    tiles, panels = pieces(x.height, HEIGHT), weights.panels
    chunks = pieces(tiles, max(min(_CHUNK_BYTES // x.stride, ROWS) // HEIGHT, 4))
    begin, end = own_part(share, chunks * panels)
    for chunk in range(begin // panels, pieces(end, panels)):
        start = tiles * chunk // chunks * HEIGHT
        count = tiles * (chunk + 1) // chunks * HEIGHT - start
        first, stop = max(begin - chunk * panels, 0), min(end - chunk * panels, panels)
        own = rows(added, start, count) if added.address else added
        project(
            rows(x, start, count), weights, first, stop, own, rows(out, start, count), share.scratch
        )


@linked
def project(
    x: Matrix, weights: Weights, first: int, stop: int, added: Matrix, out: Matrix, scratch: Address
) -> None:
    """Apply some panels to the codes `x`, and add `added`. If `out` holds bytes, it gets codes."""
    check(x.height == out.height <= ROWS and x.width >= (BLOCK + FLOAT32) * weights.blocks)
    sums, values = dense(scratch, ROWS, BLOCK), dense(scratch + SCRATCH // 2, ROWS, BLOCK)
    for panel in range(first, stop):
        for half in range(1 + weights.gated):
            own = values if half else sums
            _panel(x, weights, panel + half * weights.panels, own.address)
        for column in range(0, BLOCK, LENGTH):
            scales = weights.scales + FLOAT32 * (2 * BLOCK * panel + column)
            scale, bias = read(scales), read(scales + FLOAT32 * BLOCK)
            for row in range(x.height):
                v = read(at(sums, row, column)) * scale + bias
                if weights.activation != NO_ACTIVATION:
                    v = roughly(v, weights.activation)
                if weights.gated:
                    theirs = scales + FLOAT32 * 2 * BLOCK * weights.panels
                    v = v * (
                        read(at(values, row, column)) * read(theirs)
                        + read(theirs + FLOAT32 * BLOCK)
                    )
                write(at(sums, row, column), v)
        start = panel * BLOCK
        for row in range(x.height):
            if out.size != FLOAT32:
                step = at(out, row, BLOCK * weights.panels + FLOAT32 * panel)
                codes.round_block(at(sums, row, 0), at(out, row, start), step)
                continue
            for column in range(0, min(BLOCK, out.width - start), LENGTH):
                v = read(at(sums, row, column))
                v = v + load(added, row, start + column) if added.address else v
                store(out, row, start + column, v)


@inlined
def _panel(x: Matrix, weights: Weights, panel: int, sums: Address) -> None:
    size = weights.blocks * STRIP_BLOCK
    for column in range(0, BLOCK, WIDTH):
        strip = weights.strips + (panel * BLOCK + column) // WIDTH * size
        for row in range(0, x.height, HEIGHT):
            # The first tiles fetch the next strip between them.
            fetched = row // HEIGHT * weights.blocks * FETCHED
            ahead = strip + (size + fetched if fetched < size else 0)
            last, out = min(HEIGHT, x.height - row) - 1, sums + FLOAT32 * (row * BLOCK + column)
            if last >= 4:
                codes.tile_of_6(at(x, row, 0), x.stride, last, strip, weights.blocks, out, ahead)
            elif last >= 2:
                codes.tile_of_4(at(x, row, 0), x.stride, last, strip, weights.blocks, out, ahead)
            else:
                codes.tile_of_2(at(x, row, 0), x.stride, last, strip, weights.blocks, out, ahead)


@inlined
def _round_row(source: Address, width: int, out: Address, spare: Address) -> None:
    """Write the codes of so many float32. `spare` has room for a block."""
    blocks = pieces(width, BLOCK)
    for block in range(blocks):
        own, left = source + FLOAT32 * BLOCK * block, width - BLOCK * block
        if left < BLOCK:
            for column in range(0, BLOCK, LENGTH):
                write(spare + FLOAT32 * column, splat(0))
            vectors.copy_bytes(own, spare, FLOAT32 * left)
            own = spare
        codes.round_block(own, out + BLOCK * block, out + (BLOCK * blocks + FLOAT32 * block))


@inlined
def _normalise(x: Matrix, norm: Address, out: Matrix) -> None:
    weights, sums, squares = dense(norm, 3, x.width), splat(0), splat(0)
    for column in range(0, x.width, LENGTH):
        sums = sums + load(x, 0, column)
    mean = total(sums) / x.width
    for column in range(0, x.width, LENGTH):
        v = load(x, 0, column) - splat(mean)
        squares = squares + v * v
    # Past the last column, each zero has added the square of the mean.
    variance = max(total(squares) - -x.width % LENGTH * mean * mean, 0) / x.width
    scale = splat(1 / math.sqrt(variance + vectors.read_real(at(weights, 2, 0))))
    for column in range(0, x.width, LENGTH):
        v = (load(x, 0, column) - splat(mean)) * scale
        store(out, 0, column, v * load(weights, 0, column) + load(weights, 1, column))


class Experts(NamedTuple):
    """The first of some MLPs, and the bytes from one's strips or scales to the next one's."""

    up: Weights
    down: Weights
    up_strips: int
    up_scales: int
    down_strips: int
    down_scales: int


@Step
def mixture(
    share: Share,
    x: Matrix,
    experts: Experts,
    won: Matrix,
    weights: Matrix,
    out: Matrix,
    chunks: int,
) -> None:
    """Add the winners' weighted outputs for the codes `x` to `out`.

    A share has one of so many `chunks` of the items, and one group of the experts. `out` has a row
    for each group and item.
    """
    groups, (group, chunk) = share.total // chunks, divmod(share.number, chunks)
    stop = x.height * (chunk + 1) // chunks
    pitch = (BLOCK + FLOAT32) * experts.up.panels
    items = Table(share.scratch + SCRATCH, ROWS)
    y = dense(items.address + INT64 * ROWS, ROWS, out.width)
    inputs = Matrix(y.address + ROWS * y.stride, ROWS, x.width, x.stride, 1, 1, nowhere())
    hidden = Matrix(inputs.address + ROWS * x.stride, ROWS, pitch, pitch, 1, 1, nowhere())
    nothing = dense(nowhere(), 0, 0)
    for expert in range(group, won.width, groups):
        up = _later(experts.up, expert * experts.up_strips, expert * experts.up_scales)
        down = _later(experts.down, expert * experts.down_strips, expert * experts.down_scales)
        item = x.height * chunk // chunks
        while item < stop:
            count = 0
            while item < stop and count < ROWS:
                if vectors.read_flag(at(won, item, expert)):
                    put(items, count, item)
                    vectors.copy_bytes(at(x, item, 0), at(inputs, count, 0), x.width)
                    count += 1
                item += 1
            if count == 0:
                break
            own = rows(hidden, 0, count)
            project(rows(inputs, 0, count), up, 0, up.panels, nothing, own, share.scratch)
            project(own, down, 0, down.panels, nothing, rows(y, 0, count), share.scratch)
            for row in range(count):
                weight = splat(vectors.read_real(at(weights, get(items, row), expert)))
                target = group * x.height + get(items, row)
                for column in range(0, out.width, LENGTH):
                    store(
                        out,
                        target,
                        column,
                        load(out, target, column) + weight * load(y, row, column),
                    )


def mixture_scratch(code_bytes: int, experts: Experts) -> int:
    """What a thread needs for `mixture`."""
    panels = (BLOCK + FLOAT32) * experts.up.panels + FLOAT32 * BLOCK * experts.down.panels
    return SCRATCH + ROWS * (INT64 + code_bytes + panels)


@inlined
def _later(w: Weights, strips: int, scales: int) -> Weights:
    return Weights(w.strips + strips, w.scales + scales, w.blocks, w.panels, w.activation, w.gated)
