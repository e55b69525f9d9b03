"""Progress for long calls: a bar where tqdm is installed, log lines where it isn't."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec

from bidroute._utils.threads import PerTask

logger = logging.getLogger("bidroute")
_SILENT: PerTask[logging.Logger, bool] = PerTask("bidroute.silent")


def progress[T](steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yield `steps`, and show how many of `total` are done."""
    if find_spec("tqdm"):
        from tqdm.auto import tqdm

        yield from tqdm(steps, title, total, leave=False)
        return
    for done, step in enumerate(steps, 1):
        yield step
        if done % max(total // 10, 1) == 0:
            say(f"{title}: {done}/{total}")


def say(message: str, *, insist: bool = False) -> None:
    """Log `message`, so that a program that has not set up logging shows it too.

    With `insist`, so does one that shows only warnings.
    """
    logs = logger.hasHandlers() and (not insist or logger.isEnabledFor(logging.INFO))
    if not _SILENT.get(logger):
        logger.log(logging.INFO if logs else logging.WARNING, "%s", message)


def silence() -> AbstractContextManager[None]:
    """Let `say` say nothing, in this thread or task."""
    return _SILENT.holding({logger: True})


def columns(rows: list[list[str]]) -> str:
    """A table whose first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]).rstrip()
        for name, *cells in rows
    )
