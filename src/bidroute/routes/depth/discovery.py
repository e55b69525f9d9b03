"""Finds a stack whose samples can leave early, by running it.

Its blocks must give a few rows of a batch what they give them in the whole, and the model's output
must follow from one vector of the last block for each sample.
"""

import contextvars
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._torch import tree_leaves
from bidroute._utils.probes import count_flops, evaluating, modules_in
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import error, linear_dtype, mismatch
from bidroute.core.layer import RoutedLayer
from bidroute.routes.depth.layer import DepthAuction
from bidroute.routes.depth.passage import Stock
from bidroute.routes.depth.readout import POOLS, Marks, Readout
from bidroute.routes.depth.recording import watch
from bidroute.routes.depth.stack import Call, Stack, has_rows, hidden_state, with_state
from bidroute.routes.losses import is_distribution, main_tensor
from bidroute.routes.reader import is_pretrained, path_to_model
from bidroute.routes.task import WHOLE_MODEL, Task, is_within

BY_POSITION = (
    "the output is read token by token, and a guess is only one vector for the whole sample"
)
_BATCHES = 3
# One vector must give the outputs to within this share of how they differ between samples.
_TOLERANCE = 0.25
_EXACT = 1e-3


class Refusal(Exception):
    """Why samples cannot leave a stack."""


class Place(NamedTuple):
    """Like modules that follow one another in a list."""

    name: str  # of the list
    start: int
    blocks: list[nn.Module]
    scope: str  # the name of the model whose output counts


class _Pass(NamedTuple):
    """The stock model on one batch."""

    batch: Any
    calls: list[Call]
    returned: list[Any]  # by each block
    marks: Marks
    output: Any


def places(task: Task) -> list[Place]:
    """Every run of two or more like blocks, the one with the most weights first."""
    model, found = task.model, []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_within(name, task.names):
            runs = _runs(list(module.children()))
            found += [Place(name, *run, path_to_model(model, name)) for run in runs]
    return sorted(found, key=lambda at: -sum(p.numel() for b in at.blocks for p in b.parameters()))


def host_name(model: nn.Module, place: Place) -> str:
    """The nearest module above the blocks that is no list, or else the scope."""
    name = place.name
    while name != place.scope and isinstance(
        model.get_submodule(name), nn.ModuleList | nn.Sequential
    ):
        name = name.rpartition(".")[0]
    return name


def examine(task: Task, place: Place) -> Stack:
    """What there is to know of these blocks. It raises `Refusal`."""
    model = task.model
    if any(isinstance(module, DepthAuction) for module in model.modules()):
        raise Refusal("the model's samples bid already")
    if any(isinstance(m, RoutedLayer) for block in place.blocks for m in modules_in(block)):
        raise Refusal("its blocks are routed already. Give convert all routes at once, in a list")
    passes = [_record(task, place, batch) for batch in task.batches.sample(_BATCHES)]
    outputs = [main_tensor(each.output) for each in passes]
    if len({each.shape[1:] for each in outputs}) > 1:
        raise Refusal(BY_POSITION)
    readout = _readout(task, place, passes)
    first, host = passes[0], host_name(model, place)
    scope = model.get_submodule(place.scope)
    lengths = [readout.positions(each.calls[0].x).shape[1] for each in passes]
    # The shortest and the longest tell apart what grows with the square of the length.
    ends = {n: passes[lengths.index(n)] for n in (min(lengths), max(lengths))}
    shared, flops = _cut(place, ends, _shared(passes))
    states = [*(call.x for call in first.calls[1:]), hidden_state(first.returned[-1])]
    return Stack(
        path=place.name.removeprefix(host).lstrip("."),
        start=place.start,
        scope=_level(host) - _level(place.scope),
        head=type(scope).__name__ if is_pretrained(scope) else None,
        mask=task.mask,
        shared=shared,
        nones=_nones(passes),
        readout=readout,
        dims=tuple(readout.positions(x).shape[2] for x in states),
        outputs=outputs[0][0].numel(),
        classes=outputs[0].ndim == 2 and is_distribution(task.loss, first.output),
        length=sorted(lengths)[len(lengths) // 2],
        flops=_by_position(flops),
    )


def by_position(output: Tensor) -> bool:
    """Whether an `output` has more than one vector for each sample."""
    return output.shape[2:].numel() > 1


def _runs(modules: list[nn.Module]) -> Iterator[tuple[int, list[nn.Module]]]:
    start = 0
    for _, group in groupby(modules, type):
        run = list(group)
        if len(run) > 1 and next(run[0].children(), None) is not None:
            yield start, run
        start += len(run)


def _level(name: str) -> int:
    return name.count(".") + bool(name)


def _record(task: Task, place: Place, batch: Any) -> _Pass:
    seen: list[tuple[int, Call, Any, Any]] = []

    def note(index: int, stock: Stock, call: Call, marks: Marks) -> Any:
        # Copies, since a block may work in place.
        kept = call.mapped(lambda _, t: t.clone() if t is call.x else t.detach())
        returned = call_theirs(stock, *call.args, **call.kwargs)
        seen.append((index, kept, with_state(returned, _copy(hidden_state(returned))), marks))
        return returned

    output = watch(task, place.scope, place.blocks, batch, note)
    if [index for index, *_ in seen] != list(range(len(place.blocks))):
        raise Refusal("the model does not call each of its blocks once, in their order")
    _, calls, returned, marks = map(list, zip(*seen, strict=True))
    states = [*(call.x for call in calls), *map(hidden_state, returned)]
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 for x in states):
        raise Refusal("its blocks do not take and return one tensor of features")
    main = main_tensor(output)
    if by_position(main):
        raise Refusal(BY_POSITION)
    if obstacle := next(filter(None, map(Call.obstacle, calls)), None):
        raise Refusal(
            f"its blocks are called with {obstacle}. Switch that off, as by use_cache=False"
        )
    if any(len(x) != len(main) for x in states):
        raise Refusal("its tensors and the output do not start with one row for each sample")
    return _Pass(batch, calls, returned, marks[0], output)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _shared(passes: list[_Pass]) -> list[tuple[str, ...]]:
    """Which arguments may have no row for each sample, the likeliest first.

    A first dimension that is neither 1 nor the batch's shows that. But any may match by chance.
    """
    names: set[str] = set()
    others: set[str] = set()

    def note(size: int, name: str, tensor: Tensor) -> Tensor:
        (others if tensor.shape[:1] in ((1,), (size,)) else names).add(name)
        return tensor

    for call in (call for each in passes for call in each.calls):
        call.mapped(partial(note, len(call.x)))
    return [(*sorted(names), *more) for more in ([], *zip(sorted(others - names)))]


def _cut(
    place: Place, passes: dict[int, _Pass], choices: list[tuple[str, ...]]
) -> tuple[tuple[str, ...], dict[int, list[int]]]:
    """The first choice of shared arguments with which rows can run alone, and their FLOPs."""
    for shared in choices:
        with suppress(Refusal):
            return shared, {n: _flops_alone(place, each, shared) for n, each in passes.items()}
    raise Refusal("its blocks give a sample something else when the batch has other rows")


def _nones(passes: list[_Pass]) -> int | None:
    forms = set()
    for each in passes:
        for call, returned in zip(each.calls, each.returned, strict=True):
            y, *rest = returned if isinstance(returned, tuple) else (returned,)
            plain = y.shape == call.x.shape and all(other is None for other in rest)
            forms.add((len(returned) if isinstance(returned, tuple) else 0) if plain else None)
    return forms.pop() if len(forms) == 1 else None


def _readout(task: Task, place: Place, passes: list[_Pass]) -> Readout:
    """The one that best gives the outputs, when its vector stands in every position."""
    last, expected = len(place.blocks) - 1, [_answers(each.output) for each in passes]

    def replayed(readout: Readout | None, known: _Pass) -> list[Tensor]:
        def step(index: int, *_: Any) -> Any:
            y = hidden_state(known.returned[index]).clone()
            if 0 < index < last:  # A sample that has left has no such output.
                y.zero_()
            elif index == last and readout is not None:
                views = readout.views(known.calls[0].x, known.marks)
                y.copy_(readout.written(readout.read(y, views), y))
            return with_state(known.returned[index], y)

        return _answers(watch(task, place.scope, place.blocks, known.batch, step))

    if _error([replayed(None, each) for each in passes[:1]], expected[:1]) > _EXACT:
        raise Refusal("the model reads more of its blocks' outputs than the last one's")
    y, errors = hidden_state(passes[0].returned[-1]), {}
    texts = (each.marks.texts for each in passes)
    paired = any(isinstance(t, Tensor) and t.any() for t in texts)
    for channels_first, pool in product((y.ndim > 3, y.ndim <= 3), POOLS):
        readout = Readout(pool, channels_first, paired)
        if pool != "normed mean" or readout.positions(y).shape[2] % 2 == 0:
            errors[readout] = _error([replayed(readout, each) for each in passes], expected)
            if errors[readout] < _EXACT:
                break
    best = min(errors, key=errors.__getitem__)
    if errors[best] > _TOLERANCE:
        raise Refusal(
            "the output is read token by token, or from more than the first, the last or the mean "
            "position of its last block"
        )
    return best


def _answers(output: Any) -> list[Tensor]:
    return [t.float() for t in tree_leaves(output) if isinstance(t, Tensor) and t.ndim]


def _error(actual: list[list[Tensor]], expected: list[list[Tensor]]) -> float:
    """That of the worst tensor of the outputs, beside its differences between samples."""
    worst = 0.0
    for ours, theirs in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True):
        alike = len({t.shape[1:] for t in theirs}) == 1 and sum(map(len, theirs)) > 1
        centre = torch.cat(theirs).mean(0) if alike else 0
        a, b = (torch.cat([(t - centre).flatten() for t in side]) for side in (ours, theirs))
        worst = max(worst, error(a, b))
    return worst


@torch.no_grad()
def _flops_alone(place: Place, known: _Pass, shared: tuple[str, ...]) -> list[int]:
    """Each block's FLOPs for one more sample. It raises unless rows can be run by themselves."""
    size = len(known.calls[0].x)

    def flops(block: nn.Module, call: Call, expected: Tensor, rows: list[int]) -> int:
        own = call.mapped(lambda n, t: t[rows] if has_rows(n, t, shared, size) else t)
        got: list[Any] = []

        def run() -> None:
            got.append(call_theirs(block.forward, *own.args, **own.kwargs))

        with Rejection() as rejection, evaluating(block.modules()):
            count = contextvars.Context().run(count_flops, run)
        if rejection or (
            mismatch(hidden_state(got[0]), expected[rows], linear_dtype(expected)) > WHOLE_MODEL
        ):
            raise Refusal
        return count

    # A table that is cut by mistake would be read past its end, which on a GPU ends the process.
    # So all rows first change places.
    turned = [*range(1, size), 0]
    flops(place.blocks[0], known.calls[0], hidden_state(known.returned[0]), turned)
    found, same = [], {}
    for block, call, returned in zip(place.blocks, known.calls, known.returned, strict=True):
        run = partial(flops, block, call, hidden_state(returned))
        one = run([size - 1])
        # What a call costs whatever its batch is no sample's. Blocks of one cost share the figure.
        if one not in same:
            same[one] = run([size - 1, 0]) - one
        found.append(same[one])
    return found


def _by_position(flops: dict[int, list[int]]) -> tuple[tuple[int, int], ...]:
    """Each block's FLOPs for a position and for a pair, from its totals at one or two lengths."""
    short, long = min(flops), max(flops)
    found = []
    for few, many in zip(flops[short], flops[long], strict=True):
        pair = min(max((many / long - few / short) / (long - short or 1), 0), many / long**2)
        found.append((max(round(many / long - pair * long), 1), round(pair)))
    return tuple(found)
