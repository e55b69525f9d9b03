"""The layer: a router decides, and only the experts that won run.

It is built from `routers/`, `experts/` and `core/`, and knows nothing of conversion.
"""

from bidroute.moe.mixture import MixtureOfExperts

__all__ = ["MixtureOfExperts"]
