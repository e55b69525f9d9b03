"""A language model's block around its cache and its MLP, as two steps. It imports Numba."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.cpu import DTYPES, crews, int8
from bidroute.kernels.cpu.activations import rough_exp2
from bidroute.kernels.cpu.attention import LOG2_E
from bidroute.kernels.cpu.int8_steps import (
    Weights,
    code_bytes,
    codes_at,
    project_share,
    round_row,
    round_rows,
)
from bidroute.kernels.cpu.launch import Share, Step, compiled, inlined, own_part
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    FLOAT32,
    Matrix,
    Stack,
    at,
    columns,
    copy,
    dense,
    end_of,
    flat,
    load,
    matrix,
    of_expert,
    pieces,
    rows,
    store,
)
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    Address,
    nowhere,
    read,
    read_flag,
    read_real,
    splat,
    total,
    write,
    write_real,
)
from bidroute.kernels.decoder import DecoderCall, DecoderWeights, attention

_NO_STACK = Stack(ABSENT, 0)
_NO_CACHE: tuple[int, ...] = *ABSENT, 0, 0


class _Norm(NamedTuple):
    address: Address  # of the factors, and then epsilon. Or nowhere.
    width: int


class _Before(NamedTuple):
    qkv: Weights
    norm: _Norm
    query_norm: _Norm
    key_norm: _Norm
    size: int


class _After(NamedTuple):
    out: Weights
    norm: _Norm
    heads: int
    size: int


class _Cache(NamedTuple):
    """Keys or values: a matrix for each head, and the bytes from one sample's to the next's."""

    heads: Stack
    spacing: int


@Step
def before(
    share: Share,
    layers: _Before,
    x: Matrix,
    cosines: Stack,
    sines: Stack,
    buffer: Address,
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
) -> None:
    """In three phases. The tables have a matrix for each sample, and the outputs a row a token."""
    rounded, inner = codes_at(buffer, x.height, x.width), queries.width
    qkv = dense(end_of(rounded), x.height, inner + 2 * keys.width)
    if share.phase == 0:
        spare = dense(share.scratch, 1, x.width)
        for row in range(*own_part(share, x.height)):
            _normalise(rows(x, row, 1), layers.norm, spare)
            round_row(spare.address, x.width, at(rounded, row, 0), end_of(spare))
    elif share.phase == 1:
        project_share(share, rounded, layers.qkv, dense(nowhere(), 0, 0), qkv)
    else:
        for row in range(*own_part(share, x.height)):
            own = rows(qkv, row, 1)
            if layers.query_norm.address:
                q, k = columns(own, 0, inner), columns(own, inner, keys.width)
                _normalise(q, layers.query_norm, q)
                _normalise(k, layers.key_norm, k)
            if cosines.first.address:
                sample, token = divmod(row, cosines.first.height)
                cosine = rows(of_expert(cosines, sample), token, 1)
                sine = rows(of_expert(sines, sample), token, 1)
                for start in range(0, inner + keys.width, layers.size):
                    _rotate(columns(own, start, cosine.width), cosine, sine)
            copy(columns(own, 0, inner), rows(queries, row, 1), False)
            copy(columns(own, inner, keys.width), rows(keys, row, 1), False)
            copy(columns(own, inner + keys.width, keys.width), rows(values, row, 1), False)


@Step
def after(
    share: Share,
    layers: _After,
    x: Matrix,
    mixed: Matrix,
    keys: _Cache,
    values: _Cache,
    group: int,
    mask: Matrix,
    buffer: Address,
    y: Matrix,
    normed: Matrix,
) -> None:
    """In four phases. `mixed` has attention's output, or with `keys`, the queries to turn into it.

    Each key then serves a `group` of heads, and each sample has one query.
    """
    rounded, nothing = codes_at(buffer, x.height, mixed.width), dense(nowhere(), 0, 0)
    if share.phase == 0:
        for number in range(*own_part(share, x.height * layers.heads if group else 0)):
            sample, head = divmod(number, layers.heads)
            query = columns(rows(mixed, sample, 1), head * layers.size, layers.size)
            k, v = _head(keys, sample, head // group), _head(values, sample, head // group)
            flags = rows(mask, sample, 1) if mask.address else mask
            _attend(query, k, v, flags, share.scratch)
    elif share.phase == 1:
        round_rows(share, mixed, nowhere(), nothing, rounded)
    elif share.phase == 2:
        project_share(share, rounded, layers.out, x, y)
    else:
        for row in range(*own_part(share, x.height)):
            _normalise(rows(y, row, 1), layers.norm, rows(normed, row, 1))


@compiled
def _normalise(x: Matrix, norm: _Norm, out: Matrix) -> None:
    """An RMS norm of each stretch of a row that is as wide as the `norm`."""
    factors, epsilon = dense(norm.address, 1, norm.width), norm.address + FLOAT32 * norm.width
    for start in range(0, x.width, norm.width):
        own, target = columns(x, start, norm.width), columns(out, start, norm.width)
        squares = splat(0)
        for column in range(0, norm.width, LENGTH):
            v = load(own, 0, column)
            squares = squares + v * v
        scale = splat(1 / math.sqrt(total(squares) / norm.width + read_real(epsilon)))
        for column in range(0, norm.width, LENGTH):
            store(target, 0, column, load(own, 0, column) * scale * load(factors, 0, column))


@inlined
def _rotate(x: Matrix, cosine: Matrix, sine: Matrix) -> None:
    half = x.width // 2
    first, second = columns(x, 0, half), columns(x, half, half)
    for column in range(0, half, LENGTH):
        a, b = load(first, 0, column), load(second, 0, column)
        store(first, 0, column, a * load(cosine, 0, column) - b * load(sine, 0, column))
        later = half + column
        store(second, 0, column, b * load(cosine, 0, later) + a * load(sine, 0, later))


@inlined
def _head(cache: _Cache, sample: int, head: int) -> Matrix:
    m = of_expert(cache.heads, head)
    address = m.address + sample * cache.spacing
    return Matrix(address, m.height, m.width, m.stride, m.step, m.size, nowhere())


@inlined
def _attend(query: Matrix, keys: Matrix, values: Matrix, mask: Matrix, scratch: Address) -> None:
    """Replace one `query`, which is scaled so that a score is a power of 2, with what it gets."""
    scores = dense(scratch, 1, keys.height + LENGTH)
    best = -math.inf
    for key in range(keys.height):
        score = -math.inf
        if not mask.address or read_flag(at(mask, 0, key)):
            sums = splat(0)
            for column in range(0, query.width, LENGTH):
                sums = sums + load(query, 0, column) * load(keys, key, column)
            score = total(sums)
        write_real(at(scores, 0, key), score)
        best = max(best, score)
    for key in range(0, keys.height, LENGTH):
        write(at(scores, 0, key), rough_exp2(read(at(scores, 0, key)) - splat(best)))
    for column in range(0, query.width, LENGTH):
        sums, whole = splat(0), 1e-30  # With every key hidden, it gets zeros.
        for key in range(keys.height):
            if not mask.address or read_flag(at(mask, 0, key)):
                chance = read_real(at(scores, 0, key))
                sums, whole = sums + chance * load(values, key, column), whole + chance
        store(query, 0, column, sums * splat(1 / whole))


class Int8Decoder:
    """Call it as `decoder.reference`, on tokens and tables in one of the `DTYPES`."""

    def __init__(self, weights: DecoderWeights) -> None:
        self._rotates, self._branch, self._widths = weights.rotates, weights.branch, weights.widths
        self._size = weights.size
        (weight, bias), norms = weights.qkv, list(weights.norms)
        factors = torch.ones_like(bias)
        if norms[2:]:
            norms[2] = norms[2][0] * weights.scale * LOG2_E, norms[2][1]
        else:
            factors[: self._widths[0]] = weights.scale * LOG2_E
        qkv = int8.pack(weight, bias * factors, factors=factors)
        weight, bias = weights.out
        out = int8.pack(
            weight, bias * weights.branch, factors=torch.full_like(bias, weights.branch)
        )
        rows = [torch.cat([own, own.new_tensor([epsilon])]) for own, epsilon in norms]
        self._memory = qkv, out, rows  # which the addresses point into
        first, second, query, key = [*((t.data_ptr(), len(t) - 1) for t in rows), (0, 0), (0, 0)][
            :4
        ]
        self._before = *qkv.weights, *first, *query, *key, weights.size
        self._after = *out.weights, *second, weights.heads, weights.size
        self._scratch, self._flops = max(qkv.scratch, out.scratch), qkv.inputs * qkv.outputs // 4
        self._row_bytes = code_bytes(max(qkv.inputs, out.inputs)) + FLOAT32 * qkv.outputs

    def __call__(self, call: DecoderCall) -> Tensor:
        x, mask, size = call.x.contiguous(), call.mask, self._size
        (samples, tokens, _), (inner, shared, _), view = x.shape, self._widths, flat(x)
        flops, room = view.height * self._flops, view.height * self._row_bytes
        q = x.new_empty((samples, tokens, inner), dtype=torch.float32)
        # With one token, the two layouts are the same.
        shape = (samples, shared // size, 1) if tokens == 1 else (samples, tokens, shared // size)
        k, v = x.new_empty((*shape, size)), x.new_empty((*shape, size))
        tables = map(_table, call.tables) if self._rotates and call.tables else [_NO_STACK] * 2
        outputs = (
            Matrix(t.data_ptr(), view.height, shared, shared * view.size, view.size, view.size)
            for t in (k, v)
        )
        arguments = self._before, view, *tables, crews.BUFFERS.get(room), flat(q), *outputs
        crews.run(before, 3, flops, self._scratch, *arguments)

        if tokens > 1:
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        if call.update:
            k, v = call.update(k, v)
        if tokens == 1 and _attendable(k, v, mask, (samples, shape[1], size)):
            length, flags = k.shape[2], ABSENT
            if mask is not None:
                apart = mask.stride(0) if mask.shape[0] > 1 else 0
                flags = Matrix(mask.const_data_ptr(), samples, length, apart, mask.stride(3), 1)
            cached = _cache(k), _cache(v), inner // shared, flags
        else:
            q = q.view(samples, tokens, -1, size).transpose(1, 2)
            q = attention(q, k, v, mask, 1 / LOG2_E).contiguous()
            length, cached = 0, (_NO_CACHE, _NO_CACHE, 0, ABSENT)
        y, normed = torch.empty_like(x), torch.empty_like(x)
        scratch = max(self._scratch, FLOAT32 * LENGTH * pieces(length + LENGTH, LENGTH))
        arguments = (
            self._after,
            view,
            flat(q),
            *cached,
            crews.BUFFERS.get(room),
            flat(y),
            flat(normed),
        )
        crews.run(after, 4, flops, scratch, *arguments)
        return call.mlp(normed, y, self._branch)


def _table(table: Tensor) -> Stack:
    """One sample's may serve all."""
    return Stack(matrix(table), table.stride(0) * table.itemsize if table.shape[0] > 1 else 0)


def _cache(t: Tensor) -> tuple[int, ...]:
    """A `_Cache`, flat."""
    (_, _, length, width), (sample, head, row, _), size = t.shape, t.stride(), t.itemsize
    return t.const_data_ptr(), length, width, row * size, size, size, 0, head * size, sample * size


def _attendable(k: Tensor, v: Tensor, mask: Tensor | None, sizes: tuple[int, int, int]) -> bool:
    """Whether `after` can read what a cache has given, for so many samples, heads and features."""
    samples, heads, size = sizes
    shape = samples, heads, k.shape[2], size
    for t in k, v:
        plain = type(t) is Tensor and t.is_cpu and t.dtype in DTYPES
        if not plain or t.shape != shape or t.stride(3) != 1:
            return False
    if mask is None:
        return True
    return mask.dtype == torch.bool and mask.shape in (
        (samples, 1, 1, shape[2]),
        (1, 1, 1, shape[2]),
    )
