"""Lets us take part when other libraries save, resume or quantise a model that has our layers.

A layer cannot see its model, and those libraries offer no hook there, so building a layer wraps
the functions below. Each calls its original unless the model has such a layer. A library that is
imported later is wrapped then, so none is imported for this. `remove` undoes it all.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

# For each module, its functions and the ones in `bidroute` that get them as first argument.
_WRAPPED = {
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": "hf.saving.save_pretrained"},
    "transformers.trainer": {
        "Trainer._load_from_checkpoint": "hf.resuming.load_checkpoint",
        "Trainer._load_best_model": "hf.resuming.load_best",
    },
    "sentence_transformers.base.trainer": {
        "BaseTrainer._load_from_checkpoint": "hf.resuming.load_checkpoint"
    },
    "peft": {"get_peft_model_state_dict": "hf.adapters.with_prices"},
    "peft.peft_model": {"get_peft_model_state_dict": "hf.adapters.with_prices"},
    "torchao.quantization": {"quantize_": "runtimes.int8.after_quantizer"},
    # What `quantize_` and `quantize_dynamic` call, since those may have been imported by name.
    "torchao.quantization.quant_api": {
        "_replace_with_custom_fn_if_matches_filter": "runtimes.int8.after_quantizer"
    },
    "torch.ao.quantization.quantize": {"convert": "runtimes.int8.after_quantizer"},
}
_kinds: set[type] = set()
_undo = ExitStack()


def apply(kind: type[nn.Module]) -> None:
    """Take part in saving every model that has a module of this `kind`."""
    if not _kinds:
        sys.meta_path.insert(0, finder := _AfterImport())
        _undo.callback(sys.meta_path.remove, finder)
        for name in _WRAPPED.keys() & sys.modules.keys():
            _wrap(sys.modules[name], name)
    _kinds.add(kind)


def remove() -> None:
    """Give the libraries their own functions back, until the next layer is built."""
    _undo.close()
    _kinds.clear()


class _AfterImport:
    """Has Python's own finders import a module, and then wraps its functions."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _WRAPPED:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_wrap(module: ModuleType) -> None:
                run(module)
                _wrap(module, module.__name__)

            spec.loader.exec_module = run_and_wrap  # type: ignore[method-assign]
        return spec


def _wrap(module: ModuleType, name: str) -> None:
    for path, handler in _WRAPPED.get(name, {}).items():
        holder, _, function = path.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if (original := getattr(owner, function, None)) is not None:
            setattr(owner, function, _wrapper(original, handler))
            _undo.callback(setattr, owner, function, original)


def _wrapper(original: Callable[..., Any], handler: str) -> Callable[..., Any]:
    file, function = handler.rsplit(".", 1)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("model")
        model = first if isinstance(first, nn.Module) else getattr(first, "model", None)
        if model is None or not any(isinstance(m, tuple(_kinds)) for m in model.modules()):
            return original(*args, **kwargs)
        return getattr(import_module(f"bidroute.{file}"), function)(original, *args, **kwargs)

    return wrapper
