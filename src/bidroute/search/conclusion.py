"""The end of `speed_up`: puts the best setting in place, and says what came of the search."""

from contextlib import ExitStack

import torch

from bidroute._utils.progress import say
from bidroute.core.promise import Promise
from bidroute.runtimes.served import serve_in
from bidroute.search.report import Row
from bidroute.search.screening import WORTHWHILE
from bidroute.search.search import Search


def conclude(search: Search) -> bool:
    """Returns whether a setting was worth it."""
    bench, max_loss, best = search.bench, search.max_loss, search.standings.best()
    table, worth = bench.table, best is not None and best.speed_up >= WORTHWHILE
    lines = [f"Left out {name}: {reason}" for name, reason in search.reasons.items()]
    if search.clock.left < 0:
        lines.append("The time ran out. A higher time limit would try more.")
    if bench.resolution > max_loss / 5:
        lines.append(
            f"Few samples were held out, so each margin (±) is at least {bench.resolution:.2%}. "
            "More samples, or more time to run them, would allow a faster setting."
        )
    with ExitStack() as undo, torch.no_grad():
        table.chosen = best if worth else table.rows[0]
        if best is not None and worth:
            search.install(best, undo)
            Promise(max_loss, best.runtime).attach(search.model)
            search.warm(serve_in(search.model, best.runtime, undo, table.record()), best)
            routing = f" with {best.route} at compute {best.compute:.2f}" if best.routes else ""
            lines.append(
                f"The model is {best.speed_up:.2f}× as fast, in {best.runtime}{routing}, and loses "
                f"{max(best.loss, 0):.2%}."
            )
        else:
            lines.append(f"The model is unchanged: {_obstacle(search, best)}.")
        say("\n".join([*([repr(table)] if len(table.rows) > 1 else []), *lines]), insist=True)
        undo.pop_all()
    return worth


def _obstacle(search: Search, best: Row | None) -> str:
    if best is not None and best.speed_up > 1:
        return f"within max_loss it is at best {best.speed_up:.2f}× as fast"
    if search.bench.resolution > search.max_loss:
        return "no setting can be shown to stay within max_loss"
    if search.clock.left < 0:
        return "the time ran out first"
    if len(search.bench.table.rows) > 1:
        return "every setting that saves time loses more than max_loss"
    return "no route or runtime can save it time"
