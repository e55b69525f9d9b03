"""A table of quality, FLOPs and time by budget."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bidroute._utils.progress import columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Row(NamedTuple):
    """One setting of a model.

    Attributes:
        route: `"stock"`, or what bids, such as `"tokens"`, `"both"` or `"tokens+gates"`.
        compute: The budget, or None for the stock model.
        loss: The share of the stock model's quality that is lost.
        allowance: How much more may be lost than this sample shows.
        flops: Of the whole model with the bids, as a mean of a few batches.
        milliseconds: For a batch. The rows that a choice rests on are timed on more of them.
        speed_up: The stock model's time over this one's, measured in turns.
    """

    route: str
    compute: float | None
    loss: float
    allowance: float
    flops: float
    milliseconds: float
    speed_up: float


@dataclass
class Comparison:
    """The stock model's row, then a row for each budget. It prints as a table.

    Attributes:
        rows: The `Row`s.
        caption: What the figures were measured on, and how.
        choice: The row that `speed_up` chose.
    """

    rows: list[Row] = field(default_factory=list)
    caption: str = ""
    choice: Row | None = None

    def plot(self) -> Figure:
        """Draw quality against time, with a line for each route. It needs the extra `plot`."""
        from bidroute import plot

        curves: dict[str, list[tuple[float, float]]] = {}
        for row in self.rows:
            curves.setdefault(row.route, []).append((row.milliseconds, 100 * (1 - row.loss)))
        return plot.quality(
            curves, xlabel="milliseconds a batch", ylabel="quality, % of the stock model's"
        )

    def __repr__(self) -> str:
        lines = [["route", "compute", "loss", "", "GFLOPs", "ms", "speed-up", ""]]
        for row in self.rows:
            lines.append(
                [
                    row.route,
                    "" if row.compute is None else f"{row.compute:.2f}",
                    f"{row.loss:.2%}",
                    f"± {row.allowance:.2%}" if row.allowance else "",
                    _figure(row.flops / 1e9),
                    _figure(row.milliseconds),
                    f"{row.speed_up:.2f}×",
                    "chosen" if row is self.choice else "",
                ]
            )
        return f"{columns(lines)}\n{self.caption}"


def _figure(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"
