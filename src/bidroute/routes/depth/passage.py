"""One batch on its way through a stack.

The model's own code between two blocks always gets the whole batch. Only the blocks get less: the
rows of the samples that are left, also of their masks and biases.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bidroute._torch import assume, tree_map_only, version_of
from bidroute._utils.rejections import call_theirs
from bidroute.routes.depth.stack import Call, Stack, has_rows, hidden_state

type Stock = Callable[..., Any]
# A block's output for one sample, on the meta device, by the block and what it was given.
type Forms = dict[Any, Any]

_MOST_FORMS = 256


class Passage:
    """Which samples are left, and the guesses for the others.

    Attributes:
        size: Of the whole batch.
        views: `Readout.views` of the samples that are left.
        rows: [b], their rows of the batch. None until one has left.
        bids: For each auction so far, the `rows` that took part and their bids.
    """

    def __init__(self, stack: Stack, size: int, views: Tensor) -> None:
        self.stack, self.size, self.views = stack, size, views
        self.rows: Tensor | None = None
        self.bids: list[tuple[Tensor | None, Tensor]] = []
        self._gone: list[tuple[Any, Tensor]] = []  # rows, or None for all, and their guesses
        # The rows of tensors that have been cut. Token auctions know them again by their identity.
        self._cuts: dict[int, tuple[Tensor, int | None, Tensor]] = {}

    @property
    def over(self) -> bool:
        """Whether every sample has left."""
        return self.rows is not None and not self.rows.numel()

    def has_samples_of(self, x: Tensor) -> bool:
        """False if a block has broadcast one sample to many, which then all run every block."""
        return len(x) == self.size

    def bidders(self, x: Tensor) -> Tensor:
        """The rows of `x` whose samples bid."""
        if self.rows is None:
            return x
        known = self._cuts.get(id(x))
        if known is None or known[1] != _version(x):
            known = self._cuts[id(x)] = x, _version(x), x.index_select(0, self.rows)
        return known[2]

    def settle(self, lost: Tensor, features: Tensor, guess: Stock) -> Tensor | None:
        """Let the bidders that have `lost` leave. Returns the others' places among them, if any."""
        flags = lost.tolist()
        if not any(flags):
            return None
        rows, self._cuts = self.rows, {}
        if all(flags):  # as always at batch 1, where each operator counts
            self._gone.append((rows, guess(features)))
            self.rows = lost.new_empty(0, dtype=torch.int64)
            return self.rows
        gone, kept = lost.nonzero().squeeze(1), (~lost).nonzero().squeeze(1)
        self._gone.append((gone if rows is None else rows[gone], guess(features[gone])))
        self.rows, self.views = kept if rows is None else rows[kept], self.views[kept]
        return kept

    def run(self, stock: Stock, call: Call) -> Any:
        """The block's output for the whole batch. A sample that has left keeps its state."""
        if self.rows is None:
            return call_theirs(stock, *call.args, **call.kwargs)
        own = call.mapped(lambda name, t: self.bidders(t) if self._has_rows(name, t) else t)
        output = call_theirs(stock, *own.args, **own.kwargs)
        whole = self._widened(output, self.rows, call.x)
        self._cuts.pop(id(call.x), None)
        y = hidden_state(whole)
        self._cuts[id(y)] = y, _version(y), hidden_state(output)
        return whole

    def skip(self, stock: Stock, call: Call, index: int, forms: Forms) -> Any:
        """What takes the place of a block's output once the passage is `over`."""
        x, nones = call.x, self.stack.nones
        if nones is not None:
            return (x, *[None] * (nones - 1)) if nones else x
        # Only the block knows what shapes it gives, so one sample runs for each new kind of input.
        first = call.mapped(lambda name, t: t[:1] if self._has_rows(name, t) else t)
        key = index, repr(first.mapped(lambda _, t: t.detach().to("meta")))
        if (form := forms.get(key)) is None:
            if len(forms) >= _MOST_FORMS:
                forms.clear()
            output = call_theirs(stock, *first.args, **first.kwargs)
            form = forms[key] = tree_map_only(Tensor, lambda t: t.detach().to("meta"), output)

        def blank(t: Tensor) -> Tensor:
            shape = (self.size, *t.shape[1:]) if t.shape[:1] == (1,) else t.shape
            return x.new_zeros(shape, dtype=t.dtype)  # type: ignore[no-any-return]

        return tree_map_only(Tensor, blank, form)

    def finish(self, y: Tensor) -> Tensor:
        """The last block's output `y`, with its guess for each sample that has left."""
        if not self._gone:
            return y
        if self._gone[0][0] is None:
            return self.stack.readout.written(self._gone[0][1], y).expand_as(y).contiguous()
        rows, guesses = map(torch.cat, zip(*self._gone, strict=True))
        return y.index_put((rows,), self.stack.readout.written(guesses, y))

    def _has_rows(self, name: str, tensor: Tensor) -> bool:
        return has_rows(name, tensor, self.stack.shared, self.size)

    def _widened(self, output: Any, rows: Tensor, x: Tensor) -> Any:
        def widen(t: Tensor) -> Tensor:
            if t is not hidden_state(output) and not self._is_of(t, rows):
                return t
            alike = t.shape[1:] == x.shape[1:] and t.dtype == x.dtype
            return (x if alike else t.new_zeros(self.size, *t.shape[1:])).index_copy(0, rows, t)

        return tree_map_only(Tensor, widen, output)

    def _is_of(self, tensor: Tensor, rows: Tensor) -> bool:
        return tensor.shape[:1] == rows.shape


class TracedPassage(Passage):
    """A passage with no branch on the data, for an exported or compiled graph.

    Every sample bids in every auction, and has its first loss counted. With `cuts`, a block runs on
    the samples that are left, and on at least one. Without, it runs on all.
    """

    def __init__(self, stack: Stack, size: int, views: Tensor, cuts: bool) -> None:
        super().__init__(stack, size, views)
        self._cutting = cuts
        self._left: tuple[Tensor, Tensor] | None = None  # [B, 1], who has left, and [B, D]

    @property
    def over(self) -> bool:
        return False

    def has_samples_of(self, x: Tensor) -> bool:
        return True

    def bidders(self, x: Tensor) -> Tensor:
        return x

    def settle(self, lost: Tensor, features: Tensor, guess: Stock) -> None:
        lost, guesses = lost[:, None], guess(features)
        if self._left is not None:
            before, earlier = self._left
            lost, guesses = lost | before, earlier.where(before, guesses)
        self._left = lost, guesses

    def run(self, stock: Stock, call: Call) -> Any:
        if self._left is None or not self._cutting:
            return stock(*call.args, **call.kwargs)
        stays = ~self._left[0][:, 0]
        # Many operators take no empty batch.
        filler = (torch.arange(self.size, device=stays.device) == 0) & (stays.sum() == 0)
        rows = (stays | filler).nonzero().squeeze(1)
        assume(rows.shape[0] >= 1)
        own = call.mapped(lambda name, t: t[rows] if self._has_rows(name, t) else t)
        return self._widened(stock(*own.args, **own.kwargs), rows, call.x)

    def finish(self, y: Tensor) -> Tensor:
        assert self._left is not None
        gone, guesses = self._left
        return self.stack.readout.written(guesses, y).where(gone.view(-1, *[1] * (y.ndim - 1)), y)

    def _has_rows(self, name: str, tensor: Tensor) -> bool:
        return name not in self.stack.shared and _surely_has(tensor, self.size)

    def _is_of(self, tensor: Tensor, rows: Tensor) -> bool:
        return _surely_has(tensor, rows.shape[0])


def _surely_has(tensor: Tensor, rows: int) -> bool:
    """An export must add no guard, which would tie its graph to some sizes."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    holds = statically_known_true if torch.compiler.is_exporting() else guard_or_false
    return tensor.ndim > 0 and holds(tensor.shape[0] == rows)


def _version(x: Tensor) -> int | None:
    return None if x.is_inference() else version_of(x)
