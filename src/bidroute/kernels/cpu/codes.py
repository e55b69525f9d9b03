"""The instructions of int8 arithmetic: rounding a block of a row or a weight, and a product.

A row is cut into blocks of `BLOCK` numbers. Each block has a step of its own, so an outlier costs
only its neighbours their precision, and no data is needed beforehand. A code is a whole number of
steps, plus 128, since x86 multiplies unsigned bytes with signed ones. Each block of an output's
weights has its own step too, which is a whole number of that output's unit.

Without VNNI, x86 sums products in 16 bits, and widening each sum takes as long as the product. Here
a sum is widened once a block. It runs over one half of the block: the first two of every four
numbers, or the last two. The norms of each half are bounded, in a row and in a weight, so by
Cauchy-Schwarz their product fits in 16 bits. Every processor gets the same whole numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from bidroute.kernels.cpu.host import BYTE_PRODUCTS, LANES, VNNI
from bidroute.kernels.cpu.products import WIDTH
from bidroute.kernels.cpu.vectors import (
    Builder,
    Value,
    call,
    instruction,
    load_as,
    pointer,
    real,
    shuffle,
    store_as,
    void,
    whole,
)

BLOCK, ZERO, LARGEST = 64, 128, 127
SHORT_SUMS = BYTE_PRODUCTS and not VNNI
# Rounding adds under 2.83 to a norm, and 202.83 × 160.83 is below 2 ** 15.
ROW_NORM, WEIGHT_NORM = 200, 158
UNITS = 256  # in the largest step of an output's weights
# A strip of weights has this many bytes for each block: where its sums start, 16 groups of 4
# weights, and the units in their step.
STRIP_BLOCK = (2 + BLOCK // 4) * WIDTH * 4
FETCHED = 256  # bytes that a tile fetches ahead for each block
# A tile of one or two rows is quicker than memory, which supplies several streams faster than one.
# So it takes up to this many outputs, from strips side by side.
WIDTH_OF_1, WIDTH_OF_2 = BLOCK, max(BLOCK // 2, WIDTH)

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT = ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_I32, LANES)
_SHORTS, _BYTES = ir.VectorType(_I16, 2 * LANES), ir.VectorType(_I8, 4 * LANES)
_FIRST_LEVEL, _SECOND_LEVEL = 3, 2  # of the cache, as LLVM names them
_SMALLEST_STEP = 1e-18  # Below this, squares would vanish.

binding.initialize_native_asmparser()


@instruction(void(pointer, pointer, pointer))
def round_block(b: Builder, source: Value, codes: Value, step: Value) -> None:
    """Write the codes and the step of the `BLOCK` float32 at `source`. A NaN gets into the step."""
    values = load_as(b, source, ir.VectorType(_FLOAT, BLOCK))
    size, nothing = _least_step(b, values, _sizes(b, values), ROW_NORM)
    store_as(b, step, b.fadd(size, nothing))
    # Adding 2 ** 23 leaves the nearest whole number in the lowest bits.
    scaled = b.fmul(values, _spread(b, b.fdiv(_FLOAT(1), size), BLOCK), flags=["contract"])
    shifted = b.fadd(scaled, _spread(b, _FLOAT(2**23 + ZERO), BLOCK), flags=["contract"])
    words = b.bitcast(shifted, ir.VectorType(_I32, BLOCK))
    store_as(b, codes, b.trunc(words, ir.VectorType(_I8, BLOCK)))


@instruction(real(pointer))
def weight_step(b: Builder, source: Value) -> Value:
    """The least step for a block of weights, or NaN. Two neighbours' products must fit 16 bits."""
    values = load_as(b, source, ir.VectorType(_FLOAT, BLOCK))
    pairs = b.fadd(values, shuffle(b, values, (lane ^ 1 for lane in range(BLOCK))))
    sizes = _larger(b, _sizes(b, values), _sizes(b, pairs))
    return b.fadd(*_least_step(b, values, sizes, WEIGHT_NORM))


@instruction(void(pointer, real, whole, pointer))
def round_weights(b: Builder, source: Value, step: Value, units: Value, column: Value) -> None:
    """Write a block of weights, in whole steps of so many `units`, to one `column` of a strip."""
    factor = b.mul(b.trunc(units, _I32), _I32(0x10001 if SHORT_SUMS else 1))  # for each half
    store_as(b, b.gep(column, [_I64(STRIP_BLOCK - 4 * WIDTH)]), factor)
    values = load_as(b, source, ir.VectorType(_FLOAT, BLOCK))
    # Adding this leaves the nearest whole number, with its sign, in the lowest bits.
    rounder = _spread(b, _FLOAT(1.5 * 2**23), BLOCK)
    shifted = b.fadd(b.fdiv(values, _spread(b, step, BLOCK)), rounder)
    codes = b.trunc(b.bitcast(shifted, ir.VectorType(_I32, BLOCK)), ir.VectorType(_I8, BLOCK))
    # Each sum starts where it makes up for the `ZERO` in every code of a row.
    sums = _halves(b, b.sext(codes, ir.VectorType(_I32, BLOCK)), b.add)
    first, last = (b.mul(each, _I32(-ZERO)) for each in sums)
    shorts = b.or_(b.and_(first, _I32(0xFFFF)), b.shl(last, _I32(16)))
    store_as(b, column, shorts if SHORT_SUMS else b.add(first, last))
    words = b.bitcast(codes, ir.VectorType(_I32, BLOCK // 4))
    for group in range(BLOCK // 4):
        place = b.gep(column, [_I64(4 * WIDTH * (group + 1))])
        store_as(b, place, b.extract_element(words, _I32(group)))


def _least_step(b: Builder, values: Value, sizes: Value, norm: int) -> tuple[Value, Value]:
    """The step that keeps `sizes` and each half's norm in bounds. Then 0, or NaN if one is."""
    larger = partial(_larger, b)
    squares, peak = _halves(b, b.fmul(values, values), b.fadd), larger(*_halves(b, sizes, larger))
    length = call(b, "llvm.sqrt.f32", _FLOAT, larger(*squares))
    size = larger(b.fmul(length, _FLOAT(1 / norm)), b.fmul(peak, _FLOAT(1 / LARGEST)))
    total = b.fadd(*squares)
    return larger(size, _FLOAT(_SMALLEST_STEP)), b.fsub(total, total)


def _halves(b: Builder, v: Value, combine: Callable[[Value, Value], Value]) -> list[Value]:
    """One number for each half of a block."""
    while (half := v.type.count // 2) >= 4:
        v = combine(shuffle(b, v, range(half)), shuffle(b, v, range(half, 2 * half)))
    v = combine(shuffle(b, v, [0, 2]), shuffle(b, v, [1, 3]))
    return [b.extract_element(v, _I32(lane)) for lane in range(2)]


def _larger(b: Builder, u: Value, v: Value) -> Value:
    return b.select(b.fcmp_ordered(">", u, v), u, v)


def _sizes(b: Builder, v: Value) -> Value:
    return call(b, f"llvm.fabs.v{BLOCK}f32", v.type, v)


def _tile(height: int, width: int = WIDTH) -> Callable[..., Any]:
    @instruction(void(pointer, whole, whole, pointer, whole, pointer, pointer))
    def tile(
        b: Builder,
        first: Value,
        pitch: Value,
        last: Value,
        strip: Value,
        blocks: Value,
        sums: Value,
        ahead: Value,
    ) -> None:
        """Write the product of some rows and `width` outputs to `sums`, which has `BLOCK` columns.

        A row has its codes and then its steps. Past the `last` row, a tile repeats that one.
        """

        def at(address: Value, *offsets: Value | int) -> Value:
            for offset in offsets:
                address = b.gep(address, [_I64(offset) if isinstance(offset, int) else offset])
            return address

        numbers = (
            b.select(b.icmp_signed("<", last, _I64(n)), last, _I64(n)) for n in range(height)
        )
        rows, registers = [at(first, b.mul(n, pitch)) for n in numbers], range(width // LANES)
        places = [[at(sums, 4 * (BLOCK * n + LANES * r)) for r in registers] for n in range(height)]
        for place in (place for row in places for place in row):
            store_as(b, place, _FLOATS(None))

        with cgutils.for_range(b, blocks) as loop:
            firsts = (b.add(loop.index, b.mul(blocks, _I64(n))) for n in range(width // WIDTH))
            strips = [at(strip, b.mul(each, _I64(STRIP_BLOCK))) for each in firsts]
            codes = b.mul(loop.index, _I64(BLOCK))
            step = b.add(b.mul(blocks, _I64(BLOCK)), b.mul(loop.index, _I64(4)))
            for line in range(0, FETCHED if height > 2 else 0, 64):
                address = at(ahead, b.mul(loop.index, _I64(FETCHED)), line)
                _prefetch(b, address, _SECOND_LEVEL)

            def group(number: int) -> list[Value]:
                starts = range(4 * WIDTH * number, 4 * WIDTH * (number + 1), 4 * LANES)
                for own in strips if height <= 2 else ():
                    for line in starts[:: 16 // LANES]:
                        _prefetch(b, at(own, line, STRIP_BLOCK), _FIRST_LEVEL)
                return [load_as(b, at(own, start), _WORDS) for own in strips for start in starts]

            totals = [group(0) for _ in rows]
            for number in range(BLOCK // 4):
                own = group(number + 1)
                for total, row in zip(totals, rows, strict=True):
                    four = _spread(b, load_as(b, at(row, codes, 4 * number), _I32), LANES)
                    total[:] = (_add_products(b, total[r], four, own[r]) for r in registers)
            units = group(BLOCK // 4 + 1)
            for total, row, targets in zip(totals, rows, places, strict=True):
                size = _spread(b, load_as(b, at(row, step), _FLOAT), LANES)
                for words, factors, place in zip(total, units, targets, strict=True):
                    part = b.fmul(
                        b.sitofp(_widened(b, words, factors), _FLOATS), size, flags=["contract"]
                    )
                    store_as(b, place, b.fadd(load_as(b, place, _FLOATS), part, flags=["contract"]))

    return tile


tile_of_1, tile_of_2 = _tile(1, WIDTH_OF_1), _tile(2, WIDTH_OF_2)
tile_of_4, tile_of_6 = _tile(4), _tile(6)


def _prefetch(b: Builder, address: Value, locality: int) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(locality), _I32(1))


def _add_products(b: Builder, sums: Value, codes: Value, weights: Value) -> Value:
    """Add four products to each word: to the whole of it, or with `SHORT_SUMS` two to each half.

    This is assembly, since LLVM would reorder the instructions, and run out of registers.
    """
    operands, kinds = [sums, codes, weights], [_WORDS] * 3
    if VNNI:
        text = f"{'{vex} ' * (LANES == 8)}vpdpbusd $3, $2, $0"
        return b.asm(ir.FunctionType(_WORDS, kinds), text, "=v,0,v,v", operands, True)
    if SHORT_SUMS:
        kind = ir.FunctionType(ir.LiteralStructType([_WORDS] * 2), kinds)
        text = "vpmaddubsw $4, $3, $1\nvpaddw $1, $0, $0"
        return b.extract_value(b.asm(kind, text, "=v,=v,0,v,v", operands, True), 0)
    wide = ir.VectorType(_I32, 4 * LANES)  # So that any machine can test the callers.
    products = b.mul(
        b.zext(b.bitcast(codes, _BYTES), wide), b.sext(b.bitcast(weights, _BYTES), wide)
    )
    for first in range(4):
        sums = b.add(sums, shuffle(b, products, range(first, 4 * LANES, 4)))
    return sums


def _widened(b: Builder, sums: Value, factors: Value) -> Value:
    """What `_add_products` has summed in each word, times `factors`, which x86 gives for free."""
    if not SHORT_SUMS:
        return b.mul(sums, factors)
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    return call(
        b, f"llvm.x86.{name}", _WORDS, b.bitcast(sums, _SHORTS), b.bitcast(factors, _SHORTS)
    )


def _spread(b: Builder, number: Value, count: int) -> Value:
    alone = b.insert_element(ir.VectorType(number.type, 1)(None), number, _I32(0))
    return shuffle(b, alone, [0] * count)
