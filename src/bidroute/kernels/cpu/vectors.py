"""A vector of float32 for Numba, and the few instructions that Python can't express.

LLVM lowers a vector of any length on any processor. Each function here emits its IR, and is called
from Numba without the first argument.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from bidroute.kernels.cpu.host import FEATURES, LANES

# Two registers, so that every chain of operations has another to overlap with.
LENGTH = 2 * LANES

type Vector = Any
# An integer in Python, and a true pointer to LLVM, whose optimiser drops some stores to integers.
type Address = Annotated[int, "address"]
type Builder = Any
type Value = Any

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT = ir.FloatType()
_BFLOAT = type("BFloat", (ir.Type,), {"_to_string": lambda _: "bfloat"})()  # llvmlite has none.
_FLOATS, _BITS, _HALVES = (ir.VectorType(each, LENGTH) for each in (_FLOAT, _I32, _I16))
_ROOT_OF_HALF = 0x3F3504F3  # as the bits of a float32
_FUSABLE = ["contract"]  # A product and a sum may become one instruction.


class _Type(types.Type):
    """A Numba type that is one LLVM value."""


@register_model(_Type)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, own: _Type) -> None:
        super().__init__(manager, own, _FLOATS if own == vector else cgutils.voidptr_t)


vector, pointer = _Type("bidroute.Vector"), _Type("bidroute.Address")
real, whole, void = types.float32, types.int64, types.void


def _define(function: Any, emit: Callable[..., Value], *signatures: Any) -> None:
    def lower(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        result = emit(builder, *values)
        return context.get_dummy_value() if signature.return_type == void else result

    template = type("Template", (ConcreteTemplate,), {"key": function, "cases": signatures})
    infer_global(function, types.Function(template))
    for signature in signatures:
        lower_builtin(function, *signature.args)(lower)


def instruction(signature: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        _define(emit, emit, signature)
        return emit

    return decorate


def _elementwise(function: Any, emit: Callable[[Builder, Value, Value], Value]) -> None:
    """Define `function` for two vectors, and for a vector and a number."""

    def spread(b: Builder, *values: Value) -> Value:
        return emit(b, *(v if v.type == _FLOATS else splat(b, v) for v in values))

    _define(function, spread, vector(vector, vector), vector(vector, real), vector(real, vector))


_elementwise(operator.add, lambda b, u, v: b.fadd(u, v, flags=_FUSABLE))
_elementwise(operator.sub, lambda b, u, v: b.fsub(u, v, flags=_FUSABLE))
_elementwise(operator.mul, lambda b, u, v: b.fmul(u, v, flags=_FUSABLE))
_elementwise(operator.truediv, lambda b, u, v: b.fdiv(u, v))
_elementwise(min, lambda b, u, v: b.select(b.fcmp_ordered("<", u, v), u, v))
_elementwise(max, lambda b, u, v: b.select(b.fcmp_ordered(">", u, v), u, v))


# Arithmetic.


@instruction(vector(real))
def splat(b: Builder, number: Value) -> Value:
    return shuffle(b, b.insert_element(_FLOATS(None), number, _I32(0)), [0] * LENGTH)


@instruction(vector(vector, vector, vector))
def where_positive(b: Builder, test: Value, yes: Value, no: Value) -> Value:
    return b.select(b.fcmp_ordered(">", test, _FLOATS(None)), yes, no)


@instruction(real(vector))
def total(b: Builder, v: Value) -> Value:
    while (half := v.type.count // 2) > 0:
        v = b.fadd(shuffle(b, v, range(half)), shuffle(b, v, range(half, 2 * half)))
    return b.extract_element(v, _I32(0))


@instruction(real(vector))
def highest(b: Builder, v: Value) -> Value:
    while (half := v.type.count // 2) > 0:
        low, high = shuffle(b, v, range(half)), shuffle(b, v, range(half, 2 * half))
        v = b.select(b.fcmp_ordered(">", low, high), low, high)
    return b.extract_element(v, _I32(0))


@instruction(vector(vector))
def as_exponent(b: Builder, v: Value) -> Value:
    """The float whose exponent field holds the lowest bits of `v`."""
    return b.bitcast(b.shl(b.bitcast(v, _BITS), _BITS(23)), _FLOATS)


@instruction(vector(vector))
def nearest_exponent(b: Builder, v: Value) -> Value:
    """The power of two that a positive `v` is nearest to, by their ratio."""
    return b.sitofp(b.ashr(b.sub(b.bitcast(v, _BITS), _BITS(_ROOT_OF_HALF)), _BITS(23)), _FLOATS)


@instruction(vector(vector))
def without_exponent(b: Builder, v: Value) -> Value:
    """`v` over that power."""
    fraction = b.and_(b.sub(b.bitcast(v, _BITS), _BITS(_ROOT_OF_HALF)), _BITS(2**23 - 1))
    return b.bitcast(b.add(fraction, _BITS(_ROOT_OF_HALF)), _FLOATS)


# bfloat16 is the upper half of a float32. A "pair" is two of them in the place of one float32.


@instruction(vector(vector))
def rounded(b: Builder, v: Value) -> Value:
    """Make the upper halves the nearest bfloat16, with ties to even. The lower halves are junk."""
    bits = b.bitcast(v, _BITS)
    odd = b.and_(b.lshr(bits, _BITS(16)), _BITS(1))
    nearest = b.add(bits, b.add(odd, _BITS(0x7FFF)))
    return b.bitcast(b.select(b.fcmp_unordered("uno", v, v), _BITS(0x7FC00000), nearest), _FLOATS)


@instruction(vector(vector, vector))
def pairs(b: Builder, first: Value, second: Value) -> Value:
    """Pair up the upper halves of two vectors."""
    low = b.lshr(b.bitcast(first, _BITS), _BITS(16))
    return b.bitcast(b.or_(low, b.and_(b.bitcast(second, _BITS), _BITS(0xFFFF0000))), _FLOATS)


@instruction(vector(vector, vector, vector))
def add_pair_products(b: Builder, sums: Value, u: Value, v: Value) -> Value:
    """Add the dot product of each pair of `u` with that of `v`."""
    if "avx512bf16" not in FEATURES or LANES != 16:  # So that any machine can test the callers.
        for operation, operand in (b.shl, 16), (b.and_, 0xFFFF0000):
            sides = (operation(b.bitcast(w, _BITS), _BITS(operand)) for w in (u, v))
            sums = b.fadd(sums, b.fmul(*(b.bitcast(side, _FLOATS) for side in sides)))
        return sums
    results, bfloats = [], ir.VectorType(_BFLOAT, 2 * LANES)
    for lanes in range(LANES), range(LANES, LENGTH):
        own, *factors = (shuffle(b, w, lanes) for w in (sums, u, v))
        operands = own, *(b.bitcast(factor, bfloats) for factor in factors)
        results.append(call(b, "llvm.x86.avx512bf16.dpbf16ps.512", own.type, *operands))
    return shuffle(b, results[0], range(LENGTH), results[1])


# Memory. Distances are in bytes, and an address is true unless it is `nowhere()`.

_define(operator.add, lambda b, address, offset: b.gep(address, [offset]), pointer(pointer, whole))
_define(bool, cgutils.is_not_null, types.boolean(pointer))


@instruction(pointer())
def nowhere(b: Builder) -> Value:
    return cgutils.voidptr_t(None)


def _accessors(numba_type: Any, stored: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @instruction(numba_type(pointer))
    def read(b: Builder, address: Value) -> Value:
        return load_as(b, address, stored)

    @instruction(void(pointer, numba_type))
    def write(b: Builder, address: Value, value: Value) -> None:
        store_as(b, address, value)

    return read, write


read, write = _accessors(vector, _FLOATS)
read_real, write_real = _accessors(real, _FLOAT)
read_whole, write_whole = _accessors(whole, _I64)


@instruction(vector(pointer))
def read_bfloat16(b: Builder, address: Value) -> Value:
    return b.bitcast(b.shl(b.zext(load_as(b, address, _HALVES), _BITS), _BITS(16)), _FLOATS)


@instruction(real(pointer))
def read_half(b: Builder, address: Value) -> Value:
    """One bfloat16."""
    return b.bitcast(b.shl(b.zext(load_as(b, address, _I16), _I32), _I32(16)), _FLOAT)


@instruction(void(pointer, vector))
def write_bfloat16(b: Builder, address: Value, v: Value) -> None:
    store_as(b, address, b.trunc(b.lshr(b.bitcast(rounded(b, v), _BITS), _BITS(16)), _HALVES))


@instruction(vector(pointer))
def read_int8(b: Builder, address: Value) -> Value:
    return b.sitofp(load_as(b, address, ir.VectorType(_I8, LENGTH)), _FLOATS)


@instruction(whole(pointer))
def read_flags(b: Builder, address: Value) -> Value:
    """`LENGTH` booleans, as the bits of an integer."""
    flags = load_as(b, address, ir.VectorType(_I8, LENGTH))
    return b.zext(
        b.bitcast(b.icmp_unsigned("!=", flags, flags.type(None)), ir.IntType(LENGTH)), _I64
    )


@instruction(whole(pointer))
def read_flag(b: Builder, address: Value) -> Value:
    return b.zext(load_as(b, address, _I8), _I64)


@instruction(void(pointer, whole))
def write_flag(b: Builder, address: Value, flag: Value) -> None:
    store_as(b, address, b.trunc(flag, _I8))


@instruction(whole(whole))
def lowest_bit(b: Builder, bits: Value) -> Value:
    return b.cttz(bits, cgutils.true_bit)


@instruction(pointer())
def spare_vector(b: Builder) -> Value:
    """Room for a vector, which lasts until the caller returns."""
    return b.bitcast(cgutils.alloca_once(b, _FLOATS), cgutils.voidptr_t)


@instruction(void(pointer, pointer, whole))
def copy_bytes(b: Builder, source: Value, target: Value, count: Value) -> None:
    cgutils.raw_memcpy(b, target, source, count, 1)


@instruction(void(pointer, whole, pointer, whole))
def transpose(b: Builder, source: Value, stride: Value, target: Value, new_stride: Value) -> None:
    """Copy a square of `LANES` rows of float32 to its transpose."""
    register, half = ir.VectorType(_FLOAT, LANES), LANES // 2
    rows = [load_as(b, b.gep(source, [b.mul(stride, _I64(n))]), register) for n in range(LANES)]
    # Each round swaps one bit of the row's number with the same bit of the column's.
    for bit in (1 << n for n in range(half.bit_length())):
        low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
        high = [lane + bit for lane in low]
        rows = [
            shuffle(b, rows[n & ~bit], high if n & bit else low, rows[n | bit])
            for n in range(LANES)
        ]
    for n, row in enumerate(rows):
        store_as(b, b.gep(target, [b.mul(new_stride, _I64(n))]), row)


@instruction(void(pointer))
def prefetch(b: Builder, address: Value) -> None:
    """Start fetching a line into the second level of cache. Any address is safe."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


@instruction(void(pointer))
def prefetch_to_write(b: Builder, address: Value) -> None:
    """The same into the first level, and away from any other core that has the line."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, _I32(1), _I32(3), _I32(1))


@instruction(whole(pointer))
def count_up(b: Builder, address: Value) -> Value:
    """Add 1 to a counter that threads share, and return what it was."""
    return b.atomic_rmw("add", b.bitcast(address, _I64.as_pointer()), _I64(1), "acq_rel")


@instruction(whole(pointer))
def read_count(b: Builder, address: Value) -> Value:
    """Read such a counter. What a thread wrote before it counted up can be read after this."""
    return b.load_atomic(b.bitcast(address, _I64.as_pointer()), "acquire", 8)


@instruction(types.boolean(types.boolean))
def rarely(b: Builder, condition: Value) -> Value:
    """`condition`, with a hint to keep the code that it guards out of the way."""
    return call(b, "llvm.expect.i1", condition.type, condition, cgutils.false_bit)


def load_as(b: Builder, address: Value, stored: Any) -> Value:
    return b.load(b.bitcast(address, stored.as_pointer()), align=1)


def store_as(b: Builder, address: Value, value: Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


def shuffle(b: Builder, first: Value, lanes: Iterable[int], second: Value = None) -> Value:
    chosen = list(lanes)
    return b.shuffle_vector(first, second or first, ir.VectorType(_I32, len(chosen))(chosen))


def call(b: Builder, name: str, result: Any, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)
