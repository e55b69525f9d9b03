"""What `convert` says of its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bidroute._utils.clock import devices_of
from bidroute._utils.probes import copy_sharing, evaluating
from bidroute._utils.progress import say, silence
from bidroute._utils.rejections import Rejection
from bidroute.routes.task import Task
from bidroute.search.answers import UNKNOWN
from bidroute.search.judge import Judge
from bidroute.search.races import race
from bidroute.search.trial import resolved


def reviewer(task: Task, held: list[Any]) -> Callable[[], None]:
    """Note the stock model's answers now. Calling the result says what has changed since."""
    if not held:
        return partial(say, "There are too few batches to hold some out, and judge the result.")
    model, forward = task.model, task.forward
    with Rejection() as rejection, torch.no_grad(), silence():
        stock = copy_sharing(model) if task.teacher is None else task.teacher
        kind = resolved("auto", stock, forward(stock, held[0]))
        kind = "classes" if (kind, task.loss) == (UNKNOWN, "kl") else kind
        judge = Judge(stock, forward, held, kind, task.mask)
    if rejection:  # A model that cannot be copied or judged still converts.
        return partial(say, f"The result could not be judged: {rejection.error}")

    def review() -> None:
        with torch.no_grad(), evaluating(model.modules()):
            loss = judge(partial(forward, model))
            rivals = partial(forward, stock), partial(forward, model)
            pace = race(*rivals, held, devices_of(model), 0, 4)
        say(
            f"At compute {task.target:g} the model loses about {loss.estimate:.1%} ± "
            f"{loss.allowance:.1%} of its quality, and is {pace.stock / pace.ours:.2f}× as fast. "
            f"On held-out batches, the loss is {judge}. bidroute.compare tells more."
        )

    return review
