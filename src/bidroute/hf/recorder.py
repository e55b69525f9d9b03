"""Records the calls that a pipeline, or any other front end, makes of its model.

It wraps `forward` and `generate` for as long as it listens, since their arguments are known only
to the code that makes them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import tree_map, tree_map_only
from bidroute._utils.batches import as_tree
from bidroute._utils.wrappers import by_name, wrap_forward
from bidroute.hf.generation import Generation

Batch = dict[str, Any]
# What a batch may hold beside the model's arguments: the user's call that it stands for,
# and in a generation the places at which a token was written.
CALL, _WRITTEN = "bidroute.call", "bidroute.written"


@contextmanager
def recording(
    model: nn.Module, before: Callable[[], object] = lambda: None
) -> Iterator[list[Batch]]:
    """Yield a list that gets each call's arguments by name. A `generate` counts as one call.

    It calls `before` ahead of each, which may raise to end them.
    """
    batches: list[Batch] = []
    generating: list[bool] = []

    def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not generating:
            before()
            batches.append(_plain(by_name(model, args, kwargs)))
        return stock(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        before()
        generating.append(True)
        try:
            call = Generation(*_plain((args, kwargs)))
            output, arguments, written = call.record(model, stock_generate)
            batches.append(_plain(arguments | {_WRITTEN: written}) | {CALL: call})
            return output
        finally:
            generating.pop()

    with ExitStack() as undo:
        wrap_forward(model, forward, undo)
        stock_generate: Any = getattr(model, "generate", None)
        if stock_generate:
            own = vars(model).get("generate")
            vars(model)["generate"] = generate
            undo.callback(vars(model).update, {"generate": own} if own else {})
            undo.callback(vars(model).pop, "generate")
        yield batches


def arguments_in(batch: Batch) -> Batch:
    """The model's arguments."""
    return {name: value for name, value in batch.items() if name not in (CALL, _WRITTEN)}


def written_logits(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """[tokens, vocabulary]: the logits of one pass over the text that the stock model wrote."""
    return {"logits": model(**arguments_in(batch), use_cache=False).logits[batch[_WRITTEN]]}


def _plain(tree: Any) -> Any:
    """A copy that the model cannot change, and that autograd accepts after inference mode."""
    with torch.inference_mode(False):
        return tree_map_only(Tensor, lambda t: t.detach().clone(), tree_map(as_tree, tree))
