"""Divides the time and the batches of a `speed_up`."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor, nn

from bidroute._torch import tree_leaves, tree_map_only
from bidroute._utils.batches import Batches, Forward, as_tree
from bidroute._utils.clock import devices_of, now
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute._utils.tensors import mismatch
from bidroute.routes.losses import main_tensor
from bidroute.routes.task import WHOLE_MODEL
from bidroute.search.answers import answers_in
from bidroute.search.measures import OF_TOKENS

# The held-out batches are run for every row of the table. They are at most this share of all, take
# at most this share of the time limit for one pass, and hold at most so many items.
_HELD, _HELD_TIME, _HELD_ITEMS = 1 / 3, 0.04, 40_000
_HELD_ANSWERS = 1000, 4000  # samples, or tokens of a text
# Fitting learns more from many small batches than from a few large ones.
_STEPS, _FEWEST_STEPS, _STEP_ITEMS = 200, 8, 300
_ENOUGH_SECONDS = 1.5  # to time a batch roughly
_PASSES_A_STEP = 6.5  # in forward passes, with its share of what comes before and after the steps


class OutOfTime(BaseException):
    """No `Exception`, which the user's own `forward` or `metric` might catch."""


class Clock:
    """The time that a call has taken, and has left."""

    def __init__(self, limit: float) -> None:
        self.limit, self._start = limit, now(())

    @property
    def left(self) -> float:
        return self.limit - (now(()) - self._start)

    def check(self) -> None:
        if self.left < 0:
            raise OutOfTime

    def watching(self, forward: Forward) -> Forward:
        """`forward`, which raises `OutOfTime` once the time is up."""

        def watched(model: nn.Module, batch: Any) -> Any:
            self.check()
            return call_theirs(forward, model, batch)

        return watched

    def __str__(self) -> str:
        spent, left = (divmod(int(max(s, 0)), 60) for s in (self.limit - self.left, self.left))
        return "{}:{:02}, at most {}:{:02} left".format(*spent, *left)


class Workload(NamedTuple):
    """A mean batch."""

    seconds: float
    items: float  # tokens, or whatever else its linear layers run on
    samples: float
    answers: float  # the vectors that are judged
    judging: float  # the seconds that it takes to get those
    divisible: bool  # whether its first samples alone get what they get in it
    answer: Any  # to one of the batches
    output: Tensor  # the main one of a pass over it

    @classmethod
    def of(
        cls, model: nn.Module, forward: Forward, answer: Forward, batches: list[Any]
    ) -> Workload:
        rows: list[int] = []
        found: list[tuple[float, ...]] = []
        wholes, part, devices = [], None, devices_of(model)
        with Rejection():  # of a batch that is cut wrongly. This pass also warms the model up.
            part = main_tensor(call_theirs(forward, model, _divided(batches[0], 2)[0]))

        def note(_: nn.Module, args: tuple[Any, ...]) -> None:
            if args and isinstance(x := args[0], Tensor) and x.is_floating_point():
                rows.append(x.numel() // max(x.size(-1), 1) if x.ndim else 1)

        with ExitStack() as hooks:
            for module in model.modules():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    hooks.enter_context(module.register_forward_pre_hook(note))
            for batch in batches:
                if sum(each[-1] for each in found) > _ENOUGH_SECONDS:
                    break
                rows[:], start = [1], now(devices)
                judged = whole = main_tensor(output := forward(model, batch))
                judging = seconds = now(devices) - start
                most = max(rows)
                if answer is not forward:
                    output = answer(model, batch)
                    judged = next(iter(answers_in(output, "scores", None).values())).values
                    judging = now(devices) - start - seconds
                wholes.append(whole)
                found.append((seconds, most, _samples(batch), judged.shape[:-1].numel(), judging))
        divisible = False
        if part is not None and part.ndim and part.shape == (first := wholes[0][: len(part)]).shape:
            divisible = mismatch(part, first) <= WHOLE_MODEL
        seconds, items, samples, answers, judging = map(fmean, zip(*found, strict=True))
        return cls(seconds, items, samples, max(answers, 1), judging, divisible, output, wholes[-1])

    def held_out(self, batches: int, limit: float, kind: str) -> int:
        """How many of so many batches to judge on."""
        answers = self.answers if kind in OF_TOKENS else self.samples
        most = _HELD_TIME * limit / self.judging, _HELD_ITEMS / self.items
        return max(
            round(min(_HELD * batches, *most, _HELD_ANSWERS[kind in OF_TOKENS] / answers)), 1
        )

    def passes(self, samples: int, limit: float) -> int:
        """How many whole batches to run, for up to so many `samples` in about `limit` seconds."""
        return max(int(min(samples / self.samples, limit / self.seconds)), 2)

    def fitting(self, batches: Batches, limit: float) -> tuple[Batches, int]:
        """Batches and a number of steps, for a fit that takes about `limit` seconds."""
        affordable = limit / _PASSES_A_STEP / self.seconds  # in whole batches
        wanted = max(self.items / _STEP_ITEMS, _STEPS / max(affordable, 1e-9))
        parts = min(max(round(wanted), 1), int(self.samples)) if self.divisible else 1
        steps = min(max(int(affordable * parts), _FEWEST_STEPS), _STEPS)
        if parts > 1:
            pieces = [each for b in batches.sample(steps) for each in _divided(b, parts)]
            batches = Batches(pieces, steps)
        return batches, steps


def _samples(batch: Any) -> int:
    leaves = tree_leaves(as_tree(batch))
    return next((len(t) for t in leaves if isinstance(t, Tensor) and t.ndim), 1)


def _divided(batch: Any, parts: int) -> list[Any]:
    """Cut every tensor that has a row for each sample."""
    samples, tree = _samples(batch), as_tree(batch)
    parts = min(parts, samples)

    def piece(index: int) -> Any:
        def cut(t: Tensor) -> Tensor:
            return t.tensor_split(parts)[index] if t.shape[:1] == (samples,) else t

        return tree_map_only(Tensor, cut, tree)

    return [piece(index) for index in range(parts)]
