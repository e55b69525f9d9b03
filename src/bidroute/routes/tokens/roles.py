"""What a block's argument has an entry for: each sample, each token, or each pair of tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bidroute._utils.wrappers import parts_of

SAMPLES, TOKENS = "B", "L"
_MOST_SKIPPED = 16  # class and register tokens


class Places(NamedTuple):
    """The tokens that a block is called on."""

    samples: Tensor  # [b], their rows of the batch
    tokens: Tensor  # [b, n], where each lies among its sample's L
    batch_size: int


class Role(NamedTuple):
    """One tensor among a block's arguments.

    Examples:
        >>> role = Role("position_ids", 0, ("B", "L"), "int64")
        >>> role.gather(torch.arange(5)[None], Places(torch.tensor([1]), torch.tensor([[0, 3]]), 2))
        tensor([[0, 3]])
    """

    name: str
    part: int  # its index, if the argument is a tuple such as (cos, sin)
    shape: tuple[int | str, ...]  # with `SAMPLES` and `TOKENS` for those axes
    dtype: str
    skipped: int = 0  # the first tokens, for which it has no entries

    @classmethod
    def from_record(cls, record: list[Any]) -> Self:
        name, part, shape, *rest = record
        return cls(name, part, tuple(shape), *rest)

    def fits(self, t: Any, samples: int, length: int) -> bool:
        """Whether `t` can play it in a batch of this size."""
        if not isinstance(t, Tensor) or t.ndim != len(self.shape):
            return False
        return all(
            size == length - self.skipped if axis == TOKENS else size in (samples, 1)
            for axis, size in zip(self.shape, t.shape, strict=True)
            if isinstance(axis, str)
        )

    def gather(self, t: Tensor, places: Places) -> Tensor:
        """The entries of `t` for these `places`."""
        shape = self.shape
        if SAMPLES not in shape:
            if TOKENS not in shape:
                return t
            # A table that all samples shared gets axes for samples and heads, as queries have.
            added = max(4 - t.ndim, 1) if t.ndim > 1 else 1
            shape, t = (SAMPLES, *[1] * (added - 1), *shape), t[(None,) * added]
        first = shape.index(SAMPLES)
        t = t.expand(*(places.batch_size if axis == SAMPLES else -1 for axis in shape))
        if not torch.compiler.is_compiling():  # A graph has one group, with every sample in place.
            # One row that stands for all samples need not be copied for each.
            shared = t.stride(first) == 0
            rows = places.samples
            t = t.narrow(first, 0, len(rows)) if shared else t.index_select(first, rows)
        index = (places.tokens[:, self.skipped :] - self.skipped).clamp(min=0)
        for at, axis in enumerate(shape):
            if axis == TOKENS:
                own = index[tuple(slice(None) if i in (first, at) else None for i in range(t.ndim))]
                t = t.gather(at, own.expand(*t.shape[:at], -1, *t.shape[at + 1 :]))
        return t

    def made_up(self, like: Tensor) -> Tensor:
        """Zeros that can play it for the tokens `like` [B, L, D]."""
        sizes = {SAMPLES: like.shape[0], TOKENS: like.shape[1] - self.skipped}
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.shape]
        dtype = getattr(torch, self.dtype)
        return like.new_zeros(shape, dtype=like.dtype if dtype.is_floating_point else dtype)


def possible_roles(name: str, part: int, t: Tensor, samples: int, length: int) -> Iterator[Role]:
    """All that the shape of `t` allows, the likeliest first. Only a run can tell which is right."""
    options: list[tuple[tuple[int, ...], int]] = []
    if t.shape[-2:] == (length, length):
        options.append(((t.ndim - 2, t.ndim - 1), 0))
    for skipped in range(min(_MOST_SKIPPED, length - 3) + 1):
        options += [((at,), skipped) for at, size in enumerate(t.shape) if size == length - skipped]
    for tokens, skipped in [*options, ((), 0)]:
        firsts = [at for at in range(min(tokens, default=1)) if t.shape[at] in (samples, 1)]
        for first in [*firsts, None]:
            shape = tuple(
                TOKENS if at in tokens else SAMPLES if at == first else size
                for at, size in enumerate(t.shape)
            )
            yield Role(name, part, shape, str(t.dtype).removeprefix("torch."), skipped)


def gathered(roles: tuple[Role, ...], named: dict[str, Any], places: Places) -> dict[str, Any]:
    """The arguments of a call, for these `places` alone."""
    named = dict(named)
    for role in roles:
        if (value := named.get(role.name)) is not None:
            parts = parts_of(value)
            parts[role.part] = role.gather(parts[role.part], places)
            named[role.name] = parts[0] if isinstance(value, Tensor) else tuple(parts)
    return named


def resized(roles: tuple[Role, ...], named: dict[str, Any]) -> tuple[Role, ...]:
    """The roles of those tensors that this call has, with their own sizes along the other axes."""
    found = []
    for role in roles:
        if named.get(role.name) is not None:
            sizes = zip(role.shape, parts_of(named[role.name])[role.part].shape, strict=True)
            found.append(
                role._replace(shape=tuple(a if isinstance(a, str) else b for a, b in sizes))
            )
    return tuple(found)


def made_up(roles: tuple[Role, ...], like: Tensor) -> dict[str, Any]:
    """Arguments with which a block can be measured on the tokens `like`."""
    parts: dict[str, list[Tensor]] = {}
    for role in roles:
        parts.setdefault(role.name, []).append(role.made_up(like))
    return {name: tuple(own) if own[1:] else own[0] for name, own in parts.items()}
