"""From a model and a batch to a file."""

import math
import os
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import assume
from bidroute._utils.batches import Forward, call
from bidroute._utils.probes import evaluating, uncompiled
from bidroute._utils.rejections import call_theirs
from bidroute.onnx.assumptions import assumed_sizes
from bidroute.onnx.files import write
from bidroute.onnx.settings import hurried, quiet
from bidroute.onnx.shapes import Place, free_sizes, several
from bidroute.onnx.signature import (
    BUDGET,
    METADATA,
    Signature,
    constants,
    leaves,
    mapped,
    outline,
    tensors,
)
from bidroute.pricing import budget
from bidroute.pricing.dial import dial_of

_OPSET = 20  # the first with Gelu


def export(
    model: nn.Module,
    batch: Any,
    path: str | os.PathLike[str],
    *,
    forward: Forward | None = None,
    int8: bool = False,
    budget_input: bool = False,
) -> Path:
    """Write `model`, in eval mode, to an ONNX file of standard operators. Returns its path.

    Routing stays dynamic, and so do batch size and length where the model allows. After an error,
    whatever was at `path` is still there.

    Args:
        model: Any module, with routed layers or without.
        batch: A tensor, a tuple of positional arguments or a dict of keyword arguments. Its tensors
            become the graph's inputs, named by their keys, or `input`, `input_0`, `input_1`, ...
        path: The file. Weights of over 2 GB go beside it, with `.data` added to its name.
        forward: `forward(model, batch)` runs any other kind of batch, or picks what to return.
        int8: Whether the large products run in int8. The bidders stay in float32.
        budget_input: Whether the graph takes the budget, as a float32 scalar named `compute`.
            Otherwise it has the model's present price.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> from bidroute.onnx import Session
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 2), BiddingRouter(16, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     session = Session(export(model, torch.randn(4, 16), f"{folder}/model.onnx"))
        >>> x = torch.randn(9, 16)
        >>> torch.allclose(session(x), model(x), atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'model.onnx'}.")
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()):
        raise TypeError(
            "The model has 16-bit weights, for which ONNX Runtime lacks operators on a CPU. Call "
            "model.float() first, or use torch.onnx.export for another runtime."
        )
    inputs = tensors(batch, "input")
    if not inputs:
        raise TypeError(
            f"The batch, a {type(batch).__name__}, holds no tensor to make an input of. Tokenize "
            "or preprocess it first."
        )
    if budget_input and BUDGET in inputs:
        raise ValueError(f"The budget's input is named {BUDGET!r}. Give the batch's another key.")

    graph = _Graph(model, batch, forward or call, list(inputs))
    with evaluating(graph.modules()), torch.no_grad(), uncompiled():
        if budget_input:
            inputs[BUDGET] = torch.tensor(dial_of(model)[2], dtype=torch.float32, device="cpu")
        output = graph.run(*(t.clone() for t in inputs.values()))
        names = {n: f"output_{n}" if n in inputs else n for n in tensors(output, "output")}
        if not names:
            raise TypeError(
                f"The model returned a {type(output).__name__} with no tensor to make an output "
                "of. Pass a forward that returns a tensor, or a tuple or dict of them."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            program = _traced(graph, inputs, list(names.values()))
            fixed = constants(leaves(batch, "input")) if forward is None else None
            signature = Signature(graph.names, fixed, budget_input, outline(output, names))
            program.model.metadata_props[METADATA] = signature.dumps()
            write(program.model, Path(folder) / path.name, int8)
            for file in sorted(Path(folder).iterdir(), reverse=True):  # the weights first
                file.replace(path.with_name(file.name))
    return path


class _Graph(nn.Module):
    """The model as a function from the batch's tensors, and perhaps a budget, to the output's."""

    def __init__(self, model: nn.Module, batch: Any, forward: Forward, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.greatest: dict[Place, float] = {}  # of the sizes that are free
        # In a closure, or the export would take the batch's tensors for this module's state.
        self.call = lambda given: call_theirs(forward, model, mapped(batch, given.get, "input"))

    def run(self, *inputs: Tensor) -> Any:
        with budget(self.model, inputs[-1]) if len(inputs) > len(self.names) else nullcontext():
            return self.call(dict(zip(self.names, inputs, strict=False)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for (index, dim), size in self.greatest.items():
            if size < math.inf:
                assume(inputs[index].shape[dim] <= size)
        return tuple(tensors(self.run(*inputs), "output").values())


def _traced(graph: _Graph, inputs: dict[str, Tensor], outputs: list[str]) -> Any:
    """The program, with only those sizes free that it is right for."""
    names, given = list(inputs), list(inputs.values())
    example = several(graph.run, given)
    # What a layer does for lengths that the model doesn't take can stay out of the graph.
    limits = {n for module in graph.modules() for n in getattr(module, "length_steps", ())}
    graph.greatest = free_sizes(graph.run, example, sorted(limits))
    while True:
        program = _trace(graph, example, names, outputs)
        assumed = assumed_sizes(program.exported_program, graph.run, example)
        if not assumed:
            return program
        if any(dim == 0 for _, dim in assumed):
            example = given
        graph.greatest = {at: size for at, size in graph.greatest.items() if at not in assumed}
        sizes = ", ".join(
            f"{names[i]}.shape[{d}] = {given[i].shape[d]}" for i, d in sorted(assumed)
        )
        warnings.warn(
            f"The file takes only {sizes}, since the model's Python code branches or loops on it. "
            "For other sizes, use tensor operators there, or export once for each.",
            stacklevel=3,
        )


def _trace(graph: _Graph, example: list[Tensor], inputs: list[str], outputs: list[str]) -> Any:
    shapes = tuple(
        {dim: torch.export.Dim.AUTO for index, dim in graph.greatest if index == each}
        for each in range(len(example))
    )
    try:
        with quiet(), hurried():
            return torch.onnx.export(
                graph,
                tuple(t.clone() for t in example),
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, NotImplementedError):
            raise error.__cause__ from None  # Ours says more than the exporter's page around it.
        raise
