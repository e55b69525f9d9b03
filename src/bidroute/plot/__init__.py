"""Plots of training, budgets and usage. Needs the extra `plot`.

Each function returns a matplotlib `Figure`; call its `savefig`. None touches pyplot's state.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bidroute.plot needs matplotlib. Install bidroute with its extra, [plot]."
    ) from error

from bidroute.plot.curves import budget, expert_usage, quality, stops, training_curves
from bidroute.plot.tokens import joined_tokens

__all__ = ["budget", "expert_usage", "joined_tokens", "quality", "stops", "training_curves"]
