"""A router and its auction as one step, for a few items. Importing this imports Numba.

In torch they are some twenty operators, each of which takes longer to call than all of this takes
to run. The step leaves to torch whatever depends on how that breaks a tie, and any NaN.
"""

import math
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.cpu import activations, crews
from bidroute.kernels.cpu.activations import activate, exp
from bidroute.kernels.cpu.launch import Share, Step, compiled, inlined, linked
from bidroute.kernels.cpu.matrices import (
    ABSENT,
    FLOAT32,
    Matrix,
    at,
    dense,
    end_of,
    flat,
    load,
    number_at,
    rows,
    store,
)
from bidroute.kernels.cpu.vectors import (
    LENGTH,
    Address,
    read_flag,
    read_real,
    splat,
    total,
    write_flag,
    write_real,
)
from bidroute.kernels.routing import MAX_LOG_BID, MIN_BID, Decider, Rules

_SOFTMAX, _SIGMOID, _VALUE = range(3)
_KINDS = {"softmax": _SOFTMAX, "sigmoid": _SIGMOID, "value": _VALUE}
_GELU = activations.NAMES.index("gelu")
# Where each float is among a call's numbers. The kernel sets the last if torch must decide.
_PRICE, _BID_SCALE, SCALE, SLACK, _UNDECIDED = range(0, 5 * FLOAT32, FLOAT32)


class Auction(NamedTuple):
    """`Rules`, with the addresses of rows of float32."""

    boost: Address
    tiebreak: Address  # or nowhere, as may the costs be
    costs: Address
    numbers: Address
    fewest: int
    most: int


class Router(NamedTuple):
    """A `Decider`. Its scale and slack are among the auction's numbers."""

    hidden: Matrix
    hidden_bias: Matrix
    weight: Matrix
    bias: Matrix
    auction: Auction
    kind: int
    norm: int


NO_ROUTER = (0,) * (4 * len(Matrix._fields) + len(Auction._fields) + 2)


class Routing(NamedTuple):
    """Each is dense, with a row for each item."""

    bids: Address
    won: Address
    weights: Address


@Step
def route(share: Share, x: Matrix, router: Router, out: Routing) -> None:
    decide(x, router, out, share.scratch)


@linked
def decide(x: Matrix, router: Router, out: Routing, scratch: Address) -> None:
    hidden, hidden_bias, weight, bias, rules, kind, norm = router
    count, numbers = weight.height, rules.numbers
    units = dense(scratch, 1, hidden.height)
    for item in range(x.height):
        features, won = rows(x, item, 1), out.won + item * count
        bids = dense(out.bids + item * count * FLOAT32, 1, count)
        weights = dense(out.weights + item * count * FLOAT32, 1, count)
        if kind == _VALUE:
            linear(features, hidden, hidden_bias, units)
            for column in range(0, units.width, LENGTH):
                store(units, 0, column, activate(load(units, 0, column), _GELU)[0])
            features = units
        linear(features, weight, bias, bids)
        _to_bids(bids, kind, numbers)
        choose(bids, rules, won, end_of(units))
        size = 0.0
        for expert in range(count):
            own = (1 if kind == _VALUE else number_at(bids, 0, expert)) * read_flag(won + expert)
            write_real(at(weights, 0, expert), own)
            size += own if norm == 1 else own * own
        size = size if norm == 1 else math.sqrt(size + read_real(numbers + SLACK))
        factor = read_real(numbers + SCALE) / (max(size, 1e-15) if norm else 1)
        for column in range(0, count, LENGTH):
            store(weights, 0, column, load(weights, 0, column) * splat(factor))


@compiled
def linear(x: Matrix, weight: Matrix, bias: Matrix, out: Matrix) -> None:
    for row in range(weight.height):
        y = dot(x, rows(weight, row, 1)) + (number_at(bias, 0, row) if bias.address else 0)
        write_real(at(out, 0, row), y)


@compiled
def dot(a: Matrix, b: Matrix) -> float:
    """Of two rows."""
    sums = splat(0)
    for column in range(0, a.width, LENGTH):
        sums = sums + load(a, 0, column) * load(b, 0, column)
    return total(sums)


@inlined
def _to_bids(logits: Matrix, kind: int, numbers: Address) -> None:
    low, high = math.inf, -math.inf
    for expert in range(logits.width):
        logit = number_at(logits, 0, expert)
        low, high = min(low, logit), max(high, logit)
        if math.isnan(logit):
            leave_undecided(numbers)
    shift = high if kind == _SOFTMAX else 0
    if not -MAX_LOG_BID < low - shift <= high - shift < MAX_LOG_BID:  # `exp` stops near there.
        leave_undecided(numbers)
    for column in range(0, logits.width, LENGTH):
        v = exp(load(logits, 0, column) - splat(shift))
        store(logits, 0, column, v / (v + 1) if kind == _SIGMOID else v)
    sums = splat(0)
    for column in range(0, logits.width if kind == _SOFTMAX else 0, LENGTH):
        sums = sums + load(logits, 0, column)
    for column in range(0, logits.width if kind == _SOFTMAX else 0, LENGTH):
        store(logits, 0, column, load(logits, 0, column) / splat(total(sums)))


@compiled
def choose(bids: Matrix, rules: Auction, won: Address, scratch: Address) -> None:
    """Hold one item's auction. The bids above the price win, but no fewer or more than allowed."""
    count, numbers, limits = bids.width, rules.numbers, dense(scratch, 1, bids.width)
    winners, price = 0, read_real(numbers + _PRICE)
    for expert in range(count):
        log = read_real(rules.boost + FLOAT32 * expert)
        log += read_real(rules.tiebreak + FLOAT32 * expert) if rules.tiebreak else 0
        limit = max(number_at(bids, 0, expert), MIN_BID) * read_real(numbers + _BID_SCALE)
        limit *= math.exp(log) if log else 1
        limit /= read_real(rules.costs + FLOAT32 * expert) if rules.costs else 1
        write_real(at(limits, 0, expert), limit)
        wins = 0 if number_at(limits, 0, expert) < price else 1  # So a NaN wins.
        write_flag(won + expert, wins)
        winners += wins
        if math.isnan(limit):
            leave_undecided(numbers)
    while winners < min(rules.fewest, rules.most) or winners > rules.most:
        # Take in the best loser, or drop the worst winner.
        joins = int(winners < rules.fewest)
        best, runner_up, chosen = -math.inf, -math.inf, 0
        for expert in range(count):
            if read_flag(won + expert) != joins:
                merit = number_at(limits, 0, expert) * (2 * joins - 1)
                if merit > best:
                    best, runner_up, chosen = merit, best, expert
                else:
                    runner_up = max(runner_up, merit)
        if best == -math.inf:  # Only NaN is left.
            return leave_undecided(numbers)
        write_flag(won + chosen, joins)
        winners += 2 * joins - 1
        if best == runner_up and rules.fewest <= winners <= rules.most:
            leave_undecided(numbers)


@inlined
def leave_undecided(numbers: Address) -> None:
    write_real(numbers + _UNDECIDED, 1)


def routed(x: Tensor, decider: Decider) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bids, the winners and their weights for `x` [items, dim], unless torch must decide."""
    if (found := router_of(decider, x.shape[1])) is None:
        return None
    router, numbers, count, scratch = found
    bids = x.new_empty((x.shape[0], count), dtype=torch.float32)
    won, weights = torch.empty_like(bids, dtype=torch.bool), torch.empty_like(bids)
    crews.run(
        route, 1, 0, scratch, flat(x), router, (bids.data_ptr(), won.data_ptr(), weights.data_ptr())
    )
    return None if numbers[-1] else (bids, won, weights)


def router_of(decider: Decider, dim: int) -> tuple[tuple[int, ...], array[float], int, int] | None:
    """A flat `Router`, its numbers, its count of experts and its scratch, if it takes `dim`."""
    bidder, rules, weighting = decider
    hidden, hidden_bias, weight, bias = [ABSENT if t is None else flat(t) for t in bidder[1:]]
    count, numbers = weight.height, numbers_of(rules, weighting.scale, weighting.slack)
    widths = (hidden.width, hidden.height) if hidden.address else (weight.width, weight.width)
    fits = widths == (dim, weight.width) and rules.boost.shape[0] == count >= rules.most
    if not fits or hidden_bias.width != hidden.height or bias.width not in (0, count):
        return None
    rest = *auction_of(rules, numbers), _KINDS[bidder.kind], weighting.norm
    return (
        (*hidden, *hidden_bias, *weight, *bias, *rest),
        numbers,
        count,
        FLOAT32 * (count + hidden.height),
    )


def numbers_of(rules: Rules, scale: float, slack: float) -> array[float]:
    """The floats of a call, since a step's arguments are integers."""
    return array("f", [float(rules.price), rules.bid_scale, scale, slack, 0])


def auction_of(rules: Rules, numbers: array[float]) -> tuple[int, ...]:
    """An `Auction`, flat."""
    rows = [
        0 if t is None else t.const_data_ptr() for t in (rules.boost, rules.tiebreak, rules.costs)
    ]
    return *rows, numbers.buffer_info()[0], rules.fewest, rules.most
