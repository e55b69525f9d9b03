"""Loads what `save_pretrained` wrote for a model with routed layers."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from bidroute.conversion.restoring import rebuild, upgraded
from bidroute.layers.guard import guard_config
from bidroute.layers.records import Recorded

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    name_or_path: str | Path,
    *,
    prepare: Callable[[PreTrainedModel], object] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a transformers model that was saved with routed layers in it, with its dial.

    Args:
        name_or_path: A folder that `save_pretrained` wrote, or a hub id.
        prepare: Called on the stock model, to put in layers that have modules of your own.
        options: For transformers' `from_pretrained`, such as `dtype`.
    """
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config, unused = AutoConfig.from_pretrained(name_or_path, return_unused_kwargs=True, **options)
    passed_on = {*unused, *hub, "dtype"}
    options = {name: value for name, value in options.items() if name in passed_on}
    config._experts_implementation = None
    name = (config.architectures or [""])[0]
    if not hasattr(transformers, name):
        raise ValueError(
            f"{name_or_path} holds a {name!r}, which is no class of transformers. Build that "
            "model yourself, and call bidroute.restore on it."
        )

    with ExitStack() as stack:
        # transformers would report the weights that the next step loads. We check them below.
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        model: PreTrainedModel
        model, info = getattr(transformers, name).from_pretrained(
            name_or_path, config=config, output_loading_info=True, use_safetensors=True, **options
        )
    if prepare is not None:
        prepare(model)
    saved = _read(model, name_or_path, hub)
    rebuild(model, saved, ExitStack())
    saved = upgraded(model, saved)
    routed = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, Recorded))
    needed = {k for k in model.state_dict() if k.startswith(routed) or k in info["missing_keys"]}
    if missing := sorted(needed - saved.keys()):
        raise ValueError(f"{name_or_path} lacks {len(missing)} weights, such as {missing[:3]}")
    model.load_state_dict({key: saved[key] for key in needed}, strict=False)
    guard_config(model)
    return model.eval()  # type: ignore[no-any-return]


def _read(model: PreTrainedModel, source: str | Path, hub: dict[str, Any]) -> dict[str, Tensor]:
    """The saved tensors, under the names that they have in `model`."""
    index = cached_file(
        source, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub
    )
    files = (
        set(json.loads(Path(index).read_bytes())["weight_map"].values())
        if index
        else {SAFE_WEIGHTS_NAME}
    )
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    tensors = {}
    for file in files:
        with safe_open(cached_file(source, file, **hub), "pt") as shard:
            for key in shard.keys():  # noqa: SIM118 (it is no dict)
                tensors[rename_source_key(key, renamings, [])[0]] = shard.get_tensor(key)
    return tensors
