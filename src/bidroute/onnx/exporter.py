"""From a model and a batch to a file."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.batches import Forward, call
from bidroute._utils.passes import own_precision
from bidroute._utils.probes import evaluating, uncompiled, without_fast_path
from bidroute._utils.rejections import InputError, call_theirs
from bidroute.core.promise import Promise
from bidroute.onnx.assumptions import assumed_sizes
from bidroute.onnx.files import write
from bidroute.onnx.graph import Graph
from bidroute.onnx.int8 import quantize
from bidroute.onnx.settings import hurried, quiet
from bidroute.onnx.shapes import free_sizes, several
from bidroute.onnx.signature import (
    BUDGET,
    METADATA,
    Signature,
    constants,
    leaves,
    outline,
    tensors,
)
from bidroute.onnx.verification import INT8, Verifier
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
    accept_loss: bool = False,
) -> Path:
    """Write `model`, in eval mode, to an ONNX file of standard operators. Returns its path.

    Routing stays dynamic, and so do batch size and length where the model allows. The file is run
    beside PyTorch, on `batch` and on other sizes, and one that differs is refused. After an error,
    whatever was at `path` is still there.

    - Each output must agree with PyTorch's within 0.3%, or 20% in int8, apart from padding. A size
      at which it doesn't, or on which Python code branches, is fixed in the file with a warning.
      Images keep their height and width.
    - The batch's other values become constants, and caches are left out of the outputs.
    - A budget out of the model's reach gives the nearest one that it can.
    - In int8 each token has its own scale, so a sample doesn't depend on its batch. Convolutions
      and embeddings stay in float32.
    - A hook that copies the output of a block whose tokens bid cannot be exported.

    Args:
        model: Any module, with routed layers or without.
        batch: A tensor, a tuple of positional arguments or a dict of keyword arguments. Its tensors
            become the graph's inputs, named by their keys, or `input`, `input_0`, `input_1`, ...
        path: The file. Weights of over 2 GB go beside it, with `.data` added to its name.
        forward: `forward(model, batch)` runs any other kind of batch, or picks what to return.
        int8: Whether the large products run in int8. The bidders stay in float32.
        budget_input: Whether the graph takes the budget, as a float32 scalar named `compute`.
            Otherwise it has the model's present price.
        accept_loss: Whether to write an int8 file that may lose more than the `max_loss` of a
            model from `speed_up`, or whose outputs are far from PyTorch's.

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
    promise = Promise.of(model)
    if int8 and promise and promise.runtime != "onnx-int8" and not accept_loss:
        raise ValueError(
            f"speed_up chose this model's budget for {promise.runtime!r}, and in int8 it may lose "
            f"more than max_loss={promise.max_loss:g}. Speed the stock model up with "
            'runtime="onnx-int8". Or measure this one with compare(..., runtime="onnx-int8"), set '
            "a budget, and pass accept_loss=True."
        )
    inputs = tensors(batch, "input")
    if not inputs:
        raise TypeError(
            f"The batch, a {type(batch).__name__}, holds no tensor to make an input of. Tokenize "
            "or preprocess it first."
        )
    if budget_input and BUDGET in inputs:
        raise ValueError(f"The budget's input is named {BUDGET!r}. Give the batch's another key.")

    graph = Graph(model, batch, forward or call, list(inputs))
    with (
        evaluating(graph.modules()),
        torch.no_grad(),
        uncompiled(),
        without_fast_path(),
        own_precision(),
    ):
        if budget_input:
            inputs[BUDGET] = _scalar(dial_of(model)[1])
        output = graph.run(*(t.clone() for t in inputs.values()))
        names = {n: f"output_{n}" if n in inputs else n for n in tensors(output, "output")}
        if not names:
            raise TypeError(
                f"The model returned a {type(output).__name__} with no tensor to make an output "
                "of. Pass a forward that returns a tensor, or a tuple or dict of them."
            )
        fixed = constants(leaves(batch, "input")) if forward is None else None
        signature = Signature(graph.names, fixed, budget_input, outline(output, names))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            draft = Path(folder) / path.name
            traced = _verified(graph, inputs, list(names.values()), signature, draft)
            if int8:
                quantize(traced)
                for file in Path(folder).iterdir():
                    file.unlink()
                write(traced, draft)
                if not (accept_loss or promise):
                    _check_int8(graph, draft, list(inputs.values()))
            for file in sorted(Path(folder).iterdir(), reverse=True):  # the weights first
                file.replace(path.with_name(file.name))
    return path


def _verified(
    graph: Graph, inputs: dict[str, Tensor], outputs: list[str], signature: Signature, path: Path
) -> Any:
    """Write the graph in float, with only those sizes free that it is right for, and return it."""
    names, given = list(inputs), list(inputs.values())
    example = several(graph.run, given)
    # What a layer does for lengths that the model doesn't take can stay out of the graph.
    limits = {n for module in graph.modules() for n in getattr(module, "length_steps", ())}
    graph.greatest = free_sizes(graph.run, example, sorted(limits))
    while True:
        program = _trace(graph, example, names, outputs)
        if not (wrong := assumed_sizes(program.exported_program, graph.run, example)):
            program.model.metadata_props[METADATA] = signature.dumps()
            write(program.model, path)
            verifier = Verifier(graph, path, given)
            _check_float(graph, verifier, example)
            if not (wrong := verifier.wrong_sizes(example)):
                if example is not given:
                    _check_float(graph, verifier, given)
                return program.model
        if any(dim == 0 for _, dim in wrong):
            example = given
        graph.greatest = {at: size for at, size in graph.greatest.items() if at not in wrong}
        sizes = ", ".join(f"{names[i]}.shape[{d}] = {given[i].shape[d]}" for i, d in sorted(wrong))
        warnings.warn(
            f"The file takes only {sizes}, since the model's Python code branches or loops on it. "
            "For other sizes, use tensor operators there, or export once for each.",
            stacklevel=3,
        )


def _check_float(graph: Graph, verifier: Verifier, example: list[Tensor]) -> None:
    trials = [example]
    if len(example) > len(graph.names):
        low, _, high = dial_of(graph.model)
        trials += [[*example[:-1], _scalar(compute)] for compute in (high, (low + high) / 2)]
    if error := max(map(verifier.excess, trials)):
        raise InputError(
            f"On this batch the file differs from PyTorch by {error:.1%}, so it was not kept. A "
            "graph has no place for Python's own state, and ONNX computes a few operators "
            "otherwise. Export parts of the model, with forward=, to find the cause."
        )


def _check_int8(graph: Graph, path: Path, given: list[Tensor]) -> None:
    if error := Verifier(graph, path, given, INT8).excess(given):
        raise ValueError(
            f"In int8 the file differs from PyTorch by {error:.0%}, so it was not kept. Export it "
            "in float, or pass accept_loss=True and check it on your own task."
        )


def _scalar(compute: float) -> Tensor:
    return torch.tensor(compute, dtype=torch.float32, device="cpu")


def _trace(graph: Graph, example: list[Tensor], inputs: list[str], outputs: list[str]) -> Any:
    shapes = tuple(
        {dim: torch.export.Dim.AUTO for index, dim in graph.greatest if index == each}
        for each in range(len(example))
    )
    try:
        with quiet(), hurried():
            return call_theirs(
                torch.onnx.export,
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
