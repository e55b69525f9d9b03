"""How a batch's tensors become a graph's inputs, and its outputs a model's output again."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

BUDGET = "compute"  # the name of the budget's input
METADATA = "bidroute"  # the key under which a file holds its `Signature`

Keys = tuple[Any, ...]


class Signature(NamedTuple):
    """What a file must say, beyond its graph, to be called like its model."""

    tensors: list[str]  # the names of the batch's tensors, also of those that the graph ignores
    constants: dict[str, Any] | None  # the model's other arguments, unless a `forward` chose them
    budget: bool  # whether the budget is an input
    output: Any  # the model's output, with names in the place of tensors

    def dumps(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def loads(cls, text: str) -> Signature:
        return cls(**json.loads(text))


def leaves(tree: Any, stem: str) -> dict[str, Any]:
    """All that lies in nested mappings, tuples and lists, named by its keys or else by `stem`."""
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> None:
        if name in found:
            raise ValueError(f"Two entries would both be named {name!r}. Give one another key.")
        found[name] = leaf

    mapped(tree, note, stem, plain=True)
    return found


def tensors(tree: Any, stem: str) -> dict[str, Tensor]:
    """The `leaves` that are tensors."""
    return {name: leaf for name, leaf in leaves(tree, stem).items() if isinstance(leaf, Tensor)}


def constants(found: Mapping[str, Any]) -> dict[str, Any]:
    """Those of some `leaves` that are numbers, booleans or strings."""
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, int | float | str)}


def mapped(
    tree: Any, function: Callable[[str, Any], Any], stem: str, plain: bool = False, keys: Keys = ()
) -> Any:
    """`tree` with `function(name, leaf)` for each leaf, and if `plain` in built-in containers.

    torch's own trees don't look into a tokenizer's `BatchEncoding`.
    """
    kind: Any = type(tree)
    if isinstance(tree, Mapping):
        entries = {k: mapped(v, function, stem, plain, (*keys, k)) for k, v in tree.items()}
        return entries if plain or isinstance(tree, dict) else kind(entries)
    if isinstance(tree, tuple | list):
        parts = [mapped(v, function, stem, plain, (*keys, i)) for i, v in enumerate(tree)]
        if isinstance(tree, list):
            return parts
        return kind(*parts) if hasattr(tree, "_fields") and not plain else tuple(parts)
    keyed = keys and isinstance(keys[0], str)
    return function("_".join(map(str, keys if keyed else (stem, *keys))), tree)


def outline(output: Any, names: Mapping[str, str]) -> Any:
    """`output` for JSON, with the `names` that its tensors have in the graph, and no other leaf."""

    def tagged(part: Any) -> Any:
        if isinstance(part, dict):
            return {"dict": [[key, tagged(v)] for key, v in part.items() if v is not None]}
        if isinstance(part, tuple | list):
            return {type(part).__name__: [tagged(v) for v in part]}
        return part

    return tagged(mapped(output, lambda name, _: names.get(name), "output", plain=True))


def filled(part: Any, values: Mapping[str, Tensor]) -> Any:
    """An `outline` as the output again, with these `values` of the graph's outputs."""
    if not isinstance(part, dict):
        return None if part is None else values[part]
    ((kind, entries),) = part.items()
    if kind == "dict":
        return {key: filled(entry, values) for key, entry in entries}
    parts = [filled(entry, values) for entry in entries]
    return tuple(parts) if kind == "tuple" else parts
