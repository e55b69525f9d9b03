"""What `compare` and `report` return."""

from bidroute.search.report import Comparison, Gains, Row

__all__ = ["Comparison", "Gains", "Row"]
