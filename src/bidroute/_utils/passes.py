"""What kind of forward pass is under way: an ordinary one, a rerun in backward, or an export."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.utils.module_tracker import ModuleTracker

from bidroute._torch import (
    assert_on_device,
    in_dispatch_mode,
    outside_the_export,
    real_tensor,
    transformed,
    tree_leaves,
    tree_map_only,
)
from bidroute._utils.threads import PerTask

CHECK = "bidroute check"  # marks the node of an ONNX graph that fails for `checked`
_OWN_PRECISION: PerTask[None, bool] = PerTask("bidroute.own_precision")
_TRACKER = ModuleTracker()  # It is never entered, so it hooks nothing.


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors whose operators no mode, tracer or transform would see."""
    plain = {Tensor, nn.Parameter, NoneType}.issuperset(map(type, tensors))
    return plain and not (in_dispatch_mode() or torch.jit.is_tracing() or transformed())  # type: ignore[attr-defined]


def own_precision() -> AbstractContextManager[None]:
    """Let no runtime serve the passes of this thread or task."""
    return _OWN_PRECISION.holding({None: True})


def in_own_precision() -> bool:
    """Whether `own_precision` is in force."""
    return bool(_OWN_PRECISION.get(None))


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
        id(t): t if type(t) is Tensor else real_tensor(t)
        for t in tree_leaves(args)
        if isinstance(t, Tensor)
    }
    if any(original is None for original in originals.values()):
        return None
    with outside_the_export():
        return function(*tree_map_only(Tensor, lambda t: originals[id(t)].detach(), args))


def checked(mask: Tensor, fact: Tensor, message: str) -> Tensor:
    """Return `mask`, and fail on the device or in a graph unless the scalar `fact` is true."""
    if not (exporting_in_python() and torch.onnx.is_in_onnx_export()):
        assert_on_device(fact, message)
        return mask
    # ONNX has no assertion, but every runtime refuses to add three numbers to two.
    places = torch.stack([fact | ~fact, fact | ~fact, ~fact]).nonzero().squeeze(1)
    operands, notes = (places, places.new_ones(2)), {CHECK: message}
    sums = torch.onnx.ops.symbolic(
        "::Add", operands, dtype=places.dtype, shape=[2], metadata_props=notes
    )
    return mask & (sums.sum() > 0)
