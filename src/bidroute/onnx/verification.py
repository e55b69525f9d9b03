"""Compares a written file with the model in PyTorch.

Rounding can tip a close auction. So a larger error passes if a slight shake of the model's biases
and norms has a like effect.
"""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from bidroute._utils.rejections import Rejection
from bidroute.onnx.graph import Graph
from bidroute.onnx.session import Session
from bidroute.onnx.shapes import Place, groups_of, resized
from bidroute.onnx.signature import tensors
from bidroute.routes.outputs import with_padding

# The error that rounding may cause, and how far weights are shaken to see if it could cause more.
FLOAT, INT8 = (0.003, 1e-4), (0.2, 0.01)
_SHAKEN_ERRORS = 3
_FEW_SAMPLES = 3


class Verifier:
    """Runs the file at `path` beside `graph`. The `given` inputs set the scale of an error."""

    def __init__(
        self, graph: Graph, path: Path, given: list[Tensor], limits: tuple[float, float] = FLOAT
    ) -> None:
        self._graph, self._session, (self._tolerance, self._shake) = graph, Session(path), limits
        self._scales = [_typical(t) for t in self._expected(given)[0]]

    def excess(self, inputs: list[Tensor]) -> float:
        """The file's error on these inputs, or 0 if rounding explains it."""
        return self._excess(inputs, *self._expected(inputs))

    def wrong_sizes(self, example: list[Tensor]) -> set[Place]:
        """The free places at which another size gives a wrong result, as after a branch on 1."""
        wrong: set[Place] = set()
        for group, size, inputs in _variants(example, self._graph.greatest):
            with Rejection() as by_model, warnings.catch_warnings(action="ignore"):
                expected = self._expected(inputs)
            if by_model or group <= wrong:
                continue
            with Rejection() as by_file:
                wrong |= group if self._excess(inputs, *expected) else set()
            if by_file:  # That is no wrong result, and all other sizes stay of use.
                names = ", ".join(f"{self._graph.names[i]}.shape[{d}]" for i, d in sorted(group))
                warnings.warn(f"The file fails if {names} = {size}: {by_file.error}", stacklevel=2)
        return wrong

    def _expected(self, inputs: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        def run(*_: Any) -> tuple[Tensor, ...]:
            return self._graph.forward(*(t.clone() for t in inputs))

        with torch.random.fork_rng([]):
            outputs, real = with_padding(self._graph.model, run, None, "attention_mask")
        real = None if real is None else real.cpu()
        return [_answers(t, real) for t in outputs], real

    def _excess(self, inputs: list[Tensor], expected: list[Tensor], real: Tensor | None) -> float:
        compute = inputs[-1].item() if len(inputs) > len(self._graph.names) else None
        output = self._session(self._graph.batch_of(tuple(inputs)), compute)

        def errors(outputs: Any) -> Tensor:
            found = (_answers(t, real) for t in tensors(outputs, "output").values())
            each = map(_error, found, expected, self._scales, strict=True)
            return torch.tensor(list(each), device="cpu")

        if (found := errors(output)).max() <= self._tolerance:
            return 0
        again = map(_error, self._expected(inputs)[0], expected, self._scales, strict=True)
        if max(again) > self._tolerance:  # It has a state that no graph has.
            return float(found.max())
        # Rounding can tip a close auction, and all that follows it. So does a slight shake.
        shaken = torch.stack([errors(self._shaken(inputs, sign)) for sign in (1, -1)]).amax(0)
        allowed = self._tolerance + _SHAKEN_ERRORS * shaken.nan_to_num(posinf=0)
        return float(found.where(found > allowed, 0).max())

    def _shaken(self, inputs: list[Tensor], sign: int) -> Any:
        """PyTorch's output if the float inputs, biases and norms are slightly off."""
        generator = torch.Generator().manual_seed(0)

        def shake(t: Tensor) -> Tensor:
            if not t.is_floating_point() or not t.ndim:
                return t.clone()
            noise = torch.randn(t.shape, generator=generator, device="cpu").to(t)
            return t * (1 + sign * self._shake * noise)

        vectors = {name: shake(p) for name, p in self._graph.named_parameters() if p.ndim == 1}
        # Whole numbers, as in a mask, are not rounded.
        shaken = (
            t.clone() if t.equal(t.round() if t.is_floating_point() else t) else shake(t)
            for t in inputs
        )
        return functional_call(self._graph, vectors, tuple(shaken))


def _variants(
    example: list[Tensor], greatest: dict[Place, float]
) -> Iterator[tuple[frozenset[Place], int, list[Tensor]]]:
    """The example with each group of free sizes at 1, at 2, and at one more than it has."""
    for group in dict.fromkeys(each.intersection(greatest) for each in groups_of(example)):
        if not group:
            continue
        known = next(example[index].shape[dim] for index, dim in group)
        others = (place for place in greatest.keys() - group if place[1] == 0)
        few = {(index, 0): min(len(example[index]), _FEW_SAMPLES) for index, _ in others}
        for size in sorted({1, 2, known + 1} - {known}):
            if size <= min(greatest[place] for place in group):
                yield group, size, resized(example, few | dict.fromkeys(group, size))


def _answers(output: Tensor, real: Tensor | None) -> Tensor:
    """`output` without padding. Runtimes differ on a token that can attend to none."""
    output = output.cpu()
    if real is None or real.ndim != 2 or output.shape[:1] != real.shape[:1]:
        return output
    return output[real] if output.shape[:2] == real.shape else output[real.any(1)]


def _typical(output: Tensor) -> float:
    """The median size of an entry. A mean would follow the huge values that mask logits."""
    sizes = output.flatten()[:: output.numel() // 10_000 + 1].float().abs()
    return float(sizes[sizes > 0].median().nan_to_num(1, 1))


def _error(actual: Tensor, expected: Tensor, typical: float) -> float:
    """The root mean square of the entries' relative errors."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.float(), expected.float()
    errors = ((actual - expected) / (expected.abs() + typical)).nan_to_num(1, 1, 1)
    errors = errors.where((actual != expected) & ~expected.isnan(), 0)
    return float(errors.norm()) / math.sqrt(max(errors.numel(), 1))
