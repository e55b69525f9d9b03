"""The search for a setting: quality, time and the report, under `speed_up` and `compare`."""

from bidroute.search.report import Comparison, Gains, Row

__all__ = ["Comparison", "Gains", "Row"]
