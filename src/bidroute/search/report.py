"""A table of quality, FLOPs and time by setting."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from bidroute._utils.progress import columns
from bidroute.routes.registry import names_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNROUTED = "none"
_GAINS = "\nOf the speed-up, {:.2f}× is precision, {:.2f}× padding and {:.2f}× routing."


class Row(NamedTuple):
    """One setting of a model.

    Attributes:
        route: What bids, such as `"tokens"`, `"both"` or `"tokens+gates"`. It is `"stock"` for the
            stock model, and `"none"` for that model in another runtime.
        compute: The budget, or None for the stock model.
        loss: The share of the stock model's quality that is lost.
        allowance: How much more may be lost than this sample shows.
        flops: Of the whole model with the bids, as a mean of a few batches.
        milliseconds: For a mean batch.
        speed_up: The stock model's time over this one's, measured in turns.
        runtime: What runs it, such as `"torch-int8"`.
    """

    route: str
    compute: float | None
    loss: float
    allowance: float
    flops: float
    milliseconds: float
    speed_up: float
    runtime: str = "torch"

    @property
    def bound(self) -> float:
        """The loss with its allowance, which must be within `max_loss`."""
        return self.loss + self.allowance

    @property
    def routes(self) -> tuple[str, ...]:
        """The name of each route that bids."""
        return () if self.route in ("stock", UNROUTED) else names_in(self.route)


class Gains(NamedTuple):
    """Factors whose product is a setting's speed-up.

    Attributes:
        precision: What its runtime gains on the stock model.
        padding: What its routes add at their highest budget, where they skip only padding.
        routing: What its lower budget adds to that.
    """

    precision: float
    padding: float
    routing: float


@dataclass
class Comparison:
    """The stock model's row, then a row for each setting. It prints as a table.

    Attributes:
        rows: The `Row`s.
        caption: What the figures were measured on, and how.
        chosen: The row that `speed_up` chose.
    """

    rows: list[Row] = field(default_factory=list)
    caption: str = ""
    chosen: Row | None = None

    @property
    def gains(self) -> Gains | None:
        """Where the speed-up of the `chosen` row comes from."""
        if (chosen := self.chosen) is None:
            return None
        alike = [row for row in self.rows if row.runtime == chosen.runtime]
        precision = next((row.speed_up for row in alike if not row.routes), 1.0)
        full = max(
            (row for row in alike if row.route == chosen.route), key=lambda r: r.compute or 0
        )
        padding = max(full.speed_up / precision, 1)
        return Gains(precision, padding, chosen.speed_up / precision / padding)

    def to_dict(self) -> dict[str, Any]:
        """`chosen`, `gains`, `rows` and `caption`, as JSON can hold them."""

        def plain(row: Row) -> dict[str, Any]:
            # A broken setting loses all, and JSON has no infinity.
            loss = row.loss if math.isfinite(row.loss) else 1.0
            return row._asdict() | {"routes": list(row.routes), "loss": loss}

        return {
            "chosen": self.chosen and plain(self.chosen),
            "gains": self.gains and self.gains._asdict(),
            "rows": [plain(row) for row in self.rows],
            "caption": self.caption,
        }

    def record(self) -> list[Any]:
        """It in few bytes of JSON, for `from_record`."""
        return [self.rows, self.caption, self.chosen and self.rows.index(self.chosen)]

    @classmethod
    def from_record(cls, record: list[Any]) -> Comparison:
        entries, caption, chosen = record
        rows = [Row(*entry) for entry in entries]
        return cls(rows, caption, None if chosen is None else rows[chosen])

    def plot(self) -> Figure:
        """Draw quality against time, with a line for each route and runtime.

        It needs the extra `plot`.
        """
        from bidroute import plot

        curves: dict[str, list[tuple[float, float]]] = {}
        for row in self.rows:
            name = row.route if row.runtime == "torch" else f"{row.route}, {row.runtime}"
            curves.setdefault(name, []).append((row.milliseconds, 100 * (1 - row.loss)))
        drawn = plot.quality(
            curves, xlabel="milliseconds a batch", ylabel="quality, % of the stock model's"
        )
        if (chosen := self.chosen) is not None:
            point = chosen.milliseconds, 100 * (1 - chosen.loss)
            arrow: dict[str, Any] = {
                "textcoords": "offset points",
                "arrowprops": {"arrowstyle": "->"},
            }
            drawn.axes[0].annotate("chosen", point, (20, -20), **arrow)
        return drawn

    def __repr__(self) -> str:
        lines = [["route", "compute", "runtime", "loss", "", "GFLOPs", "ms", "speed-up", ""]]
        settings = [(row.route, row.runtime) for row in self.rows]
        for row in sorted(
            self.rows, key=lambda r: (settings.index((r.route, r.runtime)), -(r.compute or 0))
        ):
            lines.append(
                [
                    row.route,
                    "" if row.compute is None else f"{row.compute:.2f}",
                    row.runtime,
                    f"{row.loss:.2%}",
                    f"± {row.allowance:.2%}" if row.allowance else "",
                    figure(row.flops / 1e9),
                    figure(row.milliseconds),
                    f"{row.speed_up:.2f}×",
                    "chosen" if row is self.chosen else "",
                ]
            )
        shares = ""
        if (gains := self.gains) and self.chosen is not self.rows[0]:
            shares = _GAINS.format(*gains)
        return f"{columns(lines)}\n{self.caption}{shares}"


def figure(number: float) -> str:
    """Three digits, or all that come before the point."""
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"
