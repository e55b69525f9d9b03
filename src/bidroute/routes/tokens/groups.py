"""Which tokens of a batch are left, in groups of samples of about one length."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bidroute._torch import assume

# On a CPU, one more group takes about as long as this many more tokens. It has its own auction, and
# its call of the block reads the weights again, here and in every later block.
_CALL_TOKENS = 128
# Filler that a block doesn't run on is only copied, which is about this many times as quick.
_COPYING = 12


def at_hand(tensor: Tensor) -> bool:
    """Whether Python can read `tensor` at once: no device must be waited for, and no graph cut."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def surely(fact: bool) -> bool:
    """Whether a `fact` about sizes holds for every input of a traced graph. It adds no guard."""
    if not torch.compiler.is_compiling():
        return fact
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(fact)


class Group(NamedTuple):
    """Samples that go through a block together. Each one's tokens come first, then filler."""

    samples: Tensor  # [b], their rows of the batch
    places: Tensor  # [b, n], where each token lies among its sample's L
    sizes: Tensor  # [b, n], how many of the input's tokens each carries; 0 for filler
    owners: Tensor  # [b, L], which of the n carries each token of the input
    counts: list[int] | None  # each sample's tokens; unknown unless they were read back
    batch_size: int
    joined: bool = False  # whether any token may carry another

    @property
    def ragged(self) -> bool:
        """Whether it may hold filler."""
        return self.counts is None or min(self.counts) < self.sizes.shape[1]

    @property
    def is_whole(self) -> bool:
        """Whether it is known to hold all tokens of the batch, each in its own place."""
        shape = self.batch_size, self.owners.shape[1]
        return not self.joined and not self.ragged and self.sizes.shape == shape

    @property
    def totals(self) -> Tensor:
        """[b], each sample's tokens."""
        return (self.sizes > 0).sum(1)

    @property
    def flat_places(self) -> Tensor:
        """[b, n], where each token lies among the batch's B × L."""
        if surely(self.batch_size == 1):
            return self.places
        return self.places + self.samples[:, None] * self.owners.shape[1]

    def may_exceed(self, tokens: int) -> bool:
        """Whether a sample may have more tokens than this."""
        if self.counts is not None:
            return max(self.counts) > tokens
        return not surely(self.owners.shape[1] <= tokens)

    def may_fall_to(self, tokens: int) -> bool:
        """Whether a sample may have no more tokens than this."""
        return self.counts is None or min(self.counts) <= tokens

    def read_padding(self, read: Tensor, width: int | None) -> Group:
        """The padding of its samples that is `read` [B, L], as a group of its own."""
        own = torch.arange(read.shape[1], device=read.device).expand_as(self.owners)
        sizes = torch.ones_like(own, dtype=torch.float32)
        everyone = self._replace(places=own, sizes=sizes, owners=own)
        return everyone.keeping(read[self.samples], None, width)[0]

    def gather(self, x: Tensor) -> Tensor:
        """Its tokens [b, n, D], from the batch's `x` [B, L, D]."""
        if self.is_whole:
            return x
        rows = x.flatten(0, 1).index_select(0, self.flat_places.flatten())
        return rows.view(*self.places.shape, x.shape[2])

    def keeping(
        self, keep: Tensor, carriers: Tensor | None = None, width: Any = None
    ) -> tuple[Group, Tensor]:
        """Return the group of the tokens to `keep` [b, n], and where in it each token goes.

        `carriers` [b, n] says which token carries each from now on. Without, the rest are padding.
        Unless `width` says so, a group on an accelerator gets no narrower before `Batch.read_back`.
        """
        ranks, counts = keep.cumsum(1), None
        if width is None and torch.compiler.is_compiling():
            # With filler up to 4 tokens, no later operator has a special case to guard against.
            width = ranks.max().clamp(min=4).item()
            assume(width >= 4)
        elif width is None and at_hand(keep):
            counts = ranks[:, -1].tolist()
            width = max(*counts, 1)
        elif width is None:
            width = keep.shape[1]
        slots = (ranks - 1).clamp_(min=0)
        slots = slots if carriers is None else slots.gather(1, carriers)

        def moved(values: Tensor) -> Tensor:
            return values.new_zeros(keep.shape[0], width).scatter_add_(1, slots, values)

        places, owners = moved(self.places * keep), slots.gather(1, self.owners)
        joined = carriers is not None
        sizes = moved(self.sizes if joined else self.sizes * keep)
        return Group(self.samples, places, sizes, owners, counts, self.batch_size, joined), slots

    def split(self, packed: bool) -> list[tuple[Group, Tensor | None]]:
        """Parts that waste less on filler than their extra calls cost, each with its rows."""
        if self.counts is None or len(self.counts) == 1 or not at_hand(self.sizes):
            return [(self, None)]
        parts = _parts(self.counts, _CALL_TOKENS * (_COPYING if packed else 1))
        if len(parts) == 1:
            return [(self, None)]
        groups: list[tuple[Group, Tensor | None]] = []
        for part in parts:
            rows, counts = self.samples.new_tensor(part), [self.counts[row] for row in part]
            places, sizes = (t[rows, : max(*counts, 1)] for t in (self.places, self.sizes))
            own = self.samples[rows], places, sizes, self.owners[rows], counts
            groups.append((Group(*own, self.batch_size, self.joined), rows))
        return groups


class Sent(NamedTuple):
    """A block's outputs before they are spread. With these, an exported graph drops the spread."""

    tokens: Tensor  # [b, n, D]
    padding: tuple[Group, Tensor] | None  # the padding that is read, and its [b, m, D]


class Batch(NamedTuple):
    """What one block leaves for the next."""

    groups: list[Group]
    real: Tensor | None  # [B, L], if there is padding
    read: Tensor | None = None  # [B, L], the padding whose output the model may read
    mask: Any = None  # as the model gave it
    plain: Tensor | None = None  # whether that only hides padding, until this is read back
    most_read: int | None = None  # of any sample's padding, if this was read back
    sent: Sent | None = None  # only in an export

    @classmethod
    def of(
        cls,
        x: Tensor,
        real: Tensor | None = None,
        width: int | None = None,
        *,
        mask: Any = None,
        carriers: Tensor | None = None,
    ) -> Batch:
        """Every real token of `x` [B, L, D] in one group, by itself unless it has `carriers`."""
        samples, length = x.shape[:2]
        own = torch.arange(length, device=x.device).expand(samples, length)
        rows = torch.arange(samples, device=x.device)
        counts = None if torch.compiler.is_compiling() else [length] * samples
        sizes = x.new_ones(samples, length, dtype=torch.float32)
        group = Group(rows, own, sizes, own, counts, samples)
        if carriers is not None:
            group = group if real is None else group._replace(sizes=sizes * real)
            group, _ = group.keeping((carriers == own) & (group.sizes > 0), carriers, width)
        elif real is not None:
            group, _ = group.keeping(real, None, width)
        return cls([group], real, mask=mask)

    @property
    def carriers(self) -> Tensor:
        """[B, L], the place of the token that carries each, and -1 for padding."""
        return self.spread([group.places for group in self.groups], padding=-1)

    def read_back(self, group: Group) -> tuple[Batch, Group] | None:
        """This and its one `group`, cut to size, in one wait. None if the mask isn't plain."""
        batch, totals = self, group.totals
        if self.plain is None:
            counts = totals.tolist()
        else:
            read = totals.new_zeros(()) if self.read is None else self.read.sum(1).max()
            *counts, plain, most = torch.cat([totals, self.plain[None], read[None]]).tolist()
            if not plain:
                return None
            batch = self._replace(plain=None, most_read=most, read=self.read if most else None)
        places, sizes = (t[:, : max(*counts, 1)] for t in (group.places, group.sizes))
        return batch, group._replace(places=places, sizes=sizes, counts=counts)

    def spread(self, values: list[Tensor], padding: float = 0) -> Tensor:
        """From each group's `values` [b, n, ...] to [B, L, ...]: a token gets its carrier's."""
        if self.groups[0].is_whole and self.real is None:
            return values[0]
        if self.real is None and surely(self.groups[0].batch_size == 1):
            return values[0][0].index_select(0, self.groups[0].owners[0])[None]
        rows, indices, start = [value.flatten(0, 1) for value in values], [], 0
        for group in self.groups:
            samples, width = group.sizes.shape
            firsts = torch.arange(samples, device=group.owners.device) * width + start
            indices.append(group.owners + firsts[:, None])
            start += samples * width
        index = self.by_sample(indices)
        # Filling the padding in afterwards saves a copy of all rows.
        afterwards = self.real is not None and len(rows) == 1 and at_hand(index)
        if self.real is not None and not afterwards:
            rows.append(rows[0].new_full((1, *rows[0].shape[1:]), padding))
            index = index.where(self.real, start)
        table = rows[0] if len(rows) == 1 else torch.cat(rows)
        out = table.index_select(0, index.flatten())
        if self.real is not None and afterwards:
            out.index_fill_(0, (~self.real).flatten().nonzero().squeeze(1), padding)
        return out.view(*index.shape, *table.shape[1:])

    def by_sample(self, values: list[Tensor]) -> Tensor:
        """From each group's `values` [b, ...] to [B, ...]."""
        if len(values) == 1:
            return values[0]
        return torch.cat(values)[torch.cat([group.samples for group in self.groups]).argsort()]


def _parts(counts: list[int], call_tokens: int) -> list[list[int]]:
    """Cut the samples, longest first, wherever the filler that it saves is worth another call."""
    order = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)

    def cut(rows: list[int]) -> list[list[int]]:
        savings = [
            (counts[rows[0]] - counts[row]) * (len(rows) - at) for at, row in enumerate(rows)
        ]
        best = savings.index(max(savings))
        return cut(rows[:best]) + cut(rows[best:]) if savings[best] > call_tokens else [rows]

    return cut(order)
