"""A controller's two passes over a layer's bids, each as one step. Importing this imports Numba.

`pricing.penalty` and `pricing.demand` say what they compute, and do so wherever these cannot.
"""

import math
from array import array

import torch
from torch import Tensor

from bidroute.kernels.cpu import crews
from bidroute.kernels.cpu.launch import Share, Step, inlined, own_part
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    FLOAT32,
    Matrix,
    Table,
    at,
    dense,
    end_of,
    flat,
    get,
    load,
    number_at,
    pieces,
    put,
    store,
)
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    Address,
    Vector,
    nearest_exponent,
    read_flag,
    read_real,
    splat,
    total,
    where_positive,
    without_exponent,
    write,
    write_real,
)
from bidroute.kernels.routing import MIN_BID


@Step
def penalise(
    share: Share, bids: Matrix, rows: Matrix, tiny: Address, terms: Matrix, grad: Matrix
) -> None:
    """`rows` has each expert's weighted load, its threshold, and that times its weight."""
    least, width = read_real(tiny), bids.width
    ones = dense(share.scratch, 1, width)
    for column in range(0, width, LENGTH):
        store(ones, 0, column, splat(1))
    for item in range(*own_part(share, bids.height)):
        sums, loaded, paid = splat(0), splat(0), splat(0)
        for column in range(0, width, LENGTH):
            bid = _positive(load(bids, item, column), least)
            sums = sums + bid * load(ones, 0, column)
            loaded = loaded + bid * load(rows, 0, column)
        over = 1 / (total(sums) + 1e-15)
        balance = total(loaded) * over
        for column in range(0, width, LENGTH):
            bid = _positive(load(bids, item, column), least)
            # sigmoid(4 log(bid / threshold)), which is flat outside these bounds.
            ratio = min(max(load(rows, 1, column) / bid, 1e-5), 1e5)
            odds = (ratio * ratio) * (ratio * ratio)
            wins = 1 / (1 + odds)
            cost = load(rows, 2, column) * wins
            slope = where_positive(
                (ratio - 1e-5) * (1e5 - ratio), 4 * cost * (odds * wins) / bid, splat(0)
            )
            slope = slope + (load(rows, 0, column) - splat(balance)) * splat(over)
            store(grad, item, column, where_positive(bid - least, slope, splat(0)))
            paid = paid + cost
        write_real(at(terms, item, 0), balance + total(paid))


@inlined
def _positive(bid: Vector, least: float) -> Vector:
    """`least` stands for a bid that is lower, or no finite number."""
    return max(where_positive(1 + (bid - bid), bid, splat(0)), least)


@Step
def tally(
    share: Share,
    bids: Matrix,
    won: Matrix,
    real: Address,
    factors: Matrix,
    numbers: Address,
    fewest: int,
    bins: Table,
    loads: Table,
) -> None:
    """Count each expert's items, and after them the sound items and their tied bids.

    With `factors`, also count bids in `bins`, but for an item's best if its `fewest` winners are 1.
    """
    scale, centre = read_real(numbers), read_real(numbers + FLOAT32)
    finest, bin_width = read_real(numbers + 2 * FLOAT32), read_real(numbers + 3 * FLOAT32)
    count, middle = bids.width, bins.length / 2
    limits = dense(share.scratch, 1, pieces(count, LENGTH) * LENGTH)
    places = dense(end_of(limits), 1, limits.width)
    for item in range(bids.height):
        sums = splat(0)
        for column in range(0, count, LENGTH):
            sums = sums + load(bids, item, column)
        if math.isnan(total(sums)) or (bool(real) and not read_flag(real + item)):
            continue
        put(loads, count, get(loads, count) + 1)
        for expert in range(count):
            put(loads, expert, get(loads, expert) + read_flag(at(won, item, expert)))
        if not factors.address:
            continue
        for column in range(0, count, LENGTH):
            limit = max(load(bids, item, column), MIN_BID) * load(factors, 0, column) * scale
            write(at(limits, 0, column), limit)
            distance = _log(limit) - centre
            far = _log(1 + max(distance, 0 - distance) * (1 / finest)) * (1 / bin_width)
            place = where_positive(distance, far, 0 - far) + middle
            write(at(places, 0, column), min(max(place, 0), bins.length - 1))
        best, highest = -1, -math.inf
        for expert in range(count if fewest else 0):
            if number_at(limits, 0, expert) > highest:
                best, highest = expert, number_at(limits, 0, expert)
        tied = 0
        for expert in range(count):
            if expert != best:
                index = int(read_real(at(places, 0, expert)))
                put(bins, index, get(bins, index) + 1)
                if expert and number_at(limits, 0, expert) == number_at(limits, 0, expert - 1):
                    tied += 1
        put(loads, count + 1, get(loads, count + 1) + tied)


@inlined
def _log(x: Vector) -> Vector:
    """The series of 2 atanh, for what is left of `x` beside a power of two."""
    near = without_exponent(x)
    s = (near - 1) / (near + 1)
    t = s * s
    series = s * (2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9)))))
    return series + 0.6931471805599453 * nearest_exponent(x)


def penalty(bids: Tensor, rows: Tensor, tiny: float) -> tuple[Tensor, Tensor]:
    """The sum of the items' terms for contiguous float32 `bids`, and its gradient."""
    terms, grad, least = bids.new_empty(len(bids), 1), torch.empty_like(bids), array("f", [tiny])
    arguments = flat(bids), flat(rows), least.buffer_info()[0], flat(terms), flat(grad)
    crews.run(penalise, 1, 8 * bids.numel(), FLOAT32 * bids.shape[1], *arguments)
    return terms.sum(), grad


def counts(
    bids: Tensor,
    won: Tensor,
    real: Tensor | None,
    factors: Tensor | None,
    numbers: tuple[float, float, float, float],
    fewest: int,
    size: int,
) -> tuple[Tensor, Tensor]:
    """What `tally` counts, in so many bins and for the loads. All tensors are contiguous.

    The `numbers` are the bids' scale, the log of the price, and the bins' finest and usual width.
    """
    found = bids.new_zeros(size + bids.shape[1] + 2, dtype=torch.int64)
    (bins, loads), floats = found.split([size, bids.shape[1] + 2]), array("f", numbers)
    flags, own = (
        0 if real is None else real.const_data_ptr(),
        ABSENT if factors is None else flat(factors),
    )
    tables = (Table(t.data_ptr(), len(t)) for t in (bins, loads))
    arguments = flat(bids), flat(won), flags, own, floats.buffer_info()[0], fewest, *tables
    crews.run(tally, 1, 0, 2 * FLOAT32 * (bids.shape[1] + LENGTH), *arguments)
    return bins, loads
