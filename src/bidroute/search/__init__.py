"""What a routed model loses and gains against the stock one."""

from bidroute.search.report import Comparison, Row

__all__ = ["Comparison", "Row"]
