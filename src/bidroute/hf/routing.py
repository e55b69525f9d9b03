"""Turns a stock model into the saved one, from its own weights and a routing file."""

from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from bidroute.checkpoint import records
from bidroute.hf.files import RoutingFile
from bidroute.hf.offload import execution_device, offload, stored
from bidroute.hf.places import locate
from bidroute.pricing.fingerprint import outgrown, stamp
from bidroute.routes import saved as restoring
from bidroute.routes.mlp.stacked import ConvertedLayer, relative
from bidroute.routes.mlp.stock import EXPERTS, experts_state, linear_names, prefixed, under


def add_routing(model: nn.Module, routing: RoutingFile, undo: ExitStack | None) -> None:
    """Install and load the saved layers that `model` has a place for.

    Closing `undo` takes them out again. With none, each linear layer is freed as it is replaced.
    """
    state = _moved(model, routing)
    found, device = records.read_all(state), execution_device(model)
    for name, record in found.items():
        if "ups" in record:
            linears = [model.get_submodule(each) for each in linear_names(name, record["ups"])]
            layer = restoring.install_converted(model, name, found, undo or ExitStack())
            _load(layer, under(state, f"{name}."), linears, device)
    restoring.rebuild(model, state, undo or ExitStack())
    for name in found:
        if isinstance(added := model.get_submodule(name), records.Added):
            added.load_state_dict(under(state, f"{name}."))

    # Another head or tower has other parameters than those that the dial's fingerprint is of.
    moved = found.keys() != records.read_all(routing.state).keys()
    if routing.dial_holds and (moved or outgrown(model)):
        stamp(model)
    elif moved:
        for auction in restoring.auctions(model).values():
            auction.calibrated.masked_fill_(auction.calibrated > 0, -1)


def _moved(model: nn.Module, routing: RoutingFile) -> dict[str, Tensor]:
    """The entries of the saved layers, under the names that they get in `model`."""
    hosts: dict[str, list[str]] = {}  # for each outermost layer, the stock modules that it needs
    for name, record in records.read_all(routing.state).items():
        if not name.startswith(tuple(f"{outer}." for outer in hosts)):
            parent = name.rpartition(".")[0]
            hosts[name] = linear_names(name, record["ups"]) if "ups" in record else [parent]
    places = locate(model, routing.samples, chain(*hosts.values()))
    state: dict[str, Tensor] = {}
    for name, needed in hosts.items():
        if not places.keys() >= set(needed):
            continue
        (*ups, host), own = (places[each] for each in needed), under(routing.state, f"{name}.")
        if ups:
            state |= prefixed(f"{host}.", _between(own, [relative(up, host) for up in ups]))
        else:
            state |= prefixed(f"{host}.{name.rpartition('.')[2]}.".lstrip("."), own)
    if not state:
        raise ValueError(
            f"None of the saved routed layers, {list(hosts)[:3]}, belongs in this "
            f"{type(model).__name__}. Use it as it is, or load the part that has them."
        )
    return state


def _between(state: dict[str, Tensor], ups: list[str]) -> dict[str, Tensor]:
    """A converted layer's `state`, for where its up projections have these relative names."""
    outer, inner = records.KEY, f"mixture.{records.KEY}"
    if records.read(state[outer])["ups"] == ups:
        return state
    # The modules are laid out anew, so it is unknown which takes the mask. Padding then runs.
    return state | {
        outer: records.amended(state[outer], ups=ups),
        inner: records.amended(state[inner], mask=None),
    }


def _load(
    layer: ConvertedLayer,
    routing: dict[str, Tensor],
    linears: list[nn.Module],
    device: torch.device | None,
) -> None:
    weights = partial(_experts_from, layer, routing, linears)
    if layer.bias.is_meta and device is not None:
        offload(layer, device, weights)
        experts = layer.mixture.experts.state_dict()
    else:
        experts = weights()
    layer.load_state_dict(routing | prefixed(EXPERTS, experts))


def _experts_from(
    layer: ConvertedLayer, routing: dict[str, Tensor], linears: list[nn.Module]
) -> dict[str, Tensor]:
    states = [{key: stored(linear, key) for key in linear.state_dict()} for linear in linears]
    return experts_state(layer, routing, states)
