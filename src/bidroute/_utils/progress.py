"""Progress for long calls: a bar where tqdm is installed, log lines where it isn't."""

import logging
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("bidroute")


def progress(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yield `steps`, and show how many of `total` are done."""
    if find_spec("tqdm"):
        from tqdm.auto import tqdm

        yield from tqdm(steps, title, total, leave=False)
        return
    for done, step in enumerate(steps, 1):
        yield step
        if done % max(total // 10, 1) == 0:
            say(f"{title}: {done}/{total}")


def say(message: str) -> None:
    """Log `message`, so that a program that has not set up logging shows it too."""
    logger.log(logging.INFO if logger.hasHandlers() else logging.WARNING, "%s", message)
