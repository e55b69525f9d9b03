"""The only functions of other libraries that bidroute wraps, where those have no hook.

Each wrapper changes nothing for a model without our layers. `unwrap` takes them off.

- PEFT's choice of an adapter's entries cannot be told of the prices.
- PEFT's `inject_adapter`: an adapter on an MLP needs its hidden units in the stock order, and one
  on the experts needs them in stacks.
- `Trainer`'s two loaders miss every key that `save_pretrained` renames, and format 2's side file.
- sentence-transformers' trainers load through a stock model, which drops the routing.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from bidroute._torch import unwrapped_name
from bidroute.checkpoint import records
from bidroute.checkpoint.recorded import Recorded
from bidroute.checkpoint.records import prefixed, under
from bidroute.core.auction import Auction
from bidroute.hf.files import Checkpoint
from bidroute.hf.loader import from_pretrained, quiet, whole_state
from bidroute.hf.places import transformers_model
from bidroute.routers.base import Router
from bidroute.routes.mlp.layer import SplitMLP
from bidroute.routes.mlp.stacked import StackedMLP, stack_all, stack_experts
from bidroute.routes.route import AddedLayer
from bidroute.routes.saved import fitted, has_stock_form, load
from bidroute.supermask.masks import LearnedMask, Mask

# PEFT saves a module that it has copied, with its buffers.
_COPIED = {"modules_to_save", "original_module"}
_undo = ExitStack()
_done: set[tuple[type, str]] = set()


def wrap() -> None:
    """Wrap the functions of those libraries that have been imported."""
    for module, holder, name, wrapper in (
        ("peft.tuners.tuners_utils", "BaseTuner", "inject_adapter", _inject),
        ("peft.tuners.tuners_utils", "BaseTuner", "_get_adapter_state_dict", _with_prices),
        ("peft.tuners.tuners_utils", "BasePromptEncoder", "_get_adapter_state_dict", _with_prices),
        ("transformers.trainer", "Trainer", "_load_from_checkpoint", _resume),
        ("transformers.trainer", "Trainer", "_load_best_model", _load_best),
        ("sentence_transformers.base.trainer", "BaseTrainer", "_load_from_checkpoint", _reload),
    ):
        owner = getattr(sys.modules.get(module), holder, None)
        if owner is not None and (owner, name) not in _done:
            _done.add((owner, name))
            _undo.callback(setattr, owner, name, original := vars(owner)[name])
            setattr(owner, name, _around(original, wrapper))


def unwrap() -> None:
    """Give the libraries their own functions back, for good."""
    _undo.close()


def _around(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, classmethod):
        return classmethod(_around(original.__func__, wrapper))
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _inject(
    inject: Callable[..., None],
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    config = tuner.peft_config[adapter_name]
    targets, copied = (
        getattr(config, n, None) or () for n in ("target_parameters", "modules_to_save")
    )
    _check_copies(model, copied)
    with ExitStack() as undo:
        if any(target.endswith(("experts.up", "experts.down")) for target in targets):
            stack_all(model, undo)
        # Adapters fit the original and the converted model alike if units lie in the stock order.
        for module in model.modules():
            if isinstance(module, SplitMLP):
                module.experts.arrange(False, undo)
        inject(tuner, model, adapter_name, *args, **kwargs)
        # Replicated blocks share their weights, which must not move once for each.
        for module in () if getattr(config, "layer_replication", None) else model.modules():
            if isinstance(module, SplitMLP):
                module.experts.arrange(not module.adapted, undo)
        undo.pop_all()
    for name, added in model.named_modules():
        original = re.sub(r"modules_to_save\.[^.]+", "original_module", name)
        if isinstance(added, AddedLayer) and original != name:
            added.on_copy(cast(AddedLayer, model.get_submodule(original)))


def _check_copies(model: nn.Module, copied: Iterable[str]) -> None:
    """PEFT trains a copy of each of these modules, which must not be only a part of an MLP."""
    names = {module: name for name, module in model.named_modules()}
    for layer in names:
        for part in layer.site.parts if isinstance(layer, SplitMLP) else ():
            if names[part].endswith(tuple(copied)):
                raise ValueError(
                    f"modules_to_save would copy {names[part]}, which is part of a converted MLP. "
                    f"Name {names[layer.site.mlp]} as a whole, or put it in target_modules."
                )


def _with_prices(
    select: Callable[..., dict[str, Tensor]], kind: type, *args: Any, **kwargs: Any
) -> dict[str, Tensor]:
    """PEFT loads every entry that an adapter has, so only saving needs this."""
    given = (
        dict(zip(("model", "config", "adapter_name", "state_dict"), args, strict=False)) | kwargs
    )
    steered = [
        unwrapped_name(f"{name}.{key}")
        for name, module in given["model"].named_modules()
        if isinstance(module, Auction | Router) and not _COPIED.intersection(name.split("."))
        for key, _ in module.named_buffers(recurse=False)
    ]
    state = given["state_dict"]
    return select(kind, *args, **kwargs) | {key: state[key] for key in steered if key in state}


def _resume(own: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    with _supplying(trainer, [*args, *kwargs.values()][0], resuming=True):
        own(trainer, *args, **kwargs)


def _load_best(own: Callable[..., None], trainer: Any) -> None:
    with _supplying(trainer, str(trainer.state.best_model_checkpoint), resuming=False):
        own(trainer)


def _reload(own: Callable[..., None], trainer: Any, checkpoint_path: str) -> None:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    with _supplying(trainer, checkpoint_path, resuming=True) as supplied:
        if not supplied or has_stock_form(model):
            return own(trainer, checkpoint_path)
        # As its own loader does, but past the placeholders. That gives the pooling and other heads.
        classes = {f"{type(m).__module__}.{type(m).__name__}": type(m) for m in model.children()}
        with quiet():
            loaded = type(model)._load_with_module_classes(
                checkpoint_path,
                classes,
                trust_remote_code=model.trust_remote_code,
                model_kwargs={"ignore_mismatched_sizes": True},
            )
        model.load_state_dict(loaded.state_dict())


@contextmanager
def _supplying(trainer: Any, folder: str, resuming: bool) -> Iterator[bool]:
    """Within this, a routed model loads all of `folder`, whatever `state_dict` it is handed."""
    modules = trainer.model.modules()
    ours = any(isinstance(module, Recorded | Mask | LearnedMask) for module in modules)
    # Adapters, plain modules and sharded models are saved under their own keys, with no config.
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if not ours or sharded or not Path(folder, CONFIG_NAME).exists():
        yield False
        return
    model, checkpoint = transformers_model(trainer.model), Checkpoint(folder, {})
    saved = whole_state(model, checkpoint)
    if resuming and any("ups" in record for record in records.read_all(saved).values()):
        saved = _in_stacks(model, checkpoint, saved)
    if any(key.endswith("mixture.experts.up") for key in saved):
        stack_all(model, ExitStack())
    saved = fitted(model, saved)

    def supply(_: nn.Module, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key in under(state, prefix):
            del state[prefix + key]
        state.update(prefixed(prefix, saved))

    with model.register_load_state_dict_pre_hook(supply):
        yield True


def _in_stacks(model: Any, checkpoint: Checkpoint, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """An earlier format's optimizer is for experts in stacks, which format 2's files don't have."""
    if checkpoint.samples is None:
        return saved
    if any(isinstance(module, StackedMLP) for module in model.modules()):
        model = from_pretrained(checkpoint.source, dtype=model.dtype)
    else:
        load(model, saved)
    state: dict[str, Tensor] = stack_experts(model).state_dict()
    return state
