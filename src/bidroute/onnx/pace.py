"""How fast ONNX Runtime multiplies here, which bounds what an export could gain."""

from functools import partial

import numpy as np
import onnx_ir as ir
import onnxruntime

from bidroute._utils.clock import seconds
from bidroute.onnx.int8 import quantize
from bidroute.onnx.session import session_options

_WIDTH, _CALLS = 768, 12


def product_pace(rows: int, int8: bool) -> float:
    """The FLOPs a second of one linear layer on so many `rows`, at best."""
    ones = np.ones((rows, _WIDTH), np.float32)
    x = ir.val("x", ir.DataType.FLOAT, ones.shape)
    weight = ir.val("w", const_value=ir.tensor(np.eye(_WIDTH, dtype=np.float32), name="w"))
    node = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT, ones.shape)])
    graph = ir.Graph(
        [x], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 20}, name="pace"
    )
    model = ir.Model(graph, ir_version=10)
    if int8:
        quantize(model)
    session = onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), session_options(), ["CPUExecutionProvider"]
    )
    quickest = min(seconds(partial(session.run, None), {"x": ones}, ()) for _ in range(_CALLS))
    return 2 * rows * _WIDTH**2 / max(quickest, 1e-9)
