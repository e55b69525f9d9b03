"""Gives a step its threads and its memory, with as little Python as possible."""

import threading
from typing import Any

import torch

from bidroute.kernels.cpu.launch import Crew, Step
from bidroute.kernels.cpu.matrices import LINE
from bidroute.kernels.cpu.threads import worth

# Several shares for each thread let a fast core make up for a slow one. A short job gets fewer,
# since each share starts its streams from memory anew.
_SHARES_A_THREAD, _SHARES_OF_A_SHORT_JOB, _SHORT = 4, 2, 2e7
# Up to so many FLOPs, threads spin between phases. Otherwise each phase is launched.
_SPINNING = 2.5e8
_KEPT_BYTES = 64 << 20  # A smaller job frees what a large one has left beyond this.


class _Memory(threading.local):
    """Bytes that each caller keeps from call to call, since fresh pages are slow to touch."""

    size = address = 0

    def get(self, size: int) -> int:
        """The address of so many. They last until this thread asks again."""
        if not size <= self.size <= max(4 * size, _KEPT_BYTES):
            self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
            self.size, self.address = size, self._tensor.data_ptr()
        return self.address


BUFFERS, _SCRATCH = _Memory(), _Memory()


def run(step: Step, phases: int, flops: int, scratch: int, *arguments: Any) -> None:
    """Run a step that takes as long as so many float32 `flops`. A thread gets `scratch` bytes."""
    threads, scratch = worth(flops), scratch + -scratch % LINE
    each = _SHARES_OF_A_SHORT_JOB if flops <= _SHORT else _SHARES_A_THREAD
    shares = 1 if threads == 1 else threads * each
    memory = _SCRATCH.get(threads * scratch)
    at_once = phases if flops <= _SPINNING else 1
    for first in range(0, phases, at_once):
        step(Crew(threads, shares, memory, scratch, at_once, first), *arguments)
