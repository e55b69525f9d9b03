"""Tells a model's rejection of an input from every other error.

Conversion learns about a model by calling it on made-up inputs, which it may reject with any kind
of exception. So the kind says little, and this goes by whose code raised it.
"""

from collections.abc import Callable
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, Self

import torch

# These say nothing of the input, wherever they come from.
_OF_THE_MACHINE = MemoryError, OSError, Warning, torch.AcceleratorError, torch.OutOfMemoryError
_NO_MEMORY = "DefaultCPUAllocator"  # torch raises a plain RuntimeError for that.


class InputError(ValueError):
    """A check of ours has rejected its input. In a model, a routed layer is part of the model."""


class Rejection:
    """A `with` block that ends quietly if the model rejects its input. Any other error goes on.

    Afterwards it is true if that happened.

    Attributes:
        error: What the model raised.

    Examples:
        >>> with Rejection() as rejection:
        ...     torch.nn.Linear(3, 3)(torch.zeros(4))
        >>> type(rejection.error).__name__
        'RuntimeError'
    """

    error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.error = error if _rejects(error, traceback) else None
        return bool(self)

    def __bool__(self) -> bool:
        return self.error is not None


def call_theirs[R](function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call code of the user's, so that a `Rejection` knows it for that. A `forward` needs none."""
    return function(*args, **kwargs)


def _rejects(error: BaseException | None, traceback: TracebackType | None) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _OF_THE_MACHINE):
        return False
    if isinstance(error, RuntimeError) and _NO_MEMORY in str(error):
        return False
    theirs = False
    for frame, _ in walk_tb(traceback):  # from the outermost in, so the last of ours decides
        if _is_ours(frame):
            theirs = frame.f_code is call_theirs.__code__
        elif frame.f_code.co_name == "forward":
            theirs = True
    return theirs or isinstance(error, InputError)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "bidroute"
