"""What layers need to know while a model is exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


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

    An export shows a module only stand-ins for those, and torch has no public way back from them.
    The result is None if one of the tensors in `args` stands for no real one.
    """
    if not exporting_in_python():
        return None
    originals: dict[int, Any] = {
        id(t): _original(t) for t in tree_leaves(args) if isinstance(t, Tensor)
    }
    if any(original is None for original in originals.values()):
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return function(*tree_map_only(Tensor, lambda t: originals[id(t)].detach(), args))


def _original(tensor: Tensor) -> Tensor | None:
    if (mode := getattr(tensor, "fake_mode", None)) is None:
        return None
    converter = mode.fake_tensor_converter.meta_converter
    known = converter.describer.lookup_tensor.items()
    found = (real for real, key in known if converter.tensor_memo.get(key) is tensor)
    return next((real for real in found if not hasattr(real, "fake_mode")), None)
