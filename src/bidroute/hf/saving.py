"""`save_pretrained` for a model with our layers. `checkpoint` describes the files."""

import functools
import inspect
import json
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from bidroute._torch import unwrapped_name
from bidroute._utils.progress import say
from bidroute.checkpoint import records
from bidroute.experts import Experts
from bidroute.hf.files import ROUTING_NAME, RoutingFile, with_variant
from bidroute.hf.offload import stored
from bidroute.hf.places import sample
from bidroute.routes.mlp.stacked import ConvertedLayer
from bidroute.routes.mlp.stock import in_stock_form, prefixed, under
from bidroute.routes.saved import dial_holds
from bidroute.runtimes.int8 import Int8Weights
from bidroute.supermask.masks import baked_weight, mask_of
from bidroute.supermask.weights import weights_of

NOTICE = "load this model with bidroute.hf.from_pretrained"


def save_pretrained(
    save: Callable[..., Any], model: PreTrainedModel, *args: Any, **kwargs: Any
) -> Any:
    """Have transformers' `save` write the stock form of `model`, and add the routing."""
    call = inspect.signature(save, annotation_format=Format.FORWARDREF).bind(model, *args, **kwargs)
    call.apply_defaults()
    given, folder = call.arguments["state_dict"], Path(call.arguments["save_directory"])
    if getattr(model, "_hf_peft_config_loaded", False) or folder.is_file():
        return save(model, *args, **kwargs)  # It saves only an adapter, or nothing.
    if call.arguments["distributed_checkpoint"]:
        raise ValueError(
            "transformers cannot load routed layers from a distributed checkpoint of its own. "
            "Leave distributed_checkpoint out, or use torch.distributed.checkpoint directly."
        )
    routing = None
    state = model.state_dict() if given is None else given
    if divided := _divide(model, state):
        call.arguments["state_dict"], entries = divided
        samples = {
            key: sample(_value(model, key, weight))
            for key, weight in divided[0].items()
            if isinstance(weight, Tensor) and weight.is_floating_point() and weight.numel()
            if key not in (model._keys_to_ignore_on_save or ())
        }
        routing = RoutingFile(entries, samples, given is None and dial_holds(model))
    elif gathered := _sharded_experts(model, state):
        call.arguments["state_dict"] = state | gathered

    names = ROUTING_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
    beside, single, index = (folder / with_variant(n, call.arguments["variant"]) for n in names)
    before = _last_write(single), _last_write(index)

    @functools.cache
    def finish() -> None:
        if not model.should_save_on_this_rank(call.arguments["is_main_process"]):
            return
        if _last_write(single) == before[0] and _last_write(index) != before[1]:
            single.unlink(missing_ok=True)  # An earlier save's, which loaders prefer to shards.
        if routing is not None:
            routing.write(beside)
        else:
            beside.unlink(missing_ok=True)
            _guard(folder / CONFIG_NAME, model.config)

    def upload(*args: Any, **kwargs: Any) -> Any:
        finish()
        return type(model)._upload_modified_files(model, *args, **kwargs)

    with ExitStack() as stack:
        if call.arguments["push_to_hub"]:  # It uploads before it returns.
            vars(model)["_upload_modified_files"] = upload
            stack.callback(vars(model).pop, "_upload_modified_files")
        result = save(*call.args, **call.kwargs)
    finish()
    return result


def _divide(
    model: nn.Module, state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Divide `state` into stock entries and routing, or return None if there is no stock form."""
    if any(isinstance(module, Int8Weights) for module in model.modules()):
        return None
    stock = dict(state)
    routing: dict[str, Tensor] = {}
    done: set[str] = set()

    def taken(prefix: str) -> dict[str, Tensor]:
        done.add(prefix)
        keys = under(stock, prefix)
        return {key: _value(model, prefix + key, stock.pop(prefix + key)) for key in keys}

    for name, module in model.named_modules(remove_duplicate=False):
        name = unwrapped_name(name)
        if name.startswith(tuple(done)):
            continue
        for weight in filter(mask_of, weights_of(module, name)):
            if not (own := taken(weight.prefix)):
                return None
            stock[weight.key] = baked_weight(weight, own)
            routing |= prefixed(weight.prefix, own)
        if not isinstance(module, records.Recorded):
            continue
        own = taken(prefix := f"{name}.")
        if isinstance(module, ConvertedLayer) and (parts := in_stock_form(module, name, own)):
            stock |= parts[0]
            own = parts[1]
        elif not (isinstance(module, records.Added) and own):
            if isinstance(module, ConvertedLayer) and own:
                say(f"{name} no longer fits the original's linear layers, so {NOTICE}.")
            return None
        routing |= {prefix + key: tensor for key, tensor in own.items()}
    return stock, routing


def _sharded_experts(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The whole of each stack that is spread over ranks. transformers cannot write their parts."""
    modules = model.named_modules(remove_duplicate=False)
    stacks = {unwrapped_name(n) for n, m in modules if isinstance(m, Experts)}
    return {
        key: tensor.full_tensor().cpu()
        for key, tensor in state.items()
        if key.rpartition(".")[0] in stacks and hasattr(tensor, "full_tensor")
    }


def _value(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    """An entry of a `state_dict` that may be offloaded, or spread over ranks."""
    if tensor.is_meta:
        return stored(model, key)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _guard(path: Path, config: PreTrainedConfig) -> None:
    """Make stock loaders refuse a saved config and its parts, rather than leave random MLPs.

    Every transformers model checks this entry of its config, and quotes it when it refuses.
    """

    def guarded(saved: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
        parts = {
            name: guarded(saved[name], part)
            for name, part in vars(config).items()
            if isinstance(part, PreTrainedConfig) and isinstance(saved.get(name), dict)
        }
        return saved | parts | {"experts_implementation": NOTICE}

    saved = guarded(json.loads(path.read_bytes()), config)
    path.write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n")


def _last_write(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_ino) if path.exists() else None
