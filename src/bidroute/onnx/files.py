"""Writes a traced graph."""

from pathlib import Path

import onnx_ir as ir

from bidroute._utils.passes import CHECK

# Protocol buffers end at 2 GiB, and the graph needs some of that.
_MOST_BYTES = 2_000_000_000


def write(model: ir.Model, path: Path) -> None:
    """Write `model` to `path`, with its weights beside it if one file cannot hold them."""
    graph = model.graph
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    for index, node in enumerate(graph.all_nodes()):
        if message := node.metadata_props.get(CHECK):  # A runtime's error names the node.
            node.name = f"{message} ({CHECK} {index})"
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    weights = (value.const_value for value in graph.initializers.values())
    large = sum(weight.nbytes for weight in weights if weight is not None) > _MOST_BYTES
    ir.save(model, path, external_data=f"{path.name}.data" if large else None)
