"""Runtimes: ways to run a model. Each is one file, and `int8` shrinks experts' weights for any."""

from bidroute.runtimes.eager import Eager
from bidroute.runtimes.int8 import quantize_experts
from bidroute.runtimes.onnx import Onnx
from bidroute.runtimes.runtime import Runtime

RUNTIMES: dict[str, Runtime] = {"torch": Eager(), "onnx": Onnx(False), "onnx-int8": Onnx(True)}

__all__ = ["RUNTIMES", "Runtime", "quantize_experts"]
