"""The runtimes by name, in the order in which `speed_up` tries them."""

from bidroute.runtimes.onnx import Onnx, OnnxInt8
from bidroute.runtimes.runtime import Runtime
from bidroute.runtimes.torch_16 import TorchBfloat16, TorchFloat16
from bidroute.runtimes.torch_int8 import TorchInt8

RUNTIMES: dict[str, type[Runtime]] = {
    each.name: each for each in (Runtime, TorchInt8, TorchBfloat16, TorchFloat16, OnnxInt8, Onnx)
}
