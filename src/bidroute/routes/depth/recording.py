"""Watches one pass of a stock model through some blocks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from bidroute._utils.wrappers import by_name, wrap_forward
from bidroute.routes.depth.passage import Stock
from bidroute.routes.depth.readout import Marks
from bidroute.routes.depth.stack import Call
from bidroute.routes.task import Task

# Gets a block's index, its `forward`, its call and the model's marks, and returns its output.
type Watcher = Callable[[int, Stock, Call, Marks], Any]


def watch(task: Task, name: str, blocks: list[nn.Module], batch: Any, watcher: Watcher) -> Any:
    """The model's output, if `watcher` makes each call of a block from the module `name`."""
    scope, marks = task.model.get_submodule(name), []

    def enter(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        marks.append(Marks.of(by_name(scope, args, kwargs), task.mask))
        try:
            return stock(*args, **kwargs)
        finally:
            marks.pop()

    def step(index: int, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if not marks:
            return stock(*args, **kwargs)
        return watcher(index, stock, Call(args, kwargs), marks[-1])

    with ExitStack() as undo:
        wrap_forward(scope, enter, undo)
        for index, block in enumerate(blocks):
            wrap_forward(block, partial(step, index), undo)
        return task.run(batch)
