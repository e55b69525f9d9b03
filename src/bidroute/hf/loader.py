"""Loads what `save_pretrained` wrote for a model with routed layers."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from bidroute.checkpoint import migration, records
from bidroute.checkpoint.placeholders import placeholders_in
from bidroute.checkpoint.recorded import Recorded
from bidroute.checkpoint.records import baked_in
from bidroute.hf.files import HUB_OPTIONS, Checkpoint
from bidroute.hf.offload import execution_device, offload_stacks
from bidroute.hf.places import relocated, sample, transformers_model
from bidroute.pricing.fingerprint import outgrown, stamp
from bidroute.routes import saved
from bidroute.routes.registry import saved_kind
from bidroute.routes.route import Addition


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
    if (kind := _class_of(checkpoint)) is None:
        raise ValueError(
            f"{name_or_path} holds a model whose class is not one of transformers'. Build or load "
            "that model yourself, and call bidroute.hf.restore on it."
        )
    model, loaded, unexpected = _load_stock(kind, checkpoint, options)
    if prepare is not None:
        prepare(model)
    _load_whole(model, checkpoint, loaded, unexpected)
    return model.eval()  # type: ignore[no-any-return]


def restore[T](loaded: T, name_or_path: str | Path, **options: Any) -> T:
    """Add the routing that `save_pretrained` wrote to what a stock loader made of the same folder.

    It works in place and returns `loaded`. After an error the model is as it was.

    It finds each layer's place by comparing saved weights with the model's, so it survives renamed
    modules, and raises if the weights have changed. The dial was found for the whole model, so
    `calibrate` a tower if its budget must be exact.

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
    state = migration.current(checkpoint.tensors(model)[0])
    kinds = [saved_kind(record) for record in records.read_all(state).values()]
    stock = not any(isinstance(module, Recorded) for module in model.modules())
    if stock and kinds and all(issubclass(kind, Addition) for kind in kinds):
        _add_routing(model, checkpoint, state)
    else:
        _load_whole(model, checkpoint)
    return loaded


def whole_state(
    model: PreTrainedModel, checkpoint: Checkpoint, loaded: list[Tensor] | None = None
) -> dict[str, Tensor]:
    """The `state_dict` that the saved model had, in the format that it was saved in.

    Args:
        model: A model like the saved one.
        checkpoint: Its files.
        loaded: The tensors of `model` that transformers has loaded from these files, if it has.
    """
    state, complete = checkpoint.tensors(model)
    if not complete and loaded is None:
        dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
        options = {"variant": checkpoint.variant, "dtype": max(dtypes, key=lambda d: d.itemsize)}
        stock, tensors, _ = _load_stock(type(model), checkpoint, checkpoint.hub | options)
        state |= _entries(stock, tensors)
    own = model.state_dict(keep_vars=True)
    if not baked_in(own):  # A model without masks takes the values that they gave.
        state = {key: t for key, t in state.items() if ".parametrizations." not in key}
    reserved = placeholders_in(state)  # On disk, transformers doesn't look at their shapes.
    state |= {k: t for k, t in _entries(model, loaded or []).items() if k not in reserved}
    # transformers saves one of the names of a tied weight, and nothing that the model computes.
    known = {id(tensor): state[key] for key, tensor in own.items() if key in state}
    known |= {id(own[key]): own[key] for key in model._keys_to_ignore_on_save or () if key in own}
    return {key: known[id(tensor)] for key, tensor in own.items() if id(tensor) in known} | state


def _add_routing(model: nn.Module, checkpoint: Checkpoint, state: dict[str, Tensor]) -> None:
    """Install and load the saved layers that `model` has a place for. Its weights stay."""
    found = records.read_all(state)
    ours = tuple(f"{name}." for name in found)
    samples = checkpoint.samples or {
        key: sample(weight)
        for key, weight in state.items()
        if weight.is_floating_point() and weight.numel() and not key.startswith(ours)
    }
    routing = relocated(model, state, samples)
    with ExitStack() as undo:
        saved.load_part(model, saved.rebuild(model, routing, undo))
        undo.pop_all()
    # Another head or tower has other parameters than those that the dial's fingerprint is of.
    if saved.auctions(model) and (
        records.read_all(routing).keys() != found.keys() or outgrown(model)
    ):
        held = checkpoint.dial_held
        if held is None and _class_of(checkpoint) is not None:
            options: dict[str, Any] = checkpoint.hub | {"variant": checkpoint.variant}
            held = saved.dial_holds(from_pretrained(checkpoint.source, **options))
        if held:
            stamp(model)
        else:
            for auction in saved.auctions(model).values():
                auction.calibrated.masked_fill_(auction.calibrated > 0, -1)


def _load_whole(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    loaded: list[Tensor] | None = None,
    unexpected: Collection[str] = (),
) -> None:
    device = execution_device(model)
    if device is not None and loaded is None:
        raise ValueError(
            f"This {type(model).__name__} is offloaded, so its weights cannot be replaced. Load it "
            "with bidroute.hf.from_pretrained, which takes a device_map."
        )
    state = whole_state(model, checkpoint, loaded)
    if loaded is not None:  # A quantiser has its own entries in the files, and has read them.
        own, ours = model.state_dict(), tuple(f"{name}." for name in records.read_all(state))
        state = {
            k: t for k, t in state.items() if k in own or k in unexpected or k.startswith(ours)
        }
    with ExitStack() as undo:
        if records.read_all(state):
            state = saved.rebuild(model, state, undo)
        if device is not None:
            state |= offload_stacks(model, device, state)
        saved.load(model, state)
        undo.pop_all()
    if checkpoint.dial_held and records.read_all(state) and outgrown(model):
        stamp(model)  # A release of transformers may have reordered the parameters.


def _class_of(checkpoint: Checkpoint) -> Any:
    config, _ = PreTrainedConfig.get_config_dict(checkpoint.source, **checkpoint.hub)
    return getattr(transformers, (config.get("architectures") or [""])[0], None)


def _load_stock(
    kind: Any, checkpoint: Checkpoint, options: dict[str, Any]
) -> tuple[PreTrainedModel, list[Tensor], set[str]]:
    """Return the stock model, its tensors that are from the files, and the keys left over."""
    fixed = dict.fromkeys(
        ["output_loading_info", "use_safetensors", "ignore_mismatched_sizes"], True
    )
    with quiet(), _Undrawn():
        # Earlier formats kept stock loaders off by naming an unknown implementation.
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
    """Leaves empty the stacks that our layers replace, so that they take no time or memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "normal_":
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter) and target.ndim == 3:
                return target
        return func(*args, **kwargs or {})


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers from reporting weights that we load and check next."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
