"""Runs modules to learn about them, and leaves no trace."""

import contextvars
import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bidroute._torch import (
    GROUPED_PRODUCT,
    INT8_PRODUCT,
    children_of,
    compiler_loaded,
    without_dispatch_modes,
)
from bidroute._utils.rejections import call_theirs


def check_trainable(model: nn.Module) -> None:
    """Raise if inference mode, now or when `model` was made, would keep gradients from it."""
    if torch.is_inference_mode_enabled() or any(
        not is_lazy(weight) and weight.is_inference() for weight in model.parameters()
    ):
        raise RuntimeError(
            "bidroute needs gradients here, and torch.inference_mode() rules them out. Load the "
            "model and make this call outside it."
        )


def evaluating(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Put these modules in eval mode, then give each the mode that it had."""
    return _switched_off("training", [module for module in modules if module.training])


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Switch off the gradients of `model`'s parameters, then give each the flag that it had."""
    fixed = [p for p in model.parameters() if not p.requires_grad]
    with _switched_off("requires_grad", [p for p in model.parameters() if p.requires_grad]):
        try:
            yield
        finally:
            _set_all("requires_grad", fixed, False)


@contextmanager
def _switched_off(flag: str, owners: Sequence[object]) -> Iterator[None]:
    try:
        _set_all(flag, owners, False)
        yield
    finally:
        _set_all(flag, owners, True)


def _set_all(flag: str, owners: Sequence[object], value: bool) -> None:
    """A large model has thousands, so this finishes before it lets a Ctrl-C through."""
    try:
        for owner in owners:
            setattr(owner, flag, value)
    except KeyboardInterrupt:
        _set_all(flag, owners, value)
        raise


def copy_sharing(model: nn.Module, instead: Mapping[Tensor, Tensor] | None = None) -> nn.Module:
    """A copy in eval mode that shares the model's tensors, but for those with one `instead`."""
    # Also plain attributes: a weight that a hook computes, as weight_norm's, cannot be copied.
    others = (t for m in model.modules() for t in vars(m).values() if isinstance(t, Tensor))
    tensors = chain(model.parameters(), model.buffers(), (t for t in others if not t.is_leaf))
    shared = {id(t): (instead or {}).get(t, t) for t in tensors}
    duplicate: nn.Module = call_theirs(copy.deepcopy, model, shared)  # by the model's own methods
    return duplicate.eval()


def uncompiled() -> AbstractContextManager[object]:
    """Run compiled models eagerly. Importing the compiler is slow, so only if it is loaded."""
    return torch.compiler.set_stance("force_eager") if compiler_loaded() else nullcontext()


def modules_in(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in any order and with repeats. It builds no names, so it is quick."""
    found = [model]
    for module in found:
        if children := children_of(module):
            found += [child for child in children.values() if child is not None]
    return found


@contextmanager
def traceless(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Hide passes through `module` from batch-norm statistics, random state and dispatch modes."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with (
        without_dispatch_modes(),
        evaluating(module.modules()),
        torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"),
    ):
        yield


def placed(module: nn.Module, x: Tensor) -> Tensor:
    """A copy of `x` where `module` runs and, if both are floating-point, in its dtype."""
    like = next(module.parameters(), x)
    floating = x.is_floating_point() and like.is_floating_point()
    return x.detach().to(_device_of(module, x), like.dtype if floating else x.dtype, copy=True)


def _device_of(module: nn.Module, x: Tensor) -> torch.device:
    # Offloaded weights are on the meta device, and buffers are where they run.
    present = (t for t in chain(module.parameters(), module.buffers()) if not t.is_meta)
    return next(present, next(module.parameters(), x)).device


def probe(
    module: nn.Module, x: Tensor, run: Callable[[Tensor], Any] | None = None
) -> tuple[Any, int]:
    """Return `module(x)`, or `run(x)` if that calls the module, and its own FLOPs.

    Routed layers inside it bill themselves, and PEFT's adapters count as merged, so neither is in
    the figure. Random state, batch-norm statistics and whoever watches the caller see nothing.
    """
    with (
        traceless(module, _device_of(module, x)),
        torch.inference_mode(False),
        # Without gradients, torch's transformer layers take a fused path that hides their FLOPs.
        torch.enable_grad(),
        # An enclosing checkpoint must not count what this pass saves.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        _counter() as counter,
        _share_of(_billed_elsewhere(module), counter.get_total_flops) as others,
    ):
        x = placed(module, x).requires_grad_(x.is_floating_point())
        out = contextvars.Context().run(run or module, x.clone())
    return out, counter.get_total_flops() - sum(others)


def count_flops(run: Callable[[], object]) -> int:
    """The FLOPs of `run()`, with all that its routed layers spend."""
    with without_fast_path(), _counter() as counter:
        run()
    return int(counter.get_total_flops())


@contextmanager
def without_fast_path() -> Iterator[None]:
    """Keep torch's transformers off their fused path, which hides FLOPs and zeroes padding."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _counter() -> Any:
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which is slow.

    formulas: dict[Any, Callable[..., int]] = {
        INT8_PRODUCT: _quantized_flops,
        torch.ops.quantized.linear_dynamic: _quantized_flops,
        GROUPED_PRODUCT: _grouped_flops,
    }
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):  # once its MoE models are imported
        formulas[torch.ops.transformers.grouped_mm_fallback] = _grouped_flops
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _grouped_flops(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    """The groups divide an operand that is a matrix among them. Two stacks are a plain batch."""
    batch = left[0] if len(left) == len(right) == 3 else 1
    return 2 * batch * left[-2] * left[-1] * right[-1]


def _quantized_flops(x: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * x.numel() * out_shape[-1]


def _billed_elsewhere(module: nn.Module) -> set[nn.Module]:
    if getattr(module, "bills_itself", False):
        return {module}
    adapters = getattr(module, "adapter_layer_names", ())
    return {
        part
        for name, child in module.named_children()
        for part in (child.children() if name in adapters else _billed_elsewhere(child))
    }


@contextmanager
def _share_of(parts: Iterable[nn.Module], read: Callable[[], int]) -> Iterator[list[int]]:
    """Yield a list whose sum is how far a counter moved while this thread was in `parts`."""
    readings, thread = [], threading.get_ident()

    def note(sign: int, *_: object) -> None:
        if threading.get_ident() == thread:
            readings.append(sign * read())

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(partial(note, -1)))
            hooks.enter_context(part.register_forward_hook(partial(note, 1)))
        yield readings


def device_of(module: nn.Module) -> torch.device:
    """Where `module` runs. Offloaded weights are on the meta device, and accelerate knows."""
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    like = next(chain(module.parameters(), module.buffers()), torch.empty(0))
    return like.device if device is None else torch.device(device)
