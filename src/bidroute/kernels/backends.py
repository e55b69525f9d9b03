"""Where `asynchronous` used to be."""

from bidroute.kernels.gpu import asynchronous

__all__ = ["asynchronous"]
