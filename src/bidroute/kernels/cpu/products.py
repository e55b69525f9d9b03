"""The one matrix product, which every step uses.

The right operand is a strip of at most `WIDTH` columns. A block of it at a time is packed into a
panel that stays in cache, whatever its dtype and strides. The left operand is read where it lies.
Each tile of the result, `HEIGHT` rows of it, is summed in registers.

The depth is counted in words of 32 bits: a float32, or where the left operand is bfloat16, a pair.
"""

from typing import NamedTuple

from bidroute.kernels.cpu import vectors
from bidroute.kernels.cpu.host import LANES, PAIRS, REGISTERS
from bidroute.kernels.cpu.launch import compiled, inlined, linked
from bidroute.kernels.cpu.matrices import (
    BFLOAT16,
    FLOAT32,
    INT8,
    LINE,
    Matrix,
    at,
    check,
    columns,
    copy,
    dense,
    load,
    load_downward,
    pieces,
    rows,
    transposed,
)
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    Address,
    Vector,
    add_pair_products,
    nowhere,
    prefetch,
    splat,
)

# A tile's sums take three quarters of the registers.
HEIGHT, WIDTH = 6, REGISTERS // 8 * LANES
# The most words in a panel's column, and the most rows in a product.
DEPTH, ROWS = 256, 256
# Up to this many rows don't repay packing.
FEW = 4

_WORD = 4
# Where the parts of the scratch memory start, and where it ends.
_STAGE = _WORD * DEPTH * WIDTH
_RESULT = _STAGE + _WORD * DEPTH * LANES
SCRATCH = _RESULT + _WORD * ROWS * WIDTH

Row = tuple[Vector, Vector]  # of a tile or a panel
Operands = tuple[Matrix, Matrix, Matrix, bool, tuple[Address, int]]


class Hints(NamedTuple):
    """How a product may save time."""

    few: bool  # The expert has too few rows to repay packing.
    cold: bool  # The left operand is not in cache yet.
    upcoming: Address  # As many bytes as `b` has will soon be read there. Or `nowhere()`.
    length: int  # Those bytes lie in pieces this long,
    pitch: int  # and this far from one's start to the next's.


@linked
def multiply(a: Matrix, b: Matrix, out: Matrix, add: bool, hints: Hints, scratch: Address) -> None:
    """Write or `add` `a @ b` to `out`, with `SCRATCH` bytes. `b` has dense rows or columns."""
    check(a.width == b.height and a.height == out.height <= ROWS and b.width == out.width <= WIDTH)
    check(a.height <= FEW or not hints.few)
    few = hints.few and b.step != b.size
    # Tiles write whole vectors of float32.
    direct = out.size == FLOAT32 and out.width % LENGTH == 0 and not few
    padded = b.width + -b.width % LENGTH
    result = out if direct else dense(scratch + _RESULT, a.height, padded)
    if few:
        _dots(a, transposed(b), result, hints.upcoming)
    else:
        depth = DEPTH * _WORD // a.size
        for start in range(0, b.height, depth):
            block = rows(b, start, depth)
            panel = block  # A few rows read a whole strip of float32 where it lies.
            if not (hints.few and a.size == b.size == FLOAT32 and b.width == WIDTH):
                panel = dense(scratch, pieces(block.height * a.size, _WORD), WIDTH)
                pack(block, a.size, panel, scratch + _STAGE)
            ahead = start * b.width * b.size
            size = block.height * b.width * b.size if hints.upcoming else 0
            adding = start > 0 or (add and direct)
            tiles(columns(a, start, depth), panel, result, adding, hints, ahead, size)
    if not direct:
        copy(columns(result, 0, b.width), out, add)


@linked
def pack(b: Matrix, size: int, panel: Matrix, stage: Address) -> None:
    """Copy `b` to a panel at `address`. With a `size` of BFLOAT16, two rows make a row of pairs."""
    if b.step != b.size:
        _pack_columns(transposed(b), size, panel, stage)
    elif PAIRS and size == BFLOAT16:
        for row in range(0, b.height, 2):
            for column in range(0, b.width, LENGTH):
                first = load_downward(b, row, column)
                second = load_downward(b, row + 1, column) if row + 1 < b.height else splat(0)
                if b.size == FLOAT32:
                    first, second = vectors.rounded(first), vectors.rounded(second)
                vectors.write(at(panel, row // 2, column), vectors.pairs(first, second))
    else:
        for row in range(b.height):
            for column in range(0, b.width, LENGTH):
                vectors.write(at(panel, row, column), load_downward(b, row, column))


@inlined
def _pack_columns(b: Matrix, size: int, panel: Matrix, stage: Address) -> None:
    """Each row of `b` becomes a column of `panel`, a square at a time."""
    for first in range(0, b.height, LANES):
        group = rows(b, first, LANES)
        if b.size != size or group.height < LANES or b.width * size % (_WORD * LANES):
            staged = Matrix(
                stage, LANES, DEPTH * _WORD // size, DEPTH * _WORD, size, size, nowhere()
            )
            copy(group, staged, False)
            group = staged
        for word in range(0, panel.height, LANES):
            source = at(group, 0, word * _WORD // size)
            vectors.transpose(source, group.stride, at(panel, word, first), panel.stride)


@compiled
def tiles(
    a: Matrix, panel: Matrix, out: Matrix, add: bool, hints: Hints, ahead: int, size: int
) -> None:
    """`a @ panel`. Meanwhile it fetches `size` upcoming bytes from `ahead` on, a line a word."""
    for row in range(0, a.height, HEIGHT):
        fetched = row // HEIGHT * panel.height * LINE
        fetch = panel.address, 0
        if fetched < size and hints.length == hints.pitch:
            fetch = hints.upcoming + (ahead + fetched), LINE
        elif fetched < size:
            _fetch_pieces(hints, ahead + fetched, ahead + min(fetched + panel.height * LINE, size))
        if hints.cold:
            for later in range(row + HEIGHT, min(row + 2 * HEIGHT, a.height)):
                address = at(a, later, 0)
                for offset in range(0, a.width * a.size, LINE):
                    prefetch(address + offset)
        operands = rows(a, row, HEIGHT), panel, rows(out, row, HEIGHT), add, fetch
        if PAIRS and a.size == BFLOAT16:
            _smallest_tile(operands, True)
        else:
            _smallest_tile(operands, False)


@inlined
def _fetch_pieces(hints: Hints, start: int, stop: int) -> None:
    """Fetch that span of the upcoming bytes. A tile's loop has no time to step over the gaps."""
    piece, inside = divmod(start, hints.length)
    for _ in range(start, stop, LINE):
        prefetch(hints.upcoming + (piece * hints.pitch + inside))
        inside += LINE
        if inside >= hints.length:
            piece, inside = piece + 1, 0


@inlined
def _smallest_tile(operands: Operands, paired: bool) -> None:
    """Each call here becomes a loop of its own, without the work that its constants rule out."""
    out, two_vectors = operands[2], WIDTH > LENGTH
    if two_vectors and out.width <= LENGTH:
        _tile(operands, 6, False, paired)
    elif out.height > 4:
        _tile(operands, 6, two_vectors, paired)
    elif out.height > 2:
        _tile(operands, 4, two_vectors, paired)
    else:
        _tile(operands, 2, two_vectors, paired)


@inlined
def _tile(operands: Operands, height: int, wide: bool, paired: bool) -> None:
    a, panel, out, add, (ahead, pace) = operands
    # Past its last row, a tile repeats that one.
    last = a.height - 1
    a0, a1, a2 = at(a, 0, 0), at(a, min(1, last), 0), at(a, min(2, last), 0)
    a3, a4, a5 = at(a, min(3, last), 0), at(a, min(4, last), 0), at(a, last, 0)
    for row in range(out.height):
        for offset in range(0, _WORD * WIDTH, LINE):
            vectors.prefetch_to_write(at(out, row, 0) + offset)
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0), splat(0)
    step = 2 * a.step if paired else a.step
    stride = panel.stride if height <= FEW else _WORD * WIDTH  # A constant is quicker.
    for word in range(panel.height):
        address, k = panel.address + word * stride, word * step
        b = vectors.read(address), vectors.read(address + _WORD * LENGTH)
        prefetch(ahead + word * pace)
        s0, s1 = _add(s0, a0 + k, b, paired), _add(s1, a1 + k, b, paired)
        s2, s3 = _add(s2, a2 + k, b, paired), _add(s3, a3 + k, b, paired)
        s4, s5 = _add(s4, a4 + k, b, paired), _add(s5, a5 + k, b, paired)
    # Sums that are never written are never computed.
    _write(out, 0, s0, add, wide)
    _write(out, 1, s1, add, wide)
    if height > 2:
        _write(out, 2, s2, add, wide)
        _write(out, 3, s3, add, wide)
    if height > 4:
        _write(out, 4, s4, add, wide)
        _write(out, 5, s5, add, wide)


@inlined
def _add(sums: Row, address: Address, b: Row, paired: bool) -> Row:
    a = splat(vectors.read_real(address))
    if paired:
        return add_pair_products(sums[0], a, b[0]), add_pair_products(sums[1], a, b[1])
    return sums[0] + a * b[0], sums[1] + a * b[1]


@inlined
def _write(out: Matrix, row: int, sums: Row, add: bool, wide: bool) -> None:
    if row < out.height:
        left = at(out, row, 0)
        vectors.write(left, sums[0] + vectors.read(left) if add else sums[0])
        if wide:
            right = left + _WORD * LENGTH
            vectors.write(right, sums[1] + vectors.read(right) if add else sums[1])


@compiled
def _dots(a: Matrix, b: Matrix, out: Matrix, upcoming: Address) -> None:
    """`a @ b.T` as dot products, four at a time, which go as fast as memory can supply `b`."""
    if b.size == INT8:  # It arrives so fast that the loop has no time to ask for its size.
        _dots_of_size(a, b, out, upcoming, INT8)
    else:
        _dots_of_size(a, b, out, upcoming, b.size)


@inlined
def _dots_of_size(a: Matrix, stored: Matrix, out: Matrix, upcoming: Address, size: int) -> None:
    check(stored.width == a.width and stored.step == size and not bool(stored.picks))
    b = Matrix(stored.address, stored.height, a.width, stored.stride, size, size, nowhere())
    last = b.height - 1
    # Rows that adjoin are fetched as one stream. Others are fetched side by side, a strip ahead.
    lead, pace, pitch = b.address + max(4 * b.stride, 4096), 4 * size, LENGTH * size
    if b.stride != b.width * size and upcoming:
        lead, pace, pitch = upcoming, size, b.stride
    for first in range(0, b.height, 4):
        for row in range(a.height):
            s0 = s1 = s2 = s3 = splat(0)
            for k in range(0, a.width, LENGTH):
                ahead = lead + (first * b.stride + k * pace)
                for n in range(4):
                    for offset in range(0, LENGTH * size, LINE):
                        prefetch(ahead + n * pitch + offset)
                v = load(a, row, k)
                s0 = s0 + v * load(b, first, k)
                s1 = s1 + v * load(b, min(first + 1, last), k)
                s2 = s2 + v * load(b, min(first + 2, last), k)
                s3 = s3 + v * load(b, min(first + 3, last), k)
            for n, sums in enumerate((s0, s1, s2, s3)):
                vectors.write_real(at(out, row, first + n), vectors.total(sums))
