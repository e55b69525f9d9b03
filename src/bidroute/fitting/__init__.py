"""Teaches bidders what frozen experts are worth."""

from bidroute.fitting.loop import fit_bids

__all__ = ["fit_bids"]
