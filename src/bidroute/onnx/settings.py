"""Settings of the process that an export changes while it runs."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from onnxscript import rewriter
from onnxscript.rewriter.rules.common import slice_split_rule


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the exporter's advice, which is about calls that we make."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def hurried() -> Iterator[None]:
    """Leave out two kinds of work that would slow the export of a large graph.

    The garbage collector keeps searching the tracer's objects. And one of onnxscript's rewrites
    tries every pair of slices; the exporter has no option to drop it, so this patches their list.
    """
    with ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        if rules := getattr(rewriter, "_DEFAULT_REWRITE_RULES", None):
            undo.callback(setattr, rewriter, "_DEFAULT_REWRITE_RULES", rules)
            rewriter._DEFAULT_REWRITE_RULES = tuple(r for r in rules if r is not slice_split_rule)
        yield
