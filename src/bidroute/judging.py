"""What `compare` returns."""

from bidroute.search.report import Comparison, Row

__all__ = ["Comparison", "Row"]
