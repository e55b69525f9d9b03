"""State that belongs to a call under way."""

import threading

from torch import Tensor


class PerThread(threading.local):
    """Tensors that only this thread sees. A copy starts empty."""

    def __init__(self) -> None:
        # A list to change in place: torch.compile loses assignments to a thread-local.
        self.tensors: list[Tensor | None] = []

    def __reduce__(self) -> tuple[type["PerThread"], tuple[()]]:
        return PerThread, ()
