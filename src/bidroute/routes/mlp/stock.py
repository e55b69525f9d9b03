"""A converted layer's `state_dict` as stock entries and routing, and back."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from bidroute.checkpoint import records
from bidroute.routes.mlp.stacked import ConvertedLayer, absolute
from bidroute.routes.mlp.twin import any_order

EXPERTS = "mixture.experts."
State = Mapping[str, Tensor]


def in_stock_form(
    layer: ConvertedLayer, name: str, state: State
) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Divide the `state` of the layer at `name`, unless it has outgrown its twin.

    Returns the linear layers' entries by their names in the model, and what is left of `state`.
    """
    found, experts = records.read_all(state), under(state, EXPERTS)
    if found.keys() != {"", "mixture"} or experts.keys() != {"up", "up_bias", "down", "down_bias"}:
        return None
    record, router = found[""], found["mixture"]["router"]
    # With every expert on, only value bids give each a weight of 1.
    if found["mixture"]["custom"] or (router.get("bids"), router.get("scale")) != ("value", 1):
        return None
    experts = {key: tensor.cpu() for key, tensor in experts.items()}
    record["order"] = record["order"] or any_order(experts["down"])
    states = layer.twin.join(experts, state["bias"].cpu(), record["order"])
    if states is None:
        return None
    linears = zip(linear_names(name, record["ups"]), states, strict=True)
    stock = {f"{linear}.{key}": t for linear, own in linears for key, t in own.items()}
    left_out = [EXPERTS + key for key in ("up", "up_bias", "down")]
    rest = {key: tensor for key, tensor in state.items() if key not in left_out}
    return stock, rest | {records.KEY: layer.encode(record)}


def experts_state(
    layer: ConvertedLayer, routing: State, linears: Sequence[State]
) -> dict[str, Tensor]:
    """The state of a layer's experts, from what `in_stock_form` returned for it."""
    order, down_bias = records.read(routing[records.KEY])["order"], routing[f"{EXPERTS}down_bias"]
    return layer.twin.cut(linears, order, len(order) // len(down_bias)) | {"down_bias": down_bias}


def linear_names(name: str, ups: Sequence[str]) -> list[str]:
    """The names of the linear layers that the layer at `name` replaced."""
    return [*(absolute(up, name) for up in ups), name]


def under(state: State, prefix: str) -> dict[str, Tensor]:
    """The entries that start with `prefix`, without it."""
    return {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}


def prefixed(prefix: str, state: State) -> dict[str, Tensor]:
    """The entries, with `prefix` before each key."""
    return {prefix + key: tensor for key, tensor in state.items()}
