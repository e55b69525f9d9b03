"""`Readout.features` and `Exit.bids` as one step, where plain torch takes twenty operators.

At batch 1, those would take a third as long as a block in int8. Importing this imports Numba.
"""

import math
from typing import NamedTuple

from torch import Tensor

from bidroute.kernels.cpu.launch import Crew, Share, Step, compiled
from bidroute.kernels.cpu.matrices import Matrix, at, dense, flat, load, number_at, rows, store
from bidroute.kernels.cpu.threads import worth
from bidroute.kernels.cpu.vectors import LENGTH, splat, write_real
from bidroute.routes.depth.exit import Exit
from bidroute.routes.depth.readout import PARTS


class _Bidder(NamedTuple):
    """The buffers of an `Exit` of these names. A vector is one row."""

    probe: Matrix
    probe_bias: Matrix
    starts: Matrix
    scales: Matrix
    rises: Matrix
    level: Matrix


def appraise(way_out: Exit, x: Tensor, views: Tensor, classes: bool) -> tuple[Tensor, Tensor]:
    """The features [b, 3 D] and bids [b], for `x` [b, L, D] and its `views` [b, 2 or 3, L]."""
    samples, _, dim = x.shape
    features, bids = views.new_empty(samples, PARTS * dim), views.new_empty(samples)
    tensors = [each.contiguous() for each in (x, views, features, bids)]
    buffers = [getattr(way_out, name).contiguous() for name in _Bidder._fields]
    crew = Crew(min(samples, worth(2 * PARTS * x.numel())), samples)
    _appraise(crew, _Bidder(*map(flat, buffers)), int(classes), *map(flat, tensors))
    return features, bids


@Step
def _appraise(
    share: Share,
    bidder: _Bidder,
    classes: int,
    x: Matrix,
    views: Matrix,
    features: Matrix,
    bids: Matrix,
) -> None:
    """Write one sample's features and bid."""
    sample, length, count = share.number, views.width, views.height // share.total
    parts = dense(at(features, sample, 0), features.width // x.width, x.width)
    _pool(rows(x, sample * length, length), rows(views, sample * count, count), parts)
    standing = _standing(bidder, rows(features, sample, 1), classes)
    log = number_at(bidder.level, 0, 0)
    for knot in range(bidder.starts.width):
        ramp = (standing - number_at(bidder.starts, 0, knot)) * number_at(bidder.scales, 0, knot)
        log += min(max(ramp, 0), 1) * number_at(bidder.rises, 0, knot)
    write_real(at(bids, 0, sample), math.nan if math.isnan(standing) else math.exp(log))


@compiled
def _pool(x: Matrix, views: Matrix, parts: Matrix) -> None:
    """Write each view's sum of the tokens. A part that has no view gets the real ones' maximum."""
    for part in range(parts.height):
        summed = part < views.height
        for column in range(0, x.width, LENGTH):
            store(parts, part, column, splat(0) if summed else load(parts, 1, column))
        for token in range(x.height):
            weight = number_at(views, part if summed else 1, token)
            for column in range(0, x.width if weight else 0, LENGTH):
                v, so_far = load(x, token, column), load(parts, part, column)
                store(parts, part, column, so_far + v * weight if summed else max(v, so_far))


@compiled
def _standing(bidder: _Bidder, features: Matrix, classes: int) -> float:
    """As `exit.standing`, of the probe's outputs."""
    best = second = -math.inf
    output = squares = 0.0
    for column in range(bidder.probe.width):
        output = float(number_at(bidder.probe_bias, 0, column))
        for row in range(features.width):
            output += number_at(features, 0, row) * number_at(bidder.probe, row, column)
        best, second = max(best, output), max(second, min(best, output))
        squares += output * output
    if bidder.probe.width == 1:
        return output
    return second - best if classes and not math.isnan(squares) else math.sqrt(squares)
