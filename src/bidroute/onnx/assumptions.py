"""Finds the sizes that a traced graph calls free, but is right for only some values of.

A Python branch or loop on a size is traced for the example's size alone. torch notes what it has
assumed, and ONNX has no place for that.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bidroute._torch import assumptions_beside, symbol_of
from bidroute.onnx.shapes import Place, runs

# torch assumes of most sizes that they aren't 0 or 1, only to tell which dimensions broadcast.
_SMALL_SIZES = range(3, 70)
# A higher limit guards an index against overflow.
_LARGEST = 2**15


def assumed_sizes(
    program: torch.export.ExportedProgram, run: Callable[..., object], inputs: list[Tensor]
) -> set[Place]:
    """The places where `run` takes a size that `program`, traced on `inputs`, isn't made for."""
    names = program.graph_signature.user_inputs
    traced = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    places: dict[Any, list[Place]] = defaultdict(list)
    example, free = {}, None
    for index, tensor in enumerate(traced):
        for dim, size in enumerate(tensor.shape):
            if (symbol := symbol_of(size)) is not None:
                places[symbol].append((index, dim))
                example[symbol], free = inputs[index].shape[dim], size
    if free is None:
        return set()
    rules = assumptions_beside(free)
    rules = [r for r in rules if r.free_symbols <= example.keys() and not _on_broadcasting(r)]

    def limited(symbol: Any) -> list[Place]:
        """Its places, if `run` takes the nearest size on either side that breaks a rule."""
        known, bounds = example[symbol], program.range_constraints[symbol]
        own = [rule for rule in rules if symbol in rule.free_symbols]
        # Sizes that must stay equal change together, as the lengths of ids and their mask do.
        tied = {s for rule in own for s in rule.free_symbols if example[s] == known} | {symbol}
        edges = [int(edge) for edge in (bounds.lower - 1, bounds.upper + 1) if 1 < edge < _LARGEST]
        broken = edges + [
            size
            for size in {*_SMALL_SIZES, known + 1}
            if not all(rule.xreplace(example | dict.fromkeys(tied, size)) for rule in own)
        ]
        below, above = [s for s in broken if s < known], [s for s in broken if s > known]
        nearest = sorted(below)[-1:] + sorted(above)[:1]
        group = [place for each in tied for place in places[each]]
        return group if any(runs(run, inputs, dict.fromkeys(group, s)) for s in nearest) else []

    return {place for symbol in example for place in limited(symbol)}


def _on_broadcasting(rule: Any) -> bool:
    """Whether it says only that a size which grows with the inputs' isn't 1."""
    return getattr(rule, "rel_op", None) == "!=" and rule.rhs == 1 and "Mod" not in str(rule.lhs)
