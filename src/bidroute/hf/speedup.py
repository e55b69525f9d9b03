"""`speed_up` and `compare` on raw samples."""

import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

from bidroute._utils import checks
from bidroute._utils.batches import Batches, Forward
from bidroute._utils.clock import devices_of, now
from bidroute._utils.passes import own_precision
from bidroute._utils.probes import evaluating
from bidroute._utils.progress import say
from bidroute.hf.frontends import Frontend, frontend
from bidroute.hf.generation import Generation
from bidroute.hf.recorder import CALL, Batch, arguments_in, recording, written_logits
from bidroute.pricing.dial import budget, dial_of
from bidroute.routes.saved import auctions
from bidroute.runtimes.served import served_in
from bidroute.search import comparison, speedup
from bidroute.search.plan import OutOfTime
from bidroute.search.report import Comparison
from bidroute.search.speedup import TIME_LIMIT, check_request
from bidroute.search.trial import CALLS, Trial, checked_runtimes, checked_trial

_MOST_SAMPLES = 6000
_RECORDING_TIME = 0.1  # of the time limit
_FEWEST_BATCHES = 3
OTHER_LABELS = "science", "sports", "politics", "business", "art"


def speed_up[X](
    x: X,
    samples: Iterable[Any],
    max_loss: float = 0.01,
    *,
    processor: Any = None,
    call_options: Mapping[str, Any] | None = None,
    other_labels: Sequence[str] = OTHER_LABELS,
    time_limit: float = TIME_LIMIT,
    **options: Any,
) -> X:
    """`bidroute.speed_up` for whatever takes raw samples. It works in place, and returns `x`.

    It runs `x` on the samples, records the calls that reach the model, and judges what your own
    call returns. Generation is timed whole, and judged on each token that the stock model wrote.

    The vectors of `encode` are judged after `truncate_dim` and a binary `precision`, but before any
    rounding to int8. A `CrossEncoder` is judged on its scores, and on its ranking of pairs with the
    same first text. A fill-mask pipeline is judged on its choice at each mask, and most others on
    every output of their model. A draft model is timed, but has no part in the loss.

    Args:
        x: A `SentenceTransformer`, a `CrossEncoder`, a pipeline or a transformers model.
        samples: Texts, pairs of texts, images or audio, as `x` takes them. For a `processor`,
            each may be a dict of its arguments, such as `{"images": image, "text": prompt}`.
        max_loss: The share of the task's quality that may be lost.
        processor: For a transformers model, its tokenizer or processor.
        call_options: The keywords that you give `encode`, `predict`, the pipeline or `generate`,
            such as `{"batch_size": 8}`.
        other_labels: A zero-shot pipeline must stay within `max_loss` with these labels too. If
            yours never change, `[]` finds more speed.
        time_limit: Seconds, with the recording.
        options: Others of `bidroute.speed_up`. A `metric` gets the model that `x` runs.
    """
    front, start = frontend(x, processor, call_options or {}, other_labels), now(())
    check_request(front.model, max_loss, _checked(speedup.speed_up, options)["routes"])
    batches = _record(front, samples, _RECORDING_TIME * checks.number("time_limit", time_limit))
    if len(batches) < 2:
        raise ValueError(
            f"The samples make one batch of up to {front.batch_size}, and it takes at least two. "
            "Pass a few hundred."
        )
    left = max(time_limit - (now(()) - start), 0)
    speedup.speed_up(
        front.model, batches, max_loss, time_limit=left, **_how(front, batches, options)
    )
    return x


def compare(
    x: Any,
    samples: Iterable[Any],
    budgets: Sequence[float] | None = None,
    *,
    processor: Any = None,
    call_options: Mapping[str, Any] | None = None,
    other_labels: Sequence[str] = OTHER_LABELS,
    **options: Any,
) -> Comparison:
    """`bidroute.compare` for what `speed_up` takes, with the arguments of those two."""
    front = frontend(x, processor, call_options or {}, other_labels)
    _checked(comparison.compare, options)
    # What is written at the highest budget is the stock model's text.
    routed = auctions(front.model) or not served_in(front.model)
    with own_precision(), budget(front.model, dial_of(front.model)[2]) if routed else nullcontext():
        batches = _record(front, samples, _RECORDING_TIME * TIME_LIMIT)
    return comparison.compare(front.model, batches, budgets, **_how(front, batches, options))


def _checked(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options` with their defaults. Recording can take minutes, so a typo must show before it."""
    bound = inspect.signature(function).bind_partial(**options)
    bound.apply_defaults()
    trial = checked_trial(**{name: bound.arguments[name] for name in Trial._fields})
    checked_runtimes(bound.arguments["runtime"] or "auto", trial)
    return bound.arguments


def _record(front: Frontend, samples: Iterable[Any], seconds: float) -> list[Batch]:
    """The calls for as many samples as take so many `seconds`."""
    drawn = Batches(samples, _MOST_SAMPLES, "samples").sample(_MOST_SAMPLES)
    random.Random(0).shuffle(drawn)
    say("Recording the model's calls")
    size, devices = front.batch_size, devices_of(front.model)
    # The first batch may flatter the pace. Then the calls so far have to do.
    deadline = now(devices) + 2 * seconds

    def check() -> None:
        if len(batches) >= _FEWEST_BATCHES * 4 and now(devices) > deadline:
            raise OutOfTime

    with evaluating(front.model.modules()), recording(front.model, check) as batches:
        try:
            front.run(drawn[:1])  # The first call is slow.
        except Exception as error:
            error.add_note("This was the first sample's call. Its keywords go in call_options.")
            raise
        start = now(devices)
        front.run(drawn[:size])
        count = max(int(seconds / (now(devices) - start + 1e-9)), _FEWEST_BATCHES)
        batches.clear()
        with suppress(OutOfTime):
            _run(front, front.choose(drawn, count * size), batches)
    if not batches:
        raise ValueError("The samples never reached the model's forward or generate.")
    if _generate(batches):
        batches.sort(key=lambda batch: batch[CALL].tokens)
    return batches


def _generate(batches: list[Batch]) -> bool:
    return all(isinstance(batch.get(CALL), Generation) for batch in batches)


@dataclass
class _Samples:
    """The raw samples of one call. They stay whole when its batch is cut up."""

    samples: list[Any]


def _run(front: Frontend, samples: list[Any], batches: list[Batch]) -> None:
    """Fill `batches`. Where the user's call is judged, one batch stands for each such call."""
    if front.answer is None:
        front.run(samples)
        return
    calls = [list(each) for each in batched(samples, front.batch_size, strict=False)]
    draw = random.Random(0)
    for own in draw.sample(calls, len(calls)):  # The time may run out.
        start = len(batches)
        try:
            front.run(own)
        finally:
            made = batches[start:]
            batches[start:] = [draw.choice(made) | {CALL: _Samples(own)}] if made else []


def _how(front: Frontend, batches: list[Batch], options: dict[str, Any]) -> dict[str, Any]:
    """The user's `options`, and for the rest what suits these batches."""
    how: dict[str, Any] = {"forward": front.forward, "kind": front.kind}
    if _generate(batches):
        how = {
            "forward": written_logits,
            "serve": lambda model, batch: batch[CALL].repeat(model),
            "answer": lambda model, batch: {"logits": batch[CALL].scores(model)},
            "kind": "generated",
        }
    elif (answer := front.answer) is not None:
        how["answer"] = lambda model, batch: answer(model, batch[CALL].samples)
    if options.get("forward"):  # It picks what is judged.
        how["answer"] = None
    own = {name: _on_arguments(options[name]) for name in CALLS if options.get(name)}
    return how | options | own


def _on_arguments(function: Forward) -> Forward:
    return lambda model, batch: function(model, arguments_in(batch))
