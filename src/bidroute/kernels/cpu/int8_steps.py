"""What each thread does in int8: round rows to codes, and multiply those with packed weights.

A matrix of codes has a row of bytes for each row of numbers: all its codes, then all its steps.
"""

import math
from typing import NamedTuple

from bidroute.kernels.cpu import codes, vectors
from bidroute.kernels.cpu.activations import roughly
from bidroute.kernels.cpu.codes import BLOCK, FETCHED, STRIP_BLOCK, UNITS, WIDTH_OF_1, WIDTH_OF_2
from bidroute.kernels.cpu.launch import Share, Step, compiled, inlined, linked, own_part
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    INT8,
    LINE,
    Matrix,
    Stack,
    at,
    check,
    copy,
    dense,
    load,
    number_at,
    of_expert,
    pieces,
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


@inlined
def codes_at(address: Address, height: int, width: int) -> Matrix:
    """The codes of so many rows of numbers, end to end."""
    return Matrix(address, height, code_bytes(width), code_bytes(width), INT8, INT8, nowhere())


@Step
def pack(share: Share, weights: Stack, count: int, strips: Address, steps: Matrix) -> None:
    """Round `count` matrices, each filled up with zeros to whole blocks on both sides.

    `steps` has a row for each panel, and gets the unit of each of its outputs.
    """
    blocks, panels = pieces(weights.first.width, BLOCK), pieces(weights.first.height, BLOCK)
    numbers = dense(share.scratch, 1, blocks * BLOCK)
    for panel in range(*own_part(share, count * panels)):
        own = rows(of_expert(weights, panel // panels), panel % panels * BLOCK, BLOCK)
        for row in range(BLOCK):
            for column in range(0, numbers.width, LENGTH):
                v = load(own, row, column) if row < own.height and column < own.width else splat(0)
                write(at(numbers, 0, column), v)
            step = codes.weight_step(numbers.address)
            for block in range(1, blocks):
                least = codes.weight_step(at(numbers, 0, block * BLOCK))
                step = least if least > step or math.isnan(least) else step
            unit = step / UNITS
            vectors.write_real(at(steps, panel, row), unit)
            strip, place = divmod(panel * BLOCK + row, WIDTH)
            for block in range(blocks):
                target = strips + ((strip * blocks + block) * STRIP_BLOCK + 4 * place)
                source = at(numbers, 0, block * BLOCK)
                units = UNITS if math.isnan(unit) else math.ceil(codes.weight_step(source) / unit)
                codes.round_weights(source, units * unit, units, target)


@Step
def linear(share: Share, x: Matrix, buffer: Address, weights: Weights, out: Matrix) -> None:
    """In two phases. The `buffer` gets the codes of `x`."""
    rounded, nothing = codes_at(buffer, x.height, x.width), dense(nowhere(), 0, 0)
    if share.phase == 0:
        round_rows(share, x, nowhere(), nothing, rounded)
    else:
        project_share(share, rounded, weights, nothing, out)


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
        elif x.size != FLOAT32:
            copy(rows(x, row, 1), spare, False)
            source = spare.address
        if out.address:
            round_row(source, x.width, at(out, row, 0), share.scratch + spare.stride)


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
        some, target = rows(x, start, count), rows(out, start, count)
        project(some, weights, first, stop, dense(nowhere(), 0, 0), own, target, share.scratch)


@linked
def project(
    x: Matrix,
    weights: Weights,
    first: int,
    stop: int,
    factors: Matrix,
    added: Matrix,
    out: Matrix,
    scratch: Address,
) -> None:
    """Apply some panels to the codes `x`. If `out` holds bytes, it gets codes.

    Otherwise each row is multiplied by its entry of `factors`, and `added` is added, where present.
    """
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
            if out.size == INT8:
                step = at(out, row, BLOCK * weights.panels + FLOAT32 * panel)
                codes.round_block(at(sums, row, 0), at(out, row, start), step)
                continue
            factor = splat(number_at(factors, row, 0) if factors.address else 1)
            for column in range(0, min(BLOCK, out.width - start), LENGTH):
                v = read(at(sums, row, column)) * factor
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
            elif last == 1 and column % WIDTH_OF_2 == 0:
                codes.tile_of_2(at(x, row, 0), x.stride, last, strip, weights.blocks, out, ahead)
            elif last == 0 and column % WIDTH_OF_1 == 0:
                codes.tile_of_1(at(x, row, 0), x.stride, last, strip, weights.blocks, out, ahead)


@inlined
def round_row(source: Address, width: int, out: Address, spare: Address) -> None:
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
