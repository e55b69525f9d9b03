"""Runtimes: ways to run a model. `served` puts one in place. `int8` shrinks experts' weights."""

from bidroute.runtimes.int8 import quantize_experts
from bidroute.runtimes.registry import RUNTIMES
from bidroute.runtimes.runtime import Runtime
from bidroute.runtimes.served import set_runtime

__all__ = ["RUNTIMES", "Runtime", "quantize_experts", "set_runtime"]
