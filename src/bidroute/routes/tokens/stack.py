"""Works out which tokens a block is left with, from its input and its mask."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from bidroute._torch import assert_on_device, tree_map_only, version_of
from bidroute._utils.passes import exporting_in_python, recomputing
from bidroute._utils.threads import PerThread
from bidroute.core.padding import on_side
from bidroute.routes.tokens.blocks import Block
from bidroute.routes.tokens.groups import Batch, at_hand, surely

# The model's own loop lies between two blocks, so a `Batch` goes along with the output. It is found
# by the output's memory too, which a checkpoint's second pass and FSDP's views share.
_BY_MEMORY: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Batch]] = weakref.WeakKeyDictionary()
_LAST_SENT: PerThread[tuple[torch.Size, Batch]] = PerThread()


def send(batch: Batch, y: Tensor) -> None:
    """Send `batch` to the next block, along with the output `y`."""
    y.bidroute_batch = batch  # type: ignore[attr-defined]
    if not torch.compiler.is_compiling():
        _BY_MEMORY[_memory(y)] = y.shape, y.stride(), batch
        _LAST_SENT.values[:] = [(y.shape, batch)]


class Arrival:
    """The way into one block. Calling it gives the tokens left, or None if the call needs all."""

    def __init__(self, block: Block, first: bool) -> None:
        self.block, self.first = block, first
        self._followed = False  # whether the last pass got its tokens from the block before

    def __call__(self, given: Tensor, named: dict[str, Any], fixed: bool) -> Batch | None:
        if obstacle := self.block.obstacle(named):
            warn_of_full_run(f"it was called with {obstacle}")
            return None
        mask = named.get(self.block.convention.mask)
        batch = None if self.first else self._sent_with(given)
        if batch is not None and _same(mask, batch.mask):
            return batch
        return self._afresh(self.block.turn(given), mask, fixed)

    def _sent_with(self, given: Tensor) -> Batch | None:
        attached = getattr(given, "bidroute_batch", None)
        batch = attached if isinstance(attached, Batch) else None
        if exporting_in_python():
            if batch is None and self._followed:
                raise NotImplementedError(
                    "A block gets a copy of the last one's output, so an export cannot tell which "
                    "tokens were joined. Remove the hook or wrapper that copies it."
                )
            if batch and batch.sent and batch.sent.version != version_of(given):
                return batch._replace(sent=None)
        if torch.compiler.is_compiling():
            return batch
        if batch is None:
            shape, stride, batch = _BY_MEMORY.get(_memory(given), (None, None, None))
            batch = batch if (shape, stride) == (given.shape, given.stride()) else None
        if not recomputing():
            batch = batch or self._of_a_copy(given)
            self._followed = batch is not None
        elif self._followed and batch is None:
            raise RuntimeError(
                "A checkpoint gave this block a copy of its input, which doesn't say which tokens "
                "were joined. Checkpoint without offloading."
            )
        return batch

    def _of_a_copy(self, given: Tensor) -> Batch | None:
        """This thread's last batch, if a hook or a move has left its joined tokens equal."""
        if not _LAST_SENT.values or _LAST_SENT.values[0][0] != given.shape:
            return None
        x = self.block.turn(given).detach()
        batch: Batch = tree_map_only(Tensor, lambda t: t.to(x.device), _LAST_SENT.values[0][1])
        again = batch.spread([group.gather(x) for group in batch.groups])
        if batch.real is not None:
            again = again.where(batch.real[..., None], x)
        if not torch.equal(again, x):
            return None
        _BY_MEMORY[_memory(given)] = given.shape, given.stride(), batch
        return batch

    def _afresh(self, x: Tensor, mask: Any, fixed: bool) -> Batch | None:
        """Every real token, each by itself."""
        if mask is None:
            return Batch.of(x)
        if is_exporting() and _same_for_all_keys(mask):
            return Batch.of(x)._replace(mask=mask)
        padding, known = self.block.padding(mask, x), at_hand(x) and not fixed
        if padding is None or (known and not padding[1]):
            warn_of_full_run()
            return None
        real, plain = padding
        if known and real.all():
            return Batch.of(x)._replace(mask=mask)
        side = self.block.convention.unread
        read = None if side == "both" else ~real if side is None else ~real & on_side(real, side)
        batch = Batch.of(x, real, x.shape[1] if fixed else None)._replace(mask=mask)
        if known:
            return batch._replace(read=read) if read is not None and read.any() else batch
        if not fixed and not torch.compiler.is_compiling():
            return batch._replace(read=read, plain=plain)
        assert_on_device(plain, "Joined tokens take only a padding mask")
        if fixed and read is not None:
            assert_on_device(~read.any(), "Fixed counts take no padding that the model reads")
            return batch
        return batch._replace(read=read)


def _same_for_all_keys(mask: Any) -> bool:
    """Whether a mask is only broadcast along the keys. transformers traces that instead of None."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    return surely(mask.stride(3) == 0) and not surely(mask.shape[3] == 1)


def _memory(x: Tensor) -> Any:
    return torch.func.debug_unwrap(x).untyped_storage()


def _same(a: Any, b: Any) -> bool:
    """Whether two blocks got the same mask. A checkpoint, FSDP or a move may have copied it."""
    if a is b or torch.compiler.is_compiling():
        return a is b
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


def warn_of_full_run(reason: str = "its mask does more than hide padding") -> None:
    if not torch.compiler.is_compiling() or exporting_in_python():
        warnings.warn(f"A block runs on every token, and saves no time: {reason}.", stacklevel=2)
