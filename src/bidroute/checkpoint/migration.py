"""Brings what earlier formats saved to today's, as it is loaded. Loaders only find the files.

- In format 2, a converted MLP's experts had stacks of their own. `save_pretrained` wrote stock
  weights instead, and the routing in a side file.
- Format 1 had such stacks too, in one file. Routers held their auction's state, and `swap_experts`
  replaced whole blocks.
"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute.checkpoint import records
from bidroute.checkpoint.records import KEY, State, absolute, prefixed, under

SIDE_FILE = "routing/bidroute.safetensors"
_MOVED_TO_THE_AUCTION = "price", "boost", "dial", "calibrated"
# Relative to its terms, the most that rounding to 16 bits leaves of a sum that should be zero.
_ROUNDING = 2**-7


def current(state_dict: State, model: nn.Module | None = None) -> dict[str, Tensor]:
    """A copy of `state_dict` with today's kinds of layer.

    With no `model`, it leaves alone whatever would have to become stock weights.
    """
    state = dict(state_dict)
    for name, record in records.read_all(state).items():
        if record["format"] < 3 and "ups" in record:
            _converted_mlp(state, name, record, model)
        elif model is not None and record.get("router", {}).get("kind") == "GateRouter":
            _swapped_block(state, name, record, model)
    return state


def side_file(notes: Mapping[str, str], tensors: State) -> tuple[dict[str, Tensor], Any, bool]:
    """A `SIDE_FILE`'s routing, its samples of the stock weights, and whether its dial held."""
    found = json.loads(notes["bidroute"])
    # A converted MLP's own bias follows from the stock one, whose name it has.
    biases = {f"{name}.bias" for name, each in records.read_all(tensors).items() if "ups" in each}
    routing = {key: tensors[key] for key in found["state"] if key not in biases}
    return routing, found["samples"], found["dial_holds"]


def mixture_of_format_1(
    layer: Any, record: dict[str, Any], state: dict[str, Any], prefix: str
) -> None:
    """Format 1 kept the costs in tensors, and the auction's state in the router."""
    if "router" not in record:
        return
    record |= {"format": 2, "costs": layer.record()["costs"]}
    costs, auction = state.pop(f"{prefix}costs", None), layer.auction
    # It doesn't say whether they were given. Any that differ from those measured now count as such.
    if costs is not None and costs.isfinite().all():
        ours = costs.new_tensor(layer.usual_costs)
        record["costs"] = record["costs"] if costs.allclose(ours) else costs.tolist()
    if auction is None:
        if not hasattr(layer.router, "boost"):
            state.pop(f"{prefix}router.boost", None)
        return
    if f"{prefix}router.price" not in state:
        raise ValueError(
            "This checkpoint is in format 1, and its prices were left out because they have other "
            "names now. Load it whole. A folder of torch.distributed.checkpoint needs "
            "dcp_to_torch_save first, as docs/serving.md shows."
        )
    state.pop(f"{prefix}router.costs", None)
    price = state[f"{prefix}router.price"]
    for name, buffer in auction.named_buffers():
        moved = name in _MOVED_TO_THE_AUCTION
        value = state.pop(f"{prefix}router.{name}") if moved else price.new_zeros(buffer.shape)
        state[f"{prefix}router.auction.{name}"] = value


def without_a_lead(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Before format 3, `upcycle`'s router gave no copy a lead."""
    if (lead := getattr(getattr(layer, "router", None), "lead", None)) is not None:
        state.setdefault(f"{prefix}router.lead", torch.zeros_like(lead))


def without_novelty(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Earlier token auctions found every sample usual."""
    if (novelty := getattr(layer, "novelty", None)) is not None:
        for name, buffer in novelty.named_buffers():
            state.setdefault(f"{prefix}novelty.{name}", torch.zeros_like(buffer))


def _converted_mlp(
    state: dict[str, Tensor], name: str, outer: dict[str, Any], model: nn.Module | None
) -> None:
    """It becomes a `SplitMLP` if stock linear layers can hold its weights, else a `StackedMLP`."""
    key, prefix = f"{name}.mixture.{KEY}", f"{name}.mixture.experts."
    inner, experts = records.read(state[key]), under(state, prefix)
    order, bias = outer.get("order"), state.get(f"{name}.bias")
    stock: dict[str, Tensor] | None = None
    if experts.keys() == {"down_bias"}:  # from a side file
        stock = {}
    elif model is not None and bias is not None and _only_splits(inner, experts):
        order = order or _any_order(experts["down"])
        names = [*(absolute(up, name) for up in outer["ups"]), name]
        stock = _joined(experts, bias, order, {n: _linear(model, n) for n in names})
        if stock is not None:
            del state[f"{name}.bias"]
    if stock is None:
        record = {"kind": "StackedMLP", "format": 3, "needs": outer["ups"]}
        # Format 1 trained every bias, so its optimizers' states count them.
        state[f"{name}.{KEY}"] = records.write(record | {"all_biases": outer["format"] == 1})
        return
    for gone in f"{name}.{KEY}", *(prefix + each for each in experts.keys() - {"down_bias"}):
        del state[gone]
    inner |= {"kind": "SplitMLP", "needs": outer["ups"], "order": order}
    inner |= {"compact": False, "migrated": True}
    inner["dropout"] = inner["experts"].pop("dropout", 0)
    inner["experts"]["kind"] = "SlicedExperts"
    state |= stock | {key: records.write(inner)}


def _only_splits(mixture: dict[str, Any], experts: State) -> bool:
    """With every expert on, only value bids give each a weight of 1."""
    router = mixture["router"]
    plain = experts.keys() == {"up", "up_bias", "down", "down_bias"} and not mixture["custom"]
    return plain and (router.get("bids"), router.get("scale")) == ("value", 1)


def _any_order(down: Tensor) -> list[int]:
    """An order for experts whose own is unknown: as they stand, with units of zeros as spares."""
    idle = (down == 0).all(1).flatten()
    return idle.byte().argsort(stable=True).argsort().tolist()


def _linear(model: nn.Module, name: str) -> Any:
    """The module of this name, if it has a weight that can be loaded."""
    module: nn.Module | None = model
    for child in name.split(".") if name else ():
        module = None if module is None else children_of(module).get(child)
    weight = getattr(module, "weight", None)
    return (
        module if isinstance(weight, Tensor) and weight.ndim == 2 and not weight.is_meta else None
    )


def _joined(
    experts: State, bias: Tensor, order: list[int], linears: dict[str, Any]
) -> dict[str, Tensor] | None:
    """The entries of the `linears`, the down projection last. None if they cannot hold these."""
    if None in linears.values():
        return None
    shapes = [m.weight.shape[:: 1 if isinstance(m, nn.Linear) else -1] for m in linears.values()]
    (count, _, size), hidden = experts["down"].shape, shapes[-1][1]
    places = torch.tensor(order, device=bias.device).argsort()
    units = (
        rearrange(experts["up"], "e (g h) d -> (e h) g d", h=size),
        rearrange(experts["up_bias"], "e (g h) -> (e h) g", h=size),
        rearrange(experts["down"], "e d h -> (e h) d"),
    )
    if not hidden <= len(order) == count * size or any(t[places[hidden:]].any() for t in units):
        return None
    up, up_bias, down = (t[places[:hidden]] for t in units)
    rows = [shape[0] for shape in shapes[:-1]]
    weights = *rearrange(up, "h g d -> (g h) d").split(rows), down.T
    terms = torch.cat([bias[None], experts["down_bias"]]).cpu().double()
    total = terms.sum(0)
    if getattr([*linears.values()][-1], "bias", None) is None:
        total *= total.abs() > _ROUNDING * terms.abs().sum(0)
    biases = *rearrange(up_bias, "h g -> (g h)").split(rows), total.to(bias)

    state = {}
    for (name, linear), weight, own in zip(linears.items(), weights, biases, strict=True):
        state[f"{name}.weight"] = (
            weight if isinstance(linear, nn.Linear) else weight.T
        ).contiguous()
        if getattr(linear, "bias", None) is not None:
            state[f"{name}.bias"] = own
        elif own.any():
            return None
    return state


def _swapped_block(
    state: dict[str, Tensor], name: str, record: dict[str, Any], model: nn.Module
) -> None:
    """It becomes the stock block again, with a gate whose bids are the router's weights."""
    old = {key: state.pop(f"{name}.{key}") for key in under(state, f"{name}.")}
    up, down, k = old["experts.up"], old["experts.down"], record["router"]["k"]
    zeros = partial(old["router.price"].new_zeros, dtype=torch.float32)
    mask = record.get("mask") and [record["mask"][0], record["mask"][1] + 2]
    settings = {"num_experts": len(up), "k": k, "mask": mask, "least_share": 0}
    gate = {
        KEY: records.write({"kind": "PricedGate", "format": 3, **settings}),
        "power": zeros(()),
        "bidder.by_token": zeros(up.shape[2]),
        "bidder.by_expert": old["router.boost"],
        "bidder.by_rank": zeros(k),
        "bidder.by_weight": zeros(2) + 1,
        "bidder.by_first": zeros(()),
        **{f"choices.{key}": old[f"router.{key}"] for key in ("price", "dial", "calibrated")},
        **{f"choices.{key}": zeros(k) for key in ("boost", "tiebreak")},
        "choices.fingerprint": zeros(16),
        "choices.fingerprint_depth": zeros(()),
    }
    up_name = "up_proj" if up.shape[1] == down.shape[2] else "gate_up_proj"
    experts = {up_name: up, "down_proj": down} | prefixed("priced_gate.", gate)
    state |= prefixed(f"{name}.experts.", experts) | {f"{name}.gate.weight": old["router.weight"]}
    # An optimizer's state lists the router after the experts.
    children = children_of(model.get_submodule(name))
    children["gate"] = children.pop("gate")
