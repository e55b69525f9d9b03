"""What layers need to know while a model is exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from bidroute._torch import (
    outside_the_export,
    real_tensor,
    tree_leaves,
    tree_map_only,
)


def refuse_recording() -> None:
    """Raise under TorchScript's tracer, which records the branches that one input takes."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise RuntimeError(
            "TorchScript's tracer would fix the routing of one input for all. Use torch.export, "
            "or torch.onnx.export with dynamo=True."
        )


def exporting_in_python() -> bool:
    """Whether an export runs this code as ordinary Python, as it does unless it is strict."""
    return is_exporting() and not torch.compiler.is_dynamo_compiling()


def beforehand[R](function: Callable[..., R], *args: Any) -> R | None:
    """Call `function` outside the exported graph, on the real values of parameters and buffers.

    An export shows a module only stand-ins for those. The result is None if one of the tensors in
    `args` stands for no real one.
    """
    if not exporting_in_python():
        return None
    originals: dict[int, Any] = {
        id(t): real_tensor(t) for t in tree_leaves(args) if isinstance(t, Tensor)
    }
    if any(original is None for original in originals.values()):
        return None
    with outside_the_export():
        return function(*tree_map_only(Tensor, lambda t: originals[id(t)].detach(), args))
