"""Puts saved layers back into a stock model, and takes them out of a copy."""

from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute._utils.probes import copy_sharing
from bidroute.checkpoint import migration, records
from bidroute.checkpoint.placeholders import placeholders_in
from bidroute.checkpoint.recorded import Recorded, upgraded
from bidroute.checkpoint.records import Records, State, absolute, baked_in
from bidroute.core.layer import RoutedLayer, routed_layers
from bidroute.core.masks import bind, unbind_mask
from bidroute.pricing.fingerprint import outgrown, stamp
from bidroute.routers import Auction
from bidroute.routes.registry import saved_kind
from bidroute.routes.route import Addition, fuse, host_of, unfuse


def restore(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Give a fresh copy of the original `model` the routed layers and weights of `state_dict`.

    It works in place, needs no data, and returns `model`. After an error the model is as it was.

    A layer with modules of your own in it cannot be rebuilt, so put it into `model` first. The
    `state_dict` may have been cast to 16 bits, or averaged with others from the same conversion.
    After averaging, call `calibrate`.

    Examples:
        >>> import torch
        >>> from bidroute import convert
        >>> def build():
        ...     return nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> x = torch.randn(512, 16)
        >>> model = convert(build(), [x], target_compute=0.5, steps=10)
        >>> torch.equal(restore(build(), model.state_dict())(x), model(x))
        True
    """
    with ExitStack() as undo:
        load(model, rebuild(model, state_dict, undo))
        undo.pop_all()
    return model


def load(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load all of `state_dict` into a `model` that has its routed layers, or else none of it."""
    own, state = model.state_dict(keep_vars=True), fitted(model, state_dict)
    load_part(model, {key: t for key, t in state.items() if t is not own.get(key)})
    # Format 1 noted no fingerprint, so its dial counts as found for the weights beside it.
    if dial_holds(model) and not any(each.fingerprint.any() for each in auctions(model).values()):
        stamp(model)


def load_part(model: nn.Module, state: State) -> None:
    """Load these entries, which hold all of the routing, and keep the model's other weights."""
    model.load_state_dict(state, strict=False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Addition):
            layer.after_restore(model, name)


def fitted(model: nn.Module, state_dict: State) -> dict[str, Tensor]:
    """`state_dict` in today's format. Raises unless it has just the entries of `model`."""
    state = upgraded(model, state_dict)
    ours, saved = _shapes(model.state_dict()), _shapes(state)
    if odd := sorted(n for n in ours.keys() | saved.keys() if ours.get(n) != saved.get(n)):
        shown = (f"{n} ({ours.get(n)} in the model, {saved.get(n)} saved)" for n in odd[:3])
        raise ValueError(
            f"The state_dict differs from this model in {len(odd)} entries, such as "
            f"{'; '.join(shown)}. Build the model as the original was built (for from_pretrained, "
            "in prepare=)."
        )
    return state


def _shapes(state: State) -> dict[str, list[int]]:
    """Of the entries that are loaded. A record can have any size."""
    real = state.keys() - placeholders_in(state) - baked_in(state)
    return {key: [] if key.endswith(records.KEY) else list(state[key].shape) for key in real}


def rebuild(model: nn.Module, state_dict: State, undo: ExitStack) -> dict[str, Tensor]:
    """Install the layers that `state_dict` has records of and `model` lacks, not yet loaded.

    Returns the `state_dict`, with today's kinds of layer.
    """
    state = migration.current(state_dict, model)
    found = records.read_all(state)
    if not found:
        raise ValueError("This state_dict has no routed layers. Load it with load_state_dict.")
    kinds = map(saved_kind, found.values())
    if any(issubclass(kind, RoutedLayer) or not issubclass(kind, Addition) for kind in kinds):
        unfuse(model, undo)
    for name, record in sorted(found.items(), key=_outer_first):
        kind, parent = saved_kind(record), name.rpartition(".")[0]
        origin = (
            parent if issubclass(kind, Addition) or not {"router", "needs"} & {*record} else name
        )
        needs = (absolute(each, origin) for each in record.get("needs", ()))
        _check_modules(model, name, [origin, *needs])
        if not isinstance(_module(model, name), Recorded):
            kind.install(model, name, found, undo)
    _bind_masks(model, found, undo)
    return state


def stock_model(model: nn.Module) -> nn.Module:
    """A copy of `model` with no routing and no runtime, in eval mode. It shares most weights.

    Save that for a loader which takes no unknown entries. A model whose experts have weights of
    their own, as after `upcycle` or `quantize_experts`, has no stock form, and raises.

    Examples:
        >>> import torch
        >>> from bidroute import convert
        >>> model = nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> model = convert(model, [torch.randn(512, 16)], target_compute=0.5, steps=10)
        >>> list(stock_model(model).state_dict())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    if not any(isinstance(module, Addition) for module in model.modules()):
        routed_layers(model)  # which says what is missing
    if not has_stock_form(model):
        raise ValueError(
            f"This {type(model).__name__} has experts with weights of their own, so it has no "
            "stock form. Keep a copy from before upcycle, stack_experts or quantize_experts."
        )
    stock = copy_sharing(model)
    added = {name: m for name, m in stock.named_modules() if isinstance(m, Addition)}
    if any(isinstance(layer, RoutedLayer) for layer in added.values()):
        unbind_mask(stock)
    for name, layer in reversed(added.items()):
        layer.detach(stock, name)
        layer.restore_stock()
        delattr(host_of(stock, name), name.rpartition(".")[2])
    fuse(stock)
    return stock


def has_stock_form(model: nn.Module) -> bool:
    """Whether all that bidroute has done to `model` is to add layers."""
    return all(isinstance(m, Addition) for m in model.modules() if isinstance(m, Recorded))


def auctions(model: nn.Module) -> dict[str, Auction]:
    """The auctions in `model`, by their layers' names."""
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, RoutedLayer))
    return {name: layer.auction for name, layer in layers if layer.auction is not None}


def dial_holds(model: nn.Module) -> bool:
    """Whether `model` has a dial that was found for its weights, and for no others around it."""
    found = auctions(model)
    return (
        bool(found)
        and all(
            not each.price.is_meta
            and each.calibrated > 0
            and each.fingerprint_depth <= name.count(".") + bool(name)
            for name, each in found.items()
        )
        and not outgrown(model)
    )


def _bind_masks(model: nn.Module, found: Records, undo: ExitStack) -> None:
    for name, record in found.items():
        argument, depth, *settings = record.get("mask") or (None, 0)  # Format 1 has no settings.
        parts = name.split(".") if name else []
        cut = len(parts) - depth
        if argument and cut >= 0:
            scope = model.get_submodule(".".join(parts[:cut]))
            bind(scope, argument, [".".join(parts[cut:])], undo, *settings)


def _outer_first(entry: tuple[str, object]) -> int:
    return entry[0].count(".")


def _module(model: nn.Module, name: str) -> nn.Module | None:
    module: nn.Module | None = model
    for part in filter(None, name.split(".")):
        module = None if module is None else children_of(module).get(part)
    return module


def _check_modules(model: nn.Module, layer: str, names: list[str]) -> None:
    if any(_module(model, name) is None for name in names):
        raise ValueError(
            f"The state_dict has a routed layer at {layer!r}, and this {type(model).__name__} has "
            "no such place. Build the model as the original was built."
        )
