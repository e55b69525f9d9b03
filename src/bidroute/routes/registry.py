"""The routes by name. Only this file names their folders."""

from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from bidroute._utils import checks
from bidroute.checkpoint.recorded import Recorded
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing.market import priced_market
from bidroute.routes.route import Route

# Each registers itself when it is imported. That of "gates" needs transformers.
_FOLDERS = {"tokens": "tokens", "experts": "mlp", "gates": "gates", "depth": "depth"}
_SETS = {"both": ("tokens", "experts")}
_ROUTES: dict[str, Route] = {}

# One route's name, a name for several, or a list of names.
type Names = str | Sequence[str]


def register[R: type[Route]](route: R) -> R:
    """Make a subclass of `Route` known by its `name`. Use it as a decorator."""
    built_in = route.__module__.startswith("bidroute.")
    if route.name in _SETS or (route.name in _FOLDERS and not built_in):
        raise ValueError(f"The name {route.name!r} is taken. Give {route.__name__} another.")
    _ROUTES[route.name] = route()
    return route


def routes_named(names: Names, argument: str = "route") -> tuple[Route, ...]:
    """The routes that `names` stands for. An error calls it `argument`."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Sequence) else names
    known = dict.fromkeys([*_FOLDERS, *_SETS, *_ROUTES])
    checked = [checks.choice(argument, name, known) for name in listed]
    flat = [each for name in checked for each in _SETS.get(name, [name])]
    if not flat or len(set(flat)) < len(flat):
        raise ValueError(f"{argument} must name one or more routes, each once, got {names!r}")
    for name in _FOLDERS.keys() & flat:
        import_module(f"bidroute.routes.{_FOLDERS[name]}")
    return tuple(_ROUTES[name] for name in flat)


def name_of(routes: Iterable[Route]) -> str:
    """What a table calls these routes together."""
    names = [route.name for route in routes]
    return next((name for name, own in _SETS.items() if {*own} == {*names}), "+".join(names))


def names_in(name: str) -> tuple[str, ...]:
    """The routes that `name_of` has called `name`."""
    return _SETS.get(name) or tuple(name.split("+"))


def route_of(model: nn.Module) -> str:
    """What bids in `model`. Layers that were built by hand count as experts."""
    found = (
        next((route for route in _ROUTES.values() if isinstance(layer, route.layer)), None)
        for layer in priced_market(model).auctions
    )
    return name_of(dict.fromkeys(route or routes_named("experts")[0] for route in found))


def saved_kind(record: dict[str, Any]) -> type[Recorded]:
    """The class of the module that saved this record."""
    kind = record.get("kind", "MixtureOfExperts")
    for name in _FOLDERS:
        if kind not in Recorded.kinds and (name != "gates" or find_spec("transformers")):
            routes_named(name)
    # A subclass of the user's that adds nothing to build is not known by its name.
    if kind not in Recorded.kinds and "router" not in record:
        raise ValueError(
            f"The model was saved with a layer of the class {kind}. Import the file that defines "
            "it first."
        )
    return Recorded.kinds.get(kind, MixtureOfExperts)
