"""Loads what `save_pretrained` wrote for a model with routed layers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from bidroute.checkpoint import records
from bidroute.hf.files import HUB_OPTIONS, ROUTING_NAME, Checkpoint
from bidroute.hf.offload import execution_device, offload
from bidroute.hf.places import transformers_model
from bidroute.hf.routing import add_routing
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes import saved as restoring
from bidroute.routes.mlp.stacked import ConvertedLayer
from bidroute.routes.mlp.stock import EXPERTS, experts_state, linear_names, prefixed, under

_REPLACING = ConvertedLayer, MixtureOfExperts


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
        options: For transformers' `from_pretrained`, such as `dtype`, `variant` or `device_map`.
    """
    checkpoint = Checkpoint(name_or_path, options)
    config, _ = PreTrainedConfig.get_config_dict(name_or_path, **checkpoint.hub)
    name = (config.get("architectures") or [""])[0]
    if not hasattr(transformers, name):
        raise ValueError(
            f"{name_or_path} holds a {name!r}, which is no class of transformers. Build or load "
            "that model yourself, and call bidroute.hf.restore on it."
        )
    model, loaded, unexpected = _load_stock(getattr(transformers, name), checkpoint, options)
    routing, complete = (
        checkpoint.routing,
        not unexpected and len(loaded) == len(model.state_dict()),
    )
    if prepare is not None:
        prepare(model)
    if routing is None or prepare is not None or not complete:
        _load_whole(model, checkpoint, loaded)
    elif records.read_all(routing.state):  # Else it has only masks, which the weights hold too.
        del loaded  # So that each linear layer is freed as it is replaced.
        add_routing(model, routing, undo=None)
    return model.eval()  # type: ignore[no-any-return]


def restore[T](loaded: T, name_or_path: str | Path, **options: Any) -> T:
    """Add the routing that `save_pretrained` wrote to what a stock loader made of the same folder.

    It works in place and returns `loaded`. After an error the model is as it was.

    Args:
        loaded: A transformers model, or what holds one: a `SentenceTransformer`, a pipeline or any
            module. It may have another head than the saved model, or be one of its towers. If
            either has layers that were put in by hand, it gets all the saved weights.
        name_or_path: The folder, or a hub id.
        options: What says where the files are, such as `variant`, `revision` or `subfolder`.
    """
    if unknown := sorted(options.keys() - {"variant", *HUB_OPTIONS}):
        raise TypeError(f"restore takes no {unknown}. Pass them to the loader of the model.")
    model, checkpoint = transformers_model(loaded), Checkpoint(name_or_path, options)
    if checkpoint.routing and not any(isinstance(m, records.Recorded) for m in model.modules()):
        with ExitStack() as undo:
            add_routing(model, checkpoint.routing, undo)
            undo.pop_all()
    else:
        _load_whole(model, checkpoint)
    return loaded


def whole_state(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    undo: ExitStack | None = None,
    loaded: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    """The `state_dict` that the saved model had.

    Args:
        model: A model like the saved one.
        checkpoint: Its files.
        undo: If given, `model` first gets the routed layers that it lacks.
        loaded: The tensors of `model` that transformers has loaded from these files, if it has.
    """
    state, complete = checkpoint.weights(model)
    if not complete and loaded is None:
        dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
        options = {"variant": checkpoint.variant, "dtype": max(dtypes, key=lambda d: d.itemsize)}
        stock, tensors, _ = _load_stock(type(model), checkpoint, checkpoint.hub | options)
        state |= _entries(stock, tensors)
    routing = checkpoint.routing.state if checkpoint.routing else {}
    if not routing and not records.read_all(state):
        checkpoint.check_reached(ROUTING_NAME)
        raise ValueError(
            f"{checkpoint.source} has no routed layers, and no {ROUTING_NAME}. Copy the whole "
            "folder that save_pretrained wrote, or use a stock model and its loader."
        )
    if undo is not None and records.read_all(state | routing):
        restoring.rebuild(model, state | routing, undo)

    own = model.state_dict(keep_vars=True)
    for name, record in records.read_all(routing).items():
        if "ups" in record and f"{name}.{records.KEY}" in own:
            layer, names = model.get_submodule(name), linear_names(name, record["ups"])
            assert isinstance(layer, ConvertedLayer)
            linears = [{k: state.pop(f"{n}.{k}") for k in under(state, f"{n}.")} for n in names]
            experts = experts_state(layer, under(routing, f"{name}."), linears)
            state |= prefixed(f"{name}.{EXPERTS}", experts)
    for key in routing:
        layer_name, masked, rest = key.partition("parametrizations.")
        if masked:
            state.pop(layer_name + rest.partition(".")[0], None)
    state |= routing | _entries(model, loaded or [])
    # transformers saves one of the names of a tied weight, and nothing that the model computes.
    saved = {id(tensor): state[key] for key, tensor in own.items() if key in state}
    saved |= {id(own[key]): own[key] for key in model._keys_to_ignore_on_save or () if key in own}
    return {key: saved[id(tensor)] for key, tensor in own.items() if id(tensor) in saved} | state


def _load_whole(
    model: PreTrainedModel, checkpoint: Checkpoint, loaded: list[Tensor] | None = None
) -> None:
    device = execution_device(model)
    if device is not None and loaded is None:
        raise ValueError(
            f"This {type(model).__name__} is offloaded, so its weights cannot be replaced. Load it "
            "with bidroute.hf.from_pretrained, which takes a device_map."
        )
    with ExitStack() as undo:
        state = whole_state(model, checkpoint, undo, loaded)
        for name, layer in model.named_modules():
            if device is not None and isinstance(layer, _REPLACING) and layer.device.type == "meta":
                prefix = f"{name}.{EXPERTS if isinstance(layer, ConvertedLayer) else 'experts.'}"
                offload(layer, device, partial(dict, under(state, prefix)))
                state |= {key: t.to("meta") for key, t in state.items() if key.startswith(prefix)}
        restoring.load(model, state)
        undo.pop_all()


def _load_stock(
    kind: Any, checkpoint: Checkpoint, options: dict[str, Any]
) -> tuple[PreTrainedModel, list[Tensor], set[str]]:
    """Return the stock model, its tensors that are from the files, and the keys left over."""
    fixed = {"output_loading_info": True, "use_safetensors": True}
    whole = checkpoint.routing is None
    with _quiet(whole), _Undrawn() if whole else nullcontext():
        # Naming an implementation lifts the guard.
        options = {"experts_implementation": None} | options | fixed
        model, info = kind.from_pretrained(checkpoint.source, **options)
    absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    loaded = [t for key, t in model.state_dict(keep_vars=True).items() if key not in absent]
    return model, loaded, set(info["unexpected_keys"])


def _entries(model: nn.Module, tensors: list[Tensor]) -> dict[str, Tensor]:
    """Those entries of the `state_dict` of `model` that are among `tensors`."""
    wanted = set(map(id, tensors))
    return {key: t for key, t in model.state_dict(keep_vars=True).items() if id(t) in wanted}


class _Undrawn(TorchFunctionMode):
    """Leaves empty the stacks that a whole save replaces, so that they take no time or memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "normal_":
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter) and target.ndim == 3:
                return target
        return func(*args, **kwargs or {})


@contextmanager
def _quiet(quiet: bool) -> Iterator[None]:
    """Keep transformers from reporting weights that we load and check next."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR if quiet else verbosity)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
