"""Keeps the stock order of the hidden units in the folders that `save_pretrained` writes.

Either order makes a valid folder. In this one a stock loader gives the original's very weights, so
its adapters still fit. transformers has no hook there, so the one model gets its own method.
"""

from typing import Any

import torch
from torch import nn

from bidroute._torch import unwrapped_name
from bidroute.checkpoint import records
from bidroute.checkpoint.records import KEY, absolute
from bidroute.routes.mlp.slices import SlicedExperts, is_plain


def savers(model: nn.Module, name: str) -> list[nn.Module]:
    """The models of transformers around the module of this name."""
    parts = name.split(".")
    around = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts)))
    return [module for module in around if hasattr(type(module), "main_input_name")]


def save_in_stock_order(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """The model's own `save_pretrained`, on a `state_dict` whose units are put back."""
    state = dict(model.state_dict() if state_dict is None else state_dict)
    sliced = {
        unwrapped_name(n): m for n, m in model.named_modules() if isinstance(m, SlicedExperts)
    }
    for name, record in records.read_all(state).items():
        if f"{name}.experts" not in sliced or not record["compact"]:
            continue
        experts, down = sliced[f"{name}.experts"], name.rpartition(".")[0]
        linears = [*(absolute(up, down) for up in record["needs"]), down]
        names = dict(zip(experts.sources, linears, strict=True))
        moves = [*experts.moves(torch.tensor(record["order"], device="cpu").argsort())]
        keys = [f"{names[linear]}.{key}" for linear, key, *_ in moves]
        if all(key in state and is_plain(state[key]) for key in keys):
            for key, (*_, dim, order) in zip(keys, moves, strict=True):
                state[key] = state[key].index_select(dim, order.to(state[key].device))
            state[f"{name}.{KEY}"] = records.amended(state[f"{name}.{KEY}"], compact=False)
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)
