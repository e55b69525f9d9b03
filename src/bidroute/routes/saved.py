"""Builds routed layers again from the records in a `state_dict`."""

from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.options import find
from bidroute.checkpoint import records
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import bind
from bidroute.experts import FeedForwardExperts
from bidroute.experts.dropout import DropoutExperts
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing.fingerprint import outgrown, stamp
from bidroute.routers import Auction
from bidroute.routes.mlp.sites import Site, matrix
from bidroute.routes.mlp.stacked import ConvertedLayer, absolute, install, replace, unfuse


def restore(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Give a fresh copy of the original `model` the routed layers and weights of `state_dict`.

    It works in place, needs no data, and returns `model`. After an error the model is as it was.

    Examples:
        >>> from bidroute import convert
        >>> def build():
        ...     return nn.Sequential(nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 16))
        >>> x = torch.randn(512, 16)
        >>> model = convert(build(), [x], target_compute=0.5, steps=10)
        >>> torch.equal(restore(build(), model.state_dict())(x), model(x))
        True
    """
    with ExitStack() as undo:
        rebuild(model, state_dict, undo)
        load(model, state_dict)
        undo.pop_all()
    return model


def load(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load all of `state_dict` into a `model` that has its routed layers, or else none of it."""
    model.load_state_dict(fitted(model, state_dict))
    # Format 1 noted no fingerprint, so its dial counts as found for the weights beside it.
    if dial_holds(model) and not any(each.fingerprint.any() for each in auctions(model).values()):
        stamp(model)


def fitted(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state_dict` in today's format. Raises unless it has just the entries of `model`."""
    state = records.upgraded(model, state_dict)
    ours = {name: list(t.shape) for name, t in model.state_dict().items()}
    saved = {name: list(t.shape) for name, t in state.items()}
    if odd := sorted(n for n in ours.keys() | saved.keys() if ours.get(n) != saved.get(n)):
        shown = (f"{n} ({ours.get(n)} in the model, {saved.get(n)} saved)" for n in odd[:3])
        raise ValueError(
            f"The state_dict differs from this model in {len(odd)} entries, such as "
            f"{'; '.join(shown)}. Build the model as the original was built (for from_pretrained, "
            "in prepare=)."
        )
    return state


def rebuild(model: nn.Module, state_dict: Mapping[str, Tensor], undo: ExitStack) -> None:
    """Install the layers that `state_dict` has records of and `model` lacks, not yet loaded."""
    found = records.read_all(state_dict)
    if not found:
        raise ValueError("This state_dict has no routed layers. Load it with load_state_dict.")
    unfuse(model, undo)
    if any(record.get("kind") == "PricedGate" for record in found.values()):
        import_module("bidroute.hf")  # That kind is the extra's, which loads only when needed.
    added = {name: r for name, r in found.items() if r.get("kind") in records.Added.kinds}
    for name in sorted(found.keys() - added):  # A converted layer comes before the mixture in it.
        record, old = found[name], _submodule(model, name)
        if isinstance(old, ConvertedLayer | MixtureOfExperts):
            continue
        if "ups" in record:
            install_converted(model, name, found, undo)
        else:
            like = next(old.parameters(), next(model.parameters()))
            replace(model, name, _mixture(name, record, like), undo)
    for name, record in added.items():
        parent, _, child = name.rpartition(".")
        if not isinstance(getattr(_submodule(model, parent), child, None), records.Added):
            records.Added.kinds[record["kind"]].install(model, name, record, undo)
    _bind_masks(model, found, undo)


def install_converted(
    model: nn.Module, name: str, found: Mapping[str, dict[str, Any]], undo: ExitStack
) -> ConvertedLayer:
    """Install the converted layer that the records `found` have at `name`, not yet loaded."""
    site = Site(tuple(absolute(up, name) for up in found[name]["ups"]), name, "")
    *_, down = weights = [matrix(_submodule(model, each)) for each in (*site.ups, name)]
    if down is None or any(weight is None for weight in weights):
        raise ValueError(
            f"The converted layer {name!r} stands for plain linear layers, and this model has "
            "others there. Restore it before you quantise the model or add adapters."
        )
    mixture = _mixture(name, found[f"{name}.mixture"], down)
    layer = ConvertedLayer(mixture, down.new_zeros(len(down)), site)
    install(model, site, layer, undo)
    return layer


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


def _bind_masks(model: nn.Module, found: dict[str, dict[str, Any]], undo: ExitStack) -> None:
    for name, record in found.items():
        argument, depth, *settings = record.get("mask") or (None, 0)  # Format 1 has no settings.
        parts = name.split(".") if name else []
        cut = len(parts) - depth
        if argument and cut >= 0:
            scope = model.get_submodule(".".join(parts[:cut]))
            bind(scope, argument, [".".join(parts[cut:])], undo, *settings)


def _submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ValueError(
            f"The state_dict has a routed layer at {name!r}, and this {type(model).__name__} has "
            "no such module. Build the model as the original was built."
        ) from error


def _mixture(name: str, record: dict[str, Any], like: Tensor) -> MixtureOfExperts:
    kinds = {part: find(record[part]["kind"]) for part in ("experts", "router")}
    if record["custom"] or None in kinds.values():
        raise ValueError(
            f"The layer {name!r} has modules of your own in it, which cannot be built from a "
            "record. Put such a layer into the model first (for from_pretrained, in prepare=). Or, "
            "for a subclass of Experts or Router, give it `options` and import it."
        )

    def build(part: str) -> Any:
        options = {key: value for key, value in record[part].items() if key != "kind"}
        kind: Any = kinds[part]
        if kind in (FeedForwardExperts, DropoutExperts):  # Drawing their weights can take minutes.
            return kind(**options, device="meta", dtype=like.dtype).to_empty(device=like.device)
        return kind(**options, device=like.device, dtype=like.dtype)

    with torch.random.fork_rng([]):
        return MixtureOfExperts(build("experts"), build("router"), costs=record.get("costs"))
