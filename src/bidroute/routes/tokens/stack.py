"""Which tokens are left, on their way from one block of a stack to the next.

That cannot be an argument, since the model's own loop lies between two blocks.
"""

import threading
import warnings
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.utils.weak import WeakIdKeyDictionary

from bidroute._torch import (
    allowing_side_effects,
    in_checkpoint,
    tree_map_only,
    version_of,
)
from bidroute._utils.hooks import watched
from bidroute._utils.passes import checked, exporting_in_python, recomputing
from bidroute._utils.reruns import Repeated
from bidroute.core.padding import on_side
from bidroute.routes.tokens.blocks import Block
from bidroute.routes.tokens.groups import Batch, Group, at_hand, surely


class _Left(NamedTuple):
    """What a block has left for the next."""

    place: int  # the block's index
    batch: Batch
    version: int | None  # of the output, where torch counts writes
    output: Tensor | None = None  # Only a trace holds on to it.


class _Last(threading.local):
    def __init__(self) -> None:
        # A list of one: torch.compile loses assignments to a thread-local, and guards on lengths.
        self.left: list[_Left | None] = [None]


class _Mark:
    """Only weakly referred to, so it is gone as soon as the graph that made it ends."""


class TokenStack:
    """The tokens' state, which the auctions of one stack share. A copy starts with none.

    Attributes:
        blocks: By index.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self._last = _Last()
        # For passes that take turns in a thread, or go on from a hidden state that was kept.
        self._by_output = WeakIdKeyDictionary()
        self._mark = weakref.ref(_Mark())

    def __reduce__(self) -> tuple[type[TokenStack], tuple[()]]:
        return (
            TokenStack,
            (),
        )  # Each `StackLink` enters its block, so a copy of one takes no others.

    def leave(self, index: int, output: Tensor, batch: Batch) -> None:
        """Keep what the block at `index` has made of the tokens, until the next one asks."""
        if is_compiling():
            self._set(_Left(index, batch, _version(output), output))
        else:
            self._by_output[output] = left = _Left(index, batch, _version(output))
            self._set(left)

    def keep(self, rows: Tensor) -> None:
        """Go on with only these samples of this thread's pass, which another route has cut down.

        `find` then checks that the next block's input fits what is left.
        """
        if (left := self._last.left[0]) is None or not len(rows):
            return self.drop()
        batch, groups, size = left.batch, [], left.batch.groups[0].batch_size
        places = rows.new_full((size,), -1).index_put_((rows,), torch.arange(len(rows)).to(rows))
        for group in batch.groups:
            if own := (places[group.samples] >= 0).nonzero().squeeze(1).tolist():
                counts = group.counts and [group.counts[row] for row in own]
                width = max(*counts, 1) if counts else None
                tokens = group.places[own, :width], group.sizes[own, :width], group.owners[own]
                samples = places[group.samples[own]]
                groups.append(Group(samples, *tokens, counts, len(rows), group.joined))
        real, read, mask = (
            t[rows] if isinstance(t, Tensor) and len(t) == size else t
            for t in (batch.real, batch.read, batch.mask)
        )
        batch = batch._replace(groups=groups, real=real, read=read, mask=mask)
        return self._set(left._replace(batch=batch))

    def drop(self) -> None:
        """End this thread's pass."""
        self._set(None)

    def _set(self, left: _Left | None) -> None:
        if torch.compiler.is_dynamo_compiling():
            allowing_side_effects(self._set_in_graph, left)
        elif not recomputing():
            self._last.left[0] = left

    def _set_in_graph(self, left: _Left | None) -> None:
        self._last.left[0] = left
        if not is_exporting():
            self._mark = weakref.ref(_Mark())

    @property
    def left_in_this_graph(self) -> bool:
        """Whether the last block was compiled into the graph that is being traced."""
        return self._mark() is not None

    def find(self, index: int, given: Tensor, mask: Any) -> Batch | Tensor | None:
        """What the block at `index` may take over for its input `given`.

        That is the last block's batch, or only its `carriers` where those may have changed.
        """
        own = None if is_compiling() else self._by_output.get(given)
        left: _Left | None = own or self._last.left[0]
        if left is None or (is_exporting() and left.output is None):
            return None
        batch, block = left.batch, self.blocks[index]
        placed = block.convention.roles is not None  # Each such block may have a mask of its own.
        if (own or left.output is given) and left.version == _version(given):
            hooked = watched(before=block.wrappers, after=self.blocks[left.place].wrappers)
            if not hooked and (placed or _same(mask, batch.mask)):
                return batch
        x, group = block.turn(given).detach(), batch.groups[0]
        if x.shape[0] != group.batch_size or x.shape[1] != group.owners.shape[1]:
            return None
        if group.owners.device != x.device:
            batch = tree_map_only(Tensor, lambda t: t.to(x.device), batch)
        if not (same := _same(mask, batch.mask)) and not placed:
            return None
        carriers, intact = _checked(batch, x)
        if not same or is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return carriers
        return batch if intact.all() else carriers


class _Start(NamedTuple):
    """All that a block's call depends on besides its arguments."""

    found: Batch | Tensor | None  # by `TokenStack.find`
    watched: bool  # whether a user's hook is inside the block
    all_padding: bool  # whether one is inside any block, and so must find the padding computed


class StackLink:
    """How one block takes over the tokens of its stack."""

    def __init__(self, stack: TokenStack, block: Block, index: int) -> None:
        self.stack, self.block, self.index = stack, block, index
        stack.blocks[index] = block
        self._starts: Repeated[_Start] = Repeated()
        with torch.inference_mode(False):
            self._key = torch.tensor(id(self), device="cpu")
        _BY_KEY[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return StackLink, (self.stack, self.block, self.index)

    def take(self, given: Tensor, named: dict[str, Any], fixed: bool) -> tuple[Batch | None, bool]:
        """The tokens that are left, or None if the call needs all, and `Block.watched`."""
        if obstacle := self.block.obstacle(named, self.block.turn(given)):
            warn_of_full_run(f"it was called with {obstacle}")
            return None, False
        mask = named.get(self.block.convention.mask)
        if is_compiling():
            start = _Start(self._find_in_graph(given, mask, fixed), self.block.watched, False)
        elif _may_run_twice():
            start = self.repeated(given, mask)
        else:
            start = self._look(given, mask)
        if isinstance(start.found, Batch):
            return start.found, start.watched
        x, all_padding = self.block.turn(given), start.all_padding and not fixed
        return self._batch(x, mask, start.found, fixed, all_padding), start.watched

    def repeated(self, given: Tensor, mask: Any) -> _Start:
        """Look at the stack, or in a checkpoint's second pass get what its first saw."""
        look = partial(self._look, given, mask)
        return self._starts.get(look) or look()

    def _look(self, given: Tensor, mask: Any) -> _Start:
        found = self.stack.find(self.index, given, mask) if self.index else None
        asks = mask is not None and not isinstance(found, Batch)
        all_padding = asks and any(block.watched for block in self.stack.blocks.values())
        return _Start(found, self.block.watched, all_padding)

    def _find_in_graph(self, given: Tensor, mask: Any, fixed: bool) -> Batch | Tensor | None:
        if not self.index or not isinstance(mask, Tensor | None):
            return None
        # An operator hides how many tokens are left, which fixed counts need to save time.
        direct = fixed and not (self.block.module.training or torch.is_grad_enabled())
        if direct or is_exporting() or self.stack.left_in_this_graph:
            return self.stack.find(self.index, given, mask)
        # A checkpoint may rerun this graph alone, when the stack has long moved on.
        x = self.block.turn(given).detach()
        return _carriers(self._key, x, None if mask is None else mask.detach())  # type: ignore[no-any-return]

    def _batch(
        self, x: Tensor, mask: Any, carriers: Tensor | None, fixed: bool, all_padding: bool
    ) -> Batch | None:
        """Every real token, by itself or with the one that `carriers` names."""
        of = partial(Batch.of, x, mask=mask, carriers=carriers, width=x.shape[1] if fixed else None)
        if mask is None or (is_exporting() and _same_for_all_keys(mask)):
            return of()
        padding, known = self.block.padding(mask, x), at_hand(x) and not fixed
        if padding is None or (known and not padding[1]):
            warn_of_full_run()
            return None
        real, plain = padding
        if known and real.all():
            return of()
        side = None if all_padding else self.block.convention.unread
        read = None if side == "both" else ~real if side is None else ~real & on_side(real, side)
        if known:
            return of(real)._replace(read=read if read is not None and read.any() else None)
        if not fixed and not is_compiling():
            return of(real)._replace(read=read, plain=plain)
        real = checked(real, plain, "Joined tokens take only a padding mask")
        if fixed and read is not None:
            return of(checked(real, ~read.any(), "Fixed counts take no padding that is read"))
        return of(real)._replace(read=read)


_BY_KEY: weakref.WeakValueDictionary[int, StackLink] = weakref.WeakValueDictionary()


@torch.library.custom_op("bidroute::carriers", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _carriers(key: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """`StackLink.repeated` for a compiled graph: [B, L], the place of each token's carrier."""
    link = _BY_KEY[int(key)]
    found = link.repeated(link.block.turn(x), mask).found
    if not isinstance(found, Tensor):
        found = (found or Batch.of(x)).carriers
    return found.clamp(min=0).contiguous()


_carriers.register_fake(lambda key, x, mask: x.new_empty(x.shape[:2], dtype=torch.int64))


def _checked(batch: Batch, x: Tensor) -> tuple[Tensor, Tensor]:
    """The carriers [B, L] that hold for `x`, and the samples [B] for which those are the `batch`'s.

    A sample starts afresh if one of its tokens differs from its carrier.
    """
    own, carriers = torch.arange(x.shape[1], device=x.device), batch.carriers
    carriers = carriers.where(carriers >= 0, own)
    carried = x.gather(1, carriers.unsqueeze(2).expand_as(x))
    intact = ((carried == x) | (carried.isnan() & x.isnan())).flatten(1).all(1)
    return carriers.where(intact.unsqueeze(1), own), intact


def _may_run_twice() -> bool:
    """A quick test, since finding the checkpoints around a call is too slow for inference."""
    if torch.is_inference_mode_enabled():
        return False
    return torch.is_grad_enabled() or recomputing() or in_checkpoint(grad_enabled=False)


def _version(x: Tensor) -> int | None:
    return None if torch.compiler.is_dynamo_compiling() or x.is_inference() else version_of(x)


def _same_for_all_keys(mask: Any) -> bool:
    """Whether a mask is only broadcast along the keys. transformers traces that instead of None."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    return surely(mask.stride(3) == 0) and not surely(mask.shape[3] == 1)


def _same(a: Any, b: Any) -> bool:
    """Whether two blocks got the same mask. A checkpoint, FSDP or a move may have copied it."""
    if a is b or is_compiling():
        return a is b
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


def warn_of_full_run(reason: str = "its mask does more than hide padding") -> None:
    if not is_compiling() or exporting_in_python():
        warnings.warn(f"A block runs on every token, and saves no time: {reason}.", stacklevel=2)
