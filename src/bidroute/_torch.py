"""Every private name of torch that bidroute can't do without, each with its reason.

No other module may use one. `tests/test_torch.py` checks that, and what each name here means, so a
release of torch that changes one fails there.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self, override

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch

# Nested containers. Only torch's own registry knows those that other libraries have entered in it,
# such as the outputs of transformers.
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_leaves_with_path as tree_leaves_with_path
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# Tells a tracer a fact about sizes. Its own errors advise this name, and it has no other.
assume = torch._check
# Checks a tensor's value without waiting for the device, and without cutting a graph.
assert_on_device = torch._assert_async
# Products that the FLOP counter has no formula for. It takes formulas only by operator.
INT8_PRODUCT, GROUPED_PRODUCT = torch.ops.aten._int_mm, torch.ops.aten._grouped_mm
# Its symbols include those of whichever OpenMP runtime torch is linked to.
NATIVE_LIBRARY = torch._C.__file__


# Modules


class Module(nn.Module):
    """An `nn.Module` whose class has a part in saving, loading and `.to()`.

    `.to()` has no hook. The public hooks on saving and loading belong to an instance, so a model
    that an earlier release pickled would lack them, and silently save too little.
    """

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        """Change the entries that this module and its children are about to load."""

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        """Change the entries that this module has just saved."""

    def _derived(self, prefix: str) -> list[str]:
        """The keys that `_after_saving` adds outside this module, for loading to pass over."""
        return []

    def _after_moving(self, before: dict[str, Tensor]) -> None:
        """Mend what `.to()` and its kin did to this module's own buffers, which were these."""

    @override
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._before_loading(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
        if derived := self._derived(prefix):
            *_, unexpected, _ = rest
            unexpected[:] = [key for key in unexpected if key not in derived]

    @override
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._after_saving(destination, prefix)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        self._after_moving(before)
        return self


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's own table of children. `named_children` is too slow for every forward pass."""
    return module._modules


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """A module's own table of parameters. `named_parameters` skips the places that hold None."""
    return module._parameters


def buffers_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """A module's own table of buffers. `named_buffers` is too slow for every forward pass."""
    return module._buffers


def hooks_of(module: nn.Module | None, *, before: bool) -> Mapping[int, Callable[..., Any]]:
    """The hooks that run `before` its `forward`, or else after it. No public call lists them.

    None stands for the hooks on all modules.
    """
    if module is None:
        every = nn.modules.module
        return every._global_forward_pre_hooks if before else every._global_forward_hooks
    return module._forward_pre_hooks if before else module._forward_hooks


def backward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks on its gradients. No public call lists them either."""
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def unwrapped_name(name: str) -> str:
    """A module's name as in a `state_dict`, which leaves out FSDP's and checkpoints' wrappers."""
    return re.sub(r"\._(fsdp|checkpoint)_wrapped_module", "", f".{name}")[1:]


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose `forward` is under way. A module cannot see what wraps it."""
    wrapper: nn.parallel.DistributedDataParallel | None
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper


def version_of(tensor: Tensor) -> int:
    """How often `tensor` has been written in place. The public API can only add to that count."""
    return tensor._version


# Writes. `version_of` misses those through `.data`, which adapters and moving averages make. torch
# sees them all in a storage that it would copy on write, and copies nothing if no other shares it.


def await_writes(tensor: Tensor) -> None:
    """Make `is_unwritten` true until anything may have written to the storage of `tensor`."""
    try:
        tensor.detach()._lazy_clone()
    except RuntimeError as error:
        if "storage != nullptr" not in str(error):
            raise
        # The memory is another's, such as a file's. The storage takes a copy, so its views follow,
        # and keeps the original, at which a NumPy array may still point.
        storage: Any = tensor.untyped_storage()
        storage.bidroute_original = storage.clone()
        storage._swap_data_ptr_(storage.bidroute_original)
        tensor.detach()._lazy_clone()


is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor


# Modes, transforms and tracers. torch has no public way to ask for one, or to step out of it.


def transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is on. They would pass an operator by, silently."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_dispatch_mode() -> bool:
    """Whether this thread's operators go through a mode, such as the FLOP counter."""
    return torch._C._len_torch_dispatch_stack() > 0


# Hides operators from those modes.
without_dispatch_modes = _python_dispatch._disable_current_modes


@contextmanager
def outside_the_export() -> Iterator[None]:
    """Compute on real tensors, in the middle of an export that runs as Python."""
    with without_dispatch_modes(), torch._C.DisableTorchFunction():
        yield


def real_tensor(stand_in: Tensor) -> Tensor | None:
    """The parameter or buffer that an export shows a module this stand-in for, if there is one."""
    if (mode := getattr(stand_in, "fake_mode", None)) is None:
        return None
    converter = mode.fake_tensor_converter.meta_converter
    known = converter.describer.lookup_tensor.items()
    found = (real for real, key in known if converter.tensor_memo.get(key) is stand_in)
    return next((real for real in found if not hasattr(real, "fake_mode")), None)


def symbol_of(size: int | torch.SymInt) -> Any:
    """The SymPy symbol of a size that an export has left free. None for any other size."""
    free = isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    return size.node.expr if free else None  # type: ignore[union-attr]


def assumptions_beside(size: torch.SymInt) -> list[Any]:
    """All that the export of this size took for true, in SymPy. Its program has only ranges."""
    facts: Any = size.node.shape_env
    noted = [*facts.guards, *facts.deferred_runtime_asserts.get(None, [])]
    return [facts.replace(each.expr) for each in noted]


def compiler_loaded() -> bool:
    """Whether anything can have been compiled. Every public way to ask imports the compiler."""
    return "torch._dynamo" in sys.modules


def allowing_side_effects[R](function: Callable[..., R], *args: Any) -> R:
    """Call `function` in a compiled checkpoint, which refuses even an effect that is undone."""
    allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allowing(function, *args)


# Checkpoints. A module isn't told that it is in one, so that is read from the stack and from the
# hooks on saved tensors. Each is known by torch's own object for it, which lasts as its graph does.


def backward_id() -> int:
    """A number for the backward pass under way, which no other has."""
    return torch._C._current_graph_task_id()


def in_checkpoint(grad_enabled: bool) -> bool:
    """Whether backward will run this pass again."""
    if grad_enabled:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return hooks is not None and "checkpoint" in getattr(hooks[0], "__qualname__", "")
    if torch._C._is_fwd_grad_enabled():  # It is off inside every `autograd.Function`.
        return False
    # A reentrant checkpoint is such a function, which joins a graph only if its caller has one.
    nodes = (_node(frame, "forward") for frame in _stack())
    return any(node is not None and node.next_functions for node in nodes)


def checkpoints_in_first_pass() -> list[object]:
    """The checkpoints, and the compiled graphs, whose first pass is under way."""
    return [*_reentrant(), *_hooked()]


def checkpoint_in_second_pass() -> object | None:
    """The innermost checkpoint, or compiled graph, that backward is running again."""
    return next((found for found in map(_rerun_by, _stack()) if found is not None), None)


def is_compiled_graph(checkpoint: object) -> bool:
    """Whether one of those is a compiled graph."""
    return type(checkpoint).__name__ == "CompiledFunctionBackward"


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _node(frame: FrameType, method: str) -> BackwardCFunction | None:
    """The `ctx` of a frame that runs this method of an `autograd.Function`."""
    if frame.f_code.co_name != method or frame.f_code.co_varnames[:1] != ("ctx",):
        return None
    node = frame.f_locals["ctx"]
    return node if isinstance(node, BackwardCFunction) else None


def _rerun_by(frame: FrameType) -> object | None:
    if frame.f_code.co_name == "unpack_hook" and "frame" in frame.f_code.co_freevars:
        return frame.f_locals["frame"]  # type: ignore[no-any-return]
    return _node(frame, "backward")


def _reentrant() -> Iterator[object]:
    for frame in _stack():
        if _rerun_by(frame) is not None:
            return
        if (node := _node(frame, "forward")) is not None:
            yield node


def _hooked() -> list[object]:
    """torch shows only the top hooks, so this takes all off and puts them back."""
    autograd, hooks = torch._C._autograd, []
    while (top := autograd._top_saved_tensors_default_hooks(False)) is not None:
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
    packs = (pack for pack, _ in hooks if "_checkpoint_hook" in getattr(pack, "__qualname__", ""))
    return [inspect.getclosurevars(pack).nonlocals["frame"] for pack in packs]
