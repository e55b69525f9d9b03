"""The stock order of a converted MLP's hidden units, in what is saved and loaded.

Either order makes a valid folder. In the stock one a stock loader gives the original's weights,
so its adapters still fit. transformers has no hook there, so the one model gets its own method.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bidroute._torch import unwrapped_name
from bidroute.checkpoint import records
from bidroute.checkpoint.records import KEY, State, absolute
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
        computed = any(parametrize.is_parametrized(linear) for linear in experts.sources)
        if not computed and all(key in state and is_plain(state[key]) for key in keys):
            for key, (*_, dim, order) in zip(keys, moves, strict=True):
                state[key] = state[key].index_select(dim, order.to(state[key].device))
            state[f"{name}.{KEY}"] = records.amended(state[f"{name}.{KEY}"], compact=False)
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)


def check_order(experts: SlicedExperts, names: list[str], state: State) -> None:
    """Raise if loading `state` would leave the linear layers of these `names` in a mixed order."""
    if not (experts.compact and experts.movable):
        return
    places = dict(zip(experts.sources, names, strict=True))
    moves = [
        (state.get(f"{places[linear]}.{key}"), linear.get_parameter(key), dim, order)
        for linear, key, dim, order in experts.moves(experts.order)
    ]
    if (saved := state.get(f"{names[-1]}.mixture.{KEY}")) is not None:
        partial_load = not saved.is_meta and any(theirs is None for theirs, *_ in moves)
        if partial_load and (
            not (record := records.read(saved))["compact"]
            or record["order"] != experts.order.tolist()
        ):
            raise ValueError(
                f"The routing of {names[-1]} comes without the weights whose order it describes. "
                "Load all shards at once, as bidroute.hf.from_pretrained does."
            )
    elif any(_is_stock(*move) for move in moves):
        raise ValueError(
            f"These weights for {names[-1]} come without its routing, and convert has put its "
            "hidden units in another order. Load them before you convert, or load all shards at "
            "once. For a Trainer's checkpoint, import bidroute.hf first."
        )


def _is_stock(theirs: Tensor | None, ours: Tensor, dim: int, order: Tensor) -> bool:
    """Training leaves weights much as they were, and another order leaves nothing alike."""
    if theirs is None or not is_plain(theirs) or theirs.shape != ours.shape:
        return False
    theirs, ours = theirs.detach().float().cpu(), ours.detach().float().cpu()
    return bool(2 * (theirs.index_select(dim, order) - ours).norm() < (theirs - ours).norm())
