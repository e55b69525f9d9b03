"""Which of the settings that were measured are good enough, and which is best."""

from typing import NamedTuple, TypeGuard

from bidroute.search.report import UNROUTED, Row
from bidroute.search.screening import WORTHWHILE

# Routes must make a runtime this many times as fast. Less may be the timing's noise.
CLEAR_GAIN = 1.05
# Two settings are timed apart, so their times may differ by this factor from noise alone.
_SAME_TIME = 1.1
_SAME_LOSS = 0.1  # Losses that differ by less than this share of `max_loss` are not worth any time.


class Standings(NamedTuple):
    """A view of a table's `rows`, which may still change."""

    rows: list[Row]
    max_loss: float

    def passes(self, row: Row | None) -> TypeGuard[Row]:
        """Whether it is good enough, with the allowance for the size of the sample."""
        return row is not None and row.bound <= self.max_loss

    def best(self) -> Row | None:
        """Of the rows that are good enough and about as fast as any, the one that loses least."""
        if (fastest := self.fastest()) is None:
            return None
        least = max(fastest.speed_up / _SAME_TIME, min(fastest.speed_up, WORTHWHILE))
        lowest = min(row.bound for row in self._finalists() if row.speed_up >= least)
        return self._replace(
            max_loss=min(lowest + _SAME_LOSS * self.max_loss, self.max_loss)
        ).fastest()

    def fastest(self, *routes: str) -> Row | None:
        """Of the rows that are good enough: those of these `routes`, or all."""
        return min(self._finalists(*routes), key=lambda row: row.milliseconds, default=None)

    def _finalists(self, *routes: str) -> list[Row]:
        # The stock model is the yardstick, and no setting.
        wanted = routes or {row.route for row in self.rows} - {"stock"}
        good = [row for row in self.rows if row.route in wanted and self.passes(row)]
        # Once auctions are held, a lower budget is faster, whatever a short timing says.
        ends: list[Row] = []
        for setting in dict.fromkeys((row.route, row.runtime) for row in good):
            own = [row for row in good if (row.route, row.runtime) == setting]
            ends += max(own, key=budget_of), min(own, key=budget_of)
        bars = {
            row.runtime: CLEAR_GAIN * row.speed_up for row in self.rows if row.route == UNROUTED
        }
        return [row for row in ends if not row.routes or row.speed_up >= bars.get(row.runtime, 0)]


def budget_of(row: Row) -> float:
    """Its compute, which for the stock model is 1."""
    return 1 if row.compute is None else row.compute
