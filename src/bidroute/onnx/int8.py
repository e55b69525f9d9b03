"""Turns a graph's large products to int8, with a scale for each row of both factors.

ONNX Runtime's own quantiser gives a whole batch one scale, so each sample depends on the rest.
"""

import warnings
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

_INPUT_GRID = np.float32(1 / 127), np.uint8(128)  # the step and the zero of values from -1 to 1
# Without VNNI, x86 adds pairs of products in 16 bits, which weights of 8 bits would overflow.
_WEIGHT_STEPS = 64
_TINY = 1e-30


def quantize(model: ir.Model) -> None:
    """Rewrite each float32 product with a constant matrix, in the form that runtimes fuse."""
    inputs: dict[tuple[ir.Value, object], tuple[ir.Value, ir.Value]] = {}  # q, k and v share one
    weights: dict[tuple[ir.Value, bool], list[ir.Value]] = {}  # as do ALBERT's layers
    for node in list(model.graph.all_nodes()):
        if (weight := _weight_of(node)) is None:
            continue
        (x, _, *bias), graph, tape = node.inputs, node.graph, _Tape(model.graph)
        assert x is not None
        assert graph is not None
        if (x, graph) not in inputs:
            inputs[x, graph] = _rounded_rows(tape, x)
        rows, peaks = inputs[x, graph]
        if weight not in weights:
            weights[weight] = [tape.constant(each) for each in _rounded_weight(*weight)]
        matrix = tape.op("DequantizeLinear", *weights[weight], axis=1)
        product = tape.op("MatMul", tape.op("DequantizeLinear", rows, *_INPUT_GRID), matrix)
        y = tape.op("Mul", product, peaks)
        y = tape.op("Add", y, *bias) if any(bias) else y
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [y])
    if not weights:
        warnings.warn("The model has no linear layer to run in int8.", stacklevel=3)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


class _Tape:
    """Gathers new nodes. An array among their inputs becomes a constant of `graph`."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.nodes: list[ir.Node] = []

    def op(self, kind: str, *inputs: Any, **attributes: int) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        self.nodes.append(ir.node(kind, values, attributes))
        return self.nodes[-1].outputs[0]

    def constant(self, array: Any) -> ir.Value:
        name = f"int8.{len(self._graph.initializers)}"
        value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
        self._graph.register_initializer(value)
        return value


def _rounded_rows(tape: _Tape, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each row over its largest magnitude, in 8 bits, and those magnitudes."""
    # ONNX Runtime skips a negative axis if there are no rows, as for an expert that won none.
    last = np.array([-1 if x.shape is None else len(x.shape) - 1], np.int64)
    highest, lowest, total = (tape.op(f"Reduce{way}", x, last) for way in ("Max", "Min", "Sum"))
    peaks = tape.op("Max", highest, tape.op("Neg", lowest), np.float32(_TINY))
    rows = tape.op("QuantizeLinear", tape.op("Div", x, peaks), *_INPUT_GRID)
    # A maximum may overlook a NaN, and rounding would hide it. A sum keeps it.
    return rows, tape.op("Add", peaks, tape.op("Sub", total, total))


def _rounded_weight(value: ir.Value, turned: bool) -> list[np.ndarray]:
    """[inputs, outputs] in whole steps, then each output's step and zero."""
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    weight = tensor.numpy().T if turned else tensor.numpy()
    scales = np.abs(weight).max(0).clip(_TINY) / np.float32(_WEIGHT_STEPS)
    steps = np.ascontiguousarray(np.rint(weight / scales), np.int8)
    return [steps, scales, np.zeros(len(scales), np.int8)]


def _weight_of(node: ir.Node) -> tuple[ir.Value, bool] | None:
    """If the node is a linear layer, its constant float32 weight, and whether that is turned."""
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    plain = (options.get("alpha", 1), options.get("beta", 1), options.get("transA", 0)) == (1, 1, 0)
    if node.op_type not in ("MatMul", "Gemm") or not plain or (value := node.inputs[1]) is None:
        return None
    turned, source = bool(options.get("transB")), value.producer()
    if source and source.op_type == "Transpose" and source.inputs[0]:  # left for a shared weight
        value, turned = source.inputs[0], not turned
    weight = ir.convenience.get_const_tensor(value)
    if weight is None or len(weight.shape) != 2 or weight.dtype != ir.DataType.FLOAT:
        return None
    return value, turned
