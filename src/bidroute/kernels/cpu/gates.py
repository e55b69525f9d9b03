"""A published model's router, and the gate that prices its choices. Importing this imports Numba.

A token's choices are a row of experts' numbers and a row of their weights, from the highest down.
"""

import math
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.kernels.cpu import crews, routing
from bidroute.kernels.cpu.launch import Share, Step, compiled
from bidroute.kernels.cpu.matrices import (
    FLOAT32,
    INT64,
    Matrix,
    Table,
    at,
    dense,
    end_of,
    flat,
    get,
    number_at,
    put,
    rows,
)
from bidroute.kernels.cpu.routing import SLACK, Auction, choose, dot, linear
from bidroute.kernels.cpu.vectors import Address, nowhere, read_flag, read_real, write_real
from bidroute.kernels.routing import Gate


class Prices(NamedTuple):
    """A `Gate`, as addresses. Its least share is the slack among the auction's numbers."""

    auction: Auction
    by_token: Address  # or nowhere, if there is no gate
    by_expert: Address
    by_rank: Address
    by_weight: Address
    by_first: Address
    power: Address
    first: Address


NO_PRICES = (0,) * (len(Auction._fields) + len(Prices._fields) - 1)


@compiled
def top_k(
    x: Matrix, router: Matrix, normalizes: int, index: Table, weights: Matrix, scratch: Address
) -> None:
    """One token's choices, by a softmax over all experts or, if it `normalizes`, over those."""
    logits, highest, whole = dense(scratch, 1, router.height), 0.0, 0.0
    linear(x, router, dense(nowhere(), 0, 0), logits)
    for rank in range(index.length):
        chosen, best = 0, number_at(logits, 0, 0)
        for expert in range(1, logits.width):
            if number_at(logits, 0, expert) > best:
                chosen, best = expert, number_at(logits, 0, expert)
        highest = best if rank == 0 else highest
        put(index, rank, chosen)
        write_real(at(weights, 0, rank), math.exp(best - highest))
        write_real(at(logits, 0, chosen), -math.inf)
        whole += number_at(weights, 0, rank)
    for expert in range(0 if normalizes else logits.width):
        whole += math.exp(number_at(logits, 0, expert) - highest)
    for rank in range(index.length):
        write_real(at(weights, 0, rank), number_at(weights, 0, rank) / whole)


@compiled
def price(
    x: Matrix, token: int, gate: Prices, count: int, index: Table, weights: Matrix, scratch: Address
) -> None:
    """Give a token's losers the number `count`, and let its winners make up for their weights."""
    bids = dense(scratch, 1, index.length)
    won, before, after = end_of(bids), 1e-20, 1e-20
    for rank in range(index.length):
        before += abs(number_at(weights, 0, rank))
    size = math.sqrt(dot(x, x) / x.width + 2.0**-23)
    common = dot(x, dense(gate.by_token, 1, x.width)) / size
    common += read_real(gate.by_weight + FLOAT32) * math.log(before)
    common += read_real(gate.by_first) * read_flag(gate.first + token)
    for rank in range(index.length):
        share = abs(number_at(weights, 0, rank)) / before + read_real(gate.auction.numbers + SLACK)
        log = common + read_real(gate.by_rank + FLOAT32 * rank)
        log += read_real(gate.by_expert + FLOAT32 * get(index, rank))
        write_real(at(bids, 0, rank), math.exp(log + read_real(gate.by_weight) * math.log(share)))
    choose(bids, gate.auction, won, won + FLOAT32 * index.length)
    for rank in range(index.length):
        after += abs(number_at(weights, 0, rank)) * read_flag(won + rank)
    factor = (before / after) ** read_real(gate.power)
    for rank in range(index.length):
        wins = read_flag(won + rank)
        write_real(at(weights, 0, rank), number_at(weights, 0, rank) * factor * wins)
        put(index, rank, get(index, rank) if wins else count)


@Step
def sift(
    share: Share,
    x: Matrix,
    gate: Prices,
    count: int,
    given: Address,
    sizes: Matrix,
    out: Address,
    weights: Matrix,
) -> None:
    """Sort the choices that are `given`, whose weights are `sizes`, and `price` them."""
    k = sizes.width
    for token in range(x.height):
        old, index = Table(given + INT64 * k * token, k), Table(out + INT64 * k * token, k)
        for choice in range(k):
            size, rank = number_at(sizes, token, choice), 0
            if math.isnan(size) or not 0 <= get(old, choice) < count:
                routing.leave_undecided(gate.auction.numbers)
                return
            for other in range(k):
                theirs = number_at(sizes, token, other)
                rank += int(theirs > size or (theirs == size and other < choice))
            put(index, rank, get(old, choice))
            write_real(at(weights, token, rank), size)
        price(rows(x, token, 1), token, gate, count, index, rows(weights, token, 1), share.scratch)


def scratch_bytes(num_experts: int) -> int:
    """What `top_k` and `price` need."""
    return 3 * FLOAT32 * num_experts


def prices_of(gate: Gate) -> tuple[tuple[int, ...], array[float]]:
    """`Prices`, flat, and the numbers that must outlive them."""
    numbers = routing.numbers_of(gate.rules, 1, gate.least_share)
    addresses = [t.const_data_ptr() for t in gate[:7]]
    return (*routing.auction_of(gate.rules, numbers), *addresses), numbers


def sifted(x: Tensor, index: Tensor, weights: Tensor, gate: Gate) -> tuple[Tensor, Tensor] | None:
    """The choices after the `gate`, with float32 weights, unless torch must decide."""
    (prices, numbers), count = prices_of(gate), gate.by_expert.shape[0]
    out, kept = torch.empty_like(index), torch.empty_like(weights, dtype=torch.float32)
    tensors = index.const_data_ptr(), flat(weights), out.data_ptr(), flat(kept)
    crews.run(sift, 1, 0, scratch_bytes(count + index.shape[1]), flat(x), prices, count, *tensors)
    return None if numbers[-1] else (out, kept)
