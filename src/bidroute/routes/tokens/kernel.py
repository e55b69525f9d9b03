"""One round of the token auction in three steps, where plain torch takes a hundred operators.

`bidder.py` and `joins.py` say what they compute. All is float32. `x` has a row
for each of the n places of each sample, and a sample's tokens come before its filler, of size 0.
"""

import math
from typing import NamedTuple

from bidroute.kernels.cpu import products
from bidroute.kernels.cpu.activations import NAMES, activate
from bidroute.kernels.cpu.launch import Share, Step, compiled, inlined
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    Matrix,
    at,
    columns,
    copy,
    dense,
    end_of,
    load,
    pieces,
    rows,
    store,
    transposed,
)
from bidroute.kernels.cpu.products import ROWS, WIDTH, Hints, multiply
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    nowhere,
    read_real,
    read_whole,
    splat,
    total,
    where_positive,
    write_real,
    write_whole,
)

_GELU = NAMES.index("gelu")
_CHUNK = 96  # Normalised tokens go to the bidder so many at a time, while they are in cache.
_EPSILON, _TINY = 1e-5, 1e-20  # layer_norm's, and `join`'s


class Bidder(NamedTuple):
    """The parameters of a `TokenBidder`, in order. A vector is one row."""

    own_weight: Matrix
    own_bias: Matrix
    context_weight: Matrix
    context_bias: Matrix
    readout: Matrix


class Tokens(NamedTuple):
    """All but `x` are [b, n]."""

    x: Matrix
    sizes: Matrix
    sensitivities: Matrix
    squares: Matrix  # of their lengths


class Places(NamedTuple):
    """As in a `Group`."""

    sizes: Matrix
    places: Matrix
    owners: Matrix


def scratch_bytes(length: int, dim: int, hidden: int) -> int:
    """What a thread needs for any step."""
    appraising = (_CHUNK + 2) * dim + (length + 1) * hidden
    numbers = max(appraising, (ROWS + 6) * WIDTH, 3 * length)
    return products.SCRATCH + FLOAT32 * pieces(numbers, WIDTH) * WIDTH


@Step
def appraise(share: Share, tokens: Tokens, bidder: Bidder, max_log: int, last: int) -> None:
    """Write the sensitivities and squares of one sample."""
    sample, dim, hidden = share.number, tokens.x.width, bidder.readout.width
    x = _sample(tokens, sample)
    normed = dense(share.scratch + products.SCRATCH, _CHUNK, dim)
    context = dense(end_of(normed), 2, dim)  # the token that is read, and the mean one
    gate = dense(end_of(context), 1, hidden)
    own = dense(end_of(gate), x.height, hidden)
    carried = 0.0
    for token in range(x.height):
        carried += _get(tokens.sizes, sample, token)
    _clear(context)
    read = x.height - 1 if last else 0

    for start in range(0, x.height, _CHUNK):
        chunk = rows(x, start, _CHUNK)
        for row in range(chunk.height):
            first, square = _moments(chunk, row)
            _set(tokens.squares, sample, start + row, square)
            mean = first / dim
            shift = splat(mean)
            scale = splat(1 / math.sqrt(max(square / dim - mean * mean, 0) + _EPSILON))
            part = splat(_get(tokens.sizes, sample, start + row) / carried)
            for column in range(0, dim, LENGTH):
                v = (load(chunk, row, column) - shift) * scale
                store(normed, row, column, v)
                store(context, 1, column, load(context, 1, column) + part * v)
        if start <= read < start + _CHUNK:
            copy(rows(normed, read - start, 1), context, False)
        _linear(share, rows(normed, 0, chunk.height), bidder.own_weight, rows(own, start, _CHUNK))
    _linear(share, dense(context.address, 1, 2 * dim), bidder.context_weight, gate)

    for token in range(x.height):
        sums = splat(0)
        for unit in range(0, hidden, LENGTH):
            v = load(own, token, unit) + load(bidder.own_bias, 0, unit)
            gated = (load(gate, 0, unit) + load(bidder.context_bias, 0, unit)) * splat(hidden**-0.5)
            sums = sums + activate(v, _GELU)[0] * load(bidder.readout, 0, unit) + v * gated
        log = min(max(total(sums), -max_log), max_log)
        _set(tokens.sensitivities, sample, token, math.exp(log))
    for token in range(x.height, tokens.sizes.width):
        _set(tokens.sensitivities, sample, token, 1)


@Step
def bid(
    share: Share, tokens: Tokens, log_level: Matrix, reach: int, bids: Matrix, partners: Matrix
) -> None:
    """Write the bids and partners of one strip of one sample's bidders."""
    strips = pieces(bids.width, WIDTH)
    sample, first = share.number // strips, share.number % strips * WIDTH
    x = _sample(tokens, sample)
    bidders, odd = _every_other(x, 2), _every_other(x, 1)
    strip = rows(bidders, min(first, bidders.height), WIDTH)
    dots = dense(share.scratch + products.SCRATCH, ROWS, WIDTH)
    # A bidder's square, sensitivity, 1 ÷ size, least harm, that partner and its own place lie along
    # one lane.
    lanes = dense(end_of(dots), 6, WIDTH)
    for lane in range(WIDTH):
        facts = _facts(tokens, sample, 2 * (first + lane + 1)) if lane < strip.height else (0, 0, 1)
        for row, value in enumerate((*facts, math.inf, 1.0, 2.0 * (first + lane + 1))):
            _set(lanes, row, lane, value)

    stop = min(first + strip.height + reach // 2 + 1, odd.height) if strip.height else 0
    for start in range(max(first - reach // 2, 0), stop, ROWS):
        some = rows(odd, start, min(ROWS, stop - start))
        _linear(share, some, strip, rows(dots, 0, some.height))
        for lane in range(0, strip.height, LENGTH):
            least, best = load(lanes, 3, lane), load(lanes, 4, lane)
            for row in range(some.height):
                place = 2 * (start + row) + 1
                square, sensitivity, inverse = _facts(tokens, sample, place)
                apart = load(lanes, 0, lane) + splat(square) - load(dots, row, lane) * 2
                harm = apart * (load(lanes, 1, lane) + splat(sensitivity))
                harm = harm / (load(lanes, 2, lane) + splat(inverse))
                gap = load(lanes, 5, lane) - splat(place)
                beyond = max(gap, splat(0) - gap) - splat(reach)
                harm = where_positive(beyond, splat(math.inf), harm)
                best = where_positive(least - harm, splat(place), best)
                least = min(harm, least)
            store(lanes, 3, lane, least)
            store(lanes, 4, lane, best)

    carried = weighted = 0.0
    for token in range(1, x.height):
        carried += _get(tokens.sizes, sample, token)
        weighted += _get(tokens.sizes, sample, token) * _get(tokens.sensitivities, sample, token)
    level = math.exp(_get(log_level, 0, 0)) * carried / weighted
    for lane in range(min(WIDTH, bids.width - first)):
        offer = _get(lanes, 3, lane) * level if lane < strip.height else math.inf
        _set(bids, sample, first + lane, offer)
        write_whole(at(partners, sample, first + lane), int(_get(lanes, 4, lane)))


@Step
def join(
    share: Share,
    tokens: Tokens,
    before: Places,
    carriers: Matrix,
    powers: Matrix,
    after: Places,
    out: Matrix,
) -> None:
    """Write one sample's joined tokens, and their places. A bidder's carrier is 0 if it stays."""
    sample, width = share.number, after.sizes.width
    x, means = _sample(tokens, sample), rows(out, sample * width, width)
    # Each token's slot and weight, and each slot's total weight.
    notes = dense(share.scratch + products.SCRATCH, 3, tokens.sizes.width)
    for slot in range(width):
        _set(after.sizes, sample, slot, 0)
        write_whole(at(after.places, sample, slot), 0)
        _set(notes, 2, slot, 0)

    kept = 0
    for token in range(x.height):
        if not _carrier(carriers, sample, token):
            _set(notes, 0, token, kept)
            place = read_whole(at(before.places, sample, token))
            write_whole(at(after.places, sample, kept), place)
            kept += 1
    for token in range(x.height):
        slot = int(_get(notes, 0, _carrier(carriers, sample, token) or token))
        size, sensitivity = _get(tokens.sizes, sample, token), _facts(tokens, sample, token)[1]
        weight = sensitivity ** _get(powers, 0, 0) * size ** _get(powers, 0, 1)
        _set(notes, 0, token, slot)
        _set(notes, 1, token, weight)
        _set(notes, 2, slot, _get(notes, 2, slot) + weight)
        _set(after.sizes, sample, slot, _get(after.sizes, sample, slot) + size)
    for place in range(after.owners.width):
        owner = read_whole(at(before.owners, sample, place))
        write_whole(at(after.owners, sample, place), int(_get(notes, 0, owner)) if kept else 0)

    # Those that stay come first, and write their rows. The losers then add to them.
    for adding in (False, True):
        for token in range(x.height):
            if (_carrier(carriers, sample, token) > 0) == adding:
                slot = int(_get(notes, 0, token))
                part = _get(notes, 1, token) / max(_get(notes, 2, slot), _TINY)
                _set(notes, 1, token, part)
                _scale(rows(x, token, 1), part, rows(means, slot, 1), adding)
    _clear(rows(means, kept, width))

    for slot in range(kept):  # From here on, its members' mean length.
        _set(notes, 2, slot, 0)
    for token in range(x.height):
        slot, length = int(_get(notes, 0, token)), math.sqrt(_get(tokens.squares, sample, token))
        _set(notes, 2, slot, _get(notes, 2, slot) + _get(notes, 1, token) * length)
    for token in range(1, x.height, 2):
        slot = int(_get(notes, 0, token))
        if _get(after.sizes, sample, slot) > _get(tokens.sizes, sample, token):
            mean = rows(means, slot, 1)
            shrinkage = (_get(notes, 2, slot) + _TINY) / (math.sqrt(_moments(mean, 0)[1]) + _TINY)
            _scale(mean, shrinkage ** _get(powers, 0, 2), mean, False)


@compiled
def _sample(tokens: Tokens, sample: int) -> Matrix:
    """The rows of its real tokens."""
    length = count = tokens.sizes.width
    while count > 0 and _get(tokens.sizes, sample, count - 1) == 0:
        count -= 1
    return rows(tokens.x, sample * length, count)


@inlined
def _every_other(m: Matrix, first: int) -> Matrix:
    height = max(m.height - first + 1, 0) // 2
    address = m.address + first * m.stride
    return Matrix(address, height, m.width, 2 * m.stride, m.step, m.size, nowhere())


@inlined
def _facts(tokens: Tokens, sample: int, token: int) -> tuple[float, float, float]:
    square, sensitivity = (
        _get(tokens.squares, sample, token),
        _get(tokens.sensitivities, sample, token),
    )
    return square, sensitivity, 1 / _get(tokens.sizes, sample, token)


@compiled
def _carrier(carriers: Matrix, sample: int, token: int) -> int:
    return 0 if token % 2 or not token else int(read_whole(at(carriers, sample, token // 2 - 1)))


@compiled
def _linear(share: Share, x: Matrix, weight: Matrix, out: Matrix) -> None:
    """Write `x @ weight.T` to the left of `out`."""
    hints = Hints(x.height <= products.FEW, False, nowhere(), 0, 0)
    for first in range(0, weight.height, WIDTH):
        strip = transposed(rows(weight, first, WIDTH))
        multiply(x, strip, columns(out, first, strip.width), False, hints, share.scratch)


@compiled
def _moments(m: Matrix, row: int) -> tuple[float, float]:
    """The sum of a row, and of its squares."""
    sums = squares = splat(0)
    for column in range(0, m.width, LENGTH):
        v = load(m, row, column)
        sums, squares = sums + v, squares + v * v
    return total(sums), total(squares)


@compiled
def _scale(row: Matrix, factor: float, out: Matrix, add: bool) -> None:
    for column in range(0, row.width, LENGTH):
        v = load(row, 0, column) * splat(factor)
        store(out, 0, column, v + load(out, 0, column) if add else v)


@compiled
def _clear(m: Matrix) -> None:
    for row in range(m.height):
        for column in range(0, m.width, LENGTH):
            store(m, row, column, splat(0))


@inlined
def _get(m: Matrix, row: int, column: int) -> float:
    return float(read_real(at(m, row, column)))


@inlined
def _set(m: Matrix, row: int, column: int, value: float) -> None:
    write_real(at(m, row, column), value)
