"""Views of a tensor's memory. Their dtype is a value and no type, so one compilation serves all.

With `NUMBA_BOUNDSCHECK=1`, every access is checked.
"""

from typing import NamedTuple

from torch import Tensor

from bidroute.kernels.cpu import vectors
from bidroute.kernels.cpu.launch import CHECKED, compiled, inlined
from bidroute.kernels.cpu.vectors import LENGTH, Address, Vector, nowhere

FLOAT32, BFLOAT16, INT8, INT64 = 4, 2, 1, 8
LINE = 64  # bytes of cache that are fetched together
_ROWS_AHEAD = 12


class Matrix(NamedTuple):
    """Distances are in bytes."""

    address: Address
    height: int
    width: int
    stride: int  # from row to row
    step: int  # from column to column
    size: int  # of a number: FLOAT32, BFLOAT16, or for weights that are only read, INT8
    picks: Address = 0  # If there is one, a list that says which stored row each row is.


class Stack(NamedTuple):
    """A matrix for each expert."""

    first: Matrix
    spacing: int


class Table(NamedTuple):
    """A list of int64."""

    address: Address
    length: int


ABSENT = Matrix(0, 0, 0, 0, 0, FLOAT32)


def matrix(tensor: Tensor | None) -> Matrix:
    """View the last two dimensions of `tensor`, which must outlive the view."""
    if tensor is None:
        return ABSENT
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    step = strides[-1] if shape[-1] > 1 else 1  # torch leaves that of a lone column arbitrary.
    return Matrix(
        tensor.const_data_ptr(), shape[-2], shape[-1], strides[-2] * size, step * size, size
    )


def flat(tensor: Tensor) -> Matrix:
    """View a contiguous `tensor` as the rows along its last dimension."""
    width, size = tensor.shape[-1], tensor.itemsize
    return Matrix(tensor.const_data_ptr(), tensor.numel() // width, width, width * size, size, size)


def stack(tensor: Tensor) -> Stack:
    return Stack(matrix(tensor), tensor.stride(0) * tensor.element_size())


@inlined
def check(inside: bool) -> None:
    if CHECKED and not inside:
        raise IndexError("out of bounds")


@inlined
def pieces(total: int, size: int) -> int:
    """How many pieces of `size` cover `total`."""
    return (total + size - 1) // size


@inlined
def get(table: Table, index: int) -> int:
    check(0 <= index < table.length)
    return vectors.read_whole(table.address + INT64 * index)


@inlined
def put(table: Table, index: int, value: int) -> None:
    check(0 <= index < table.length)
    vectors.write_whole(table.address + INT64 * index, value)


@inlined
def part(table: Table, start: int, stop: int) -> Table:
    check(0 <= start <= stop <= table.length)
    return Table(table.address + INT64 * start, stop - start)


@inlined
def search(table: Table, value: int) -> int:
    """How many entries of a sorted table are below `value`."""
    low, high = 0, table.length
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if get(table, middle) < value else (low, middle)
    return low


@inlined
def dense(address: Address, height: int, width: int) -> Matrix:
    return Matrix(address, height, width, FLOAT32 * width, FLOAT32, FLOAT32, nowhere())


@inlined
def end_of(m: Matrix) -> Address:
    return m.address + m.height * m.stride


@inlined
def of_expert(stack: Stack, expert: int) -> Matrix:
    m = stack.first
    return Matrix(
        m.address + expert * stack.spacing, m.height, m.width, m.stride, m.step, m.size, nowhere()
    )


@inlined
def transposed(m: Matrix) -> Matrix:
    return Matrix(m.address, m.width, m.height, m.step, m.stride, m.size, m.picks)


@inlined
def rows(m: Matrix, start: int, count: int) -> Matrix:
    """`m[start : start + count]`"""
    check(0 <= start <= m.height)
    height = min(count, m.height - start)
    address, picks = m.address, m.picks
    if picks:
        picks = picks + INT64 * start
    else:
        address = address + start * m.stride
    return Matrix(address, height, m.width, m.stride, m.step, m.size, picks)


@inlined
def columns(m: Matrix, start: int, count: int) -> Matrix:
    """`m[:, start : start + count]`"""
    check(0 <= start <= m.width)
    width = min(count, m.width - start)
    return Matrix(m.address + start * m.step, m.height, width, m.stride, m.step, m.size, m.picks)


@inlined
def picked(m: Matrix, picks: Table) -> Matrix:
    """`m[picks]`, with no copy."""
    return Matrix(m.address, picks.length, m.width, m.stride, m.step, m.size, picks.address)


@inlined
def at(m: Matrix, row: int, column: int) -> Address:
    check(0 <= row < m.height and 0 <= column < m.width)
    if m.picks:
        row = vectors.read_whole(m.picks + INT64 * row)
    return m.address + row * m.stride + column * m.step


@inlined
def padded(m: Matrix, row: int, column: int, spare: Address) -> Address:
    """Where to read `m[row, column : column + LENGTH]`: near the edge, in a copy with zeros."""
    check(m.step == m.size)
    if not vectors.rarely(m.width - column < LENGTH):
        return at(m, row, column)
    vectors.write(spare, vectors.splat(0))
    vectors.copy_bytes(at(m, row, column), spare, (m.width - column) * m.size)
    return spare


@inlined
def load(m: Matrix, row: int, column: int) -> Vector:
    """`m[row, column : column + LENGTH]` in float32, with zeros past the last column."""
    address = padded(m, row, column, vectors.spare_vector())
    if m.size == FLOAT32:
        return vectors.read(address)
    return vectors.read_bfloat16(address) if m.size == BFLOAT16 else vectors.read_int8(address)


@inlined
def store(m: Matrix, row: int, column: int, v: Vector) -> None:
    """The reverse of `load`."""
    check(m.step == m.size != INT8)
    address = target = at(m, row, column)
    ragged = vectors.rarely(m.width - column < LENGTH)
    if ragged:
        target = vectors.spare_vector()
    if m.size == FLOAT32:
        vectors.write(target, v)
    else:
        vectors.write_bfloat16(target, v)
    if ragged:
        vectors.copy_bytes(target, address, (m.width - column) * m.size)


@inlined
def load_downward(m: Matrix, row: int, column: int) -> Vector:
    """`load`, for a caller that walks down a strip, which the processor doesn't foresee."""
    below = at(m, min(row + _ROWS_AHEAD, m.height - 1), column)
    vectors.prefetch(below)
    if LENGTH * FLOAT32 > LINE:
        vectors.prefetch(below + (LENGTH * m.size - 1))
    return load(m, row, column)


@inlined
def store_downward(m: Matrix, row: int, column: int, v: Vector) -> None:
    """`store`, for a caller that walks down a strip, which the processor doesn't foresee."""
    below = at(m, row, column) + _ROWS_AHEAD * m.stride
    vectors.prefetch_to_write(below)
    if LENGTH * FLOAT32 > LINE:
        vectors.prefetch_to_write(below + (LENGTH * m.size - 1))
    store(m, row, column, v)


@compiled
def copy(source: Matrix, target: Matrix, add: bool) -> None:
    """Copy or add `source` to the top left of `target`, in the dtype of that."""
    for row in range(source.height):
        for column in range(0, source.width, LENGTH):
            v = load(source, row, column)
            store_downward(target, row, column, v + load(target, row, column) if add else v)


@inlined
def number_at(m: Matrix, row: int, column: int) -> float:
    """One entry of a matrix of floats."""
    address = at(m, row, column)
    return vectors.read_real(address) if m.size == FLOAT32 else vectors.read_half(address)


@inlined
def clear(m: Matrix) -> None:
    for row in range(m.height):
        for column in range(0, m.width, LENGTH):
            store(m, row, column, vectors.splat(0))
