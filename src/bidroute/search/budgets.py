"""Finds the lowest budget whose loss is acceptable, from a few measurements."""

import math
from collections.abc import Callable

from bidroute.search.report import Row

_MOST_ROWS = 6
_CLOSE = 0.02  # budgets
_SLOPE = 8.0  # The log of a loss rises about this fast as the budget falls.
_AIM = 0.93  # A step aims at this share of the acceptable loss, so that it is likely to pass.
_LONGEST_STEP = 0.25


def search(
    measure: Callable[[float], Row],
    start: float,
    reach: tuple[float, float],
    max_loss: float,
    to_beat: float,
) -> None:
    """Measure budgets within `reach`, while another may be better, and faster than `to_beat`."""
    low, high = math.ceil(100 * reach[0]) / 100, reach[1]
    losses: dict[float, float] = {}
    compute = min(max(round(start, 2), low), high)
    for left in range(_MOST_ROWS - 1, -1, -1):
        row = measure(compute)
        losses[compute] = row.bound
        if losses[compute] > max_loss and row.speed_up < 0.9 * to_beat:
            return  # Whatever passes is slower still.
        good = min((each for each, loss in losses.items() if loss <= max_loss), default=None)
        bad = max((each for each, loss in losses.items() if loss > max_loss), default=None)
        floor = low if bad is None else bad + _CLOSE
        ceiling = high if good is None else good - _CLOSE
        if good is None and compute < high:
            floor = high if left == 1 else min(floor, high)
        guess = _guess(losses, good, bad, max_loss)
        if floor > ceiling + 1e-9 or (good is not None and good - guess < _CLOSE / 2):
            return
        compute = min(round(min(max(guess, floor), ceiling), 2), high)


def _guess(losses: dict[float, float], good: float | None, bad: float | None, most: float) -> float:
    """Where a line through the logs of the nearest losses comes to the acceptable one."""

    def log(compute: float) -> float:
        return math.log(min(max(losses[compute], most / 30, 1e-12), 1e3))

    aim = math.log(max(_AIM * most, 1e-12))
    if good is not None and bad is not None:
        share = (log(bad) - aim) / (log(bad) - log(good) or 1)
        return bad + min(max(share, 0.2), 1) * (good - bad)
    nearest, *others = sorted(losses, reverse=good is None)
    slope = (log(nearest) - log(others[0])) / (others[0] - nearest) if others else _SLOPE
    step = (log(nearest) - aim) / max(slope, _SLOPE / 4)
    return nearest + min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
