"""`speed_up` and `compare` on raw samples."""

import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from bidroute._utils import checks
from bidroute._utils.batches import Batches
from bidroute._utils.clock import devices_of, now
from bidroute._utils.probes import evaluating
from bidroute._utils.progress import say
from bidroute.hf.frontends import Frontend, frontend
from bidroute.hf.recorder import Batch, generate_again, generates, recording, written_logits
from bidroute.pricing.dial import budget, dial_of
from bidroute.search import comparison, speedup
from bidroute.search.bench import Trial
from bidroute.search.comparison import checked_trial
from bidroute.search.plan import OutOfTime
from bidroute.search.report import Comparison
from bidroute.search.speedup import TIME_LIMIT, check_request

_MOST_SAMPLES = 6000
_RECORDING_TIME = 0.1  # of the time limit
_FEWEST_BATCHES = 3


def speed_up[X](
    x: X,
    samples: Iterable[Any],
    max_loss: float = 0.01,
    *,
    processor: Any = None,
    call_options: Mapping[str, Any] | None = None,
    time_limit: float = TIME_LIMIT,
    **options: Any,
) -> X:
    """`bidroute.speed_up` for whatever takes raw samples. It works in place, and returns `x`.

    It runs `x` on the samples, and records the calls that reach the model. Generation is timed
    whole, and judged on the tokens that the stock model wrote.

    Args:
        x: A `SentenceTransformer`, a `CrossEncoder`, a pipeline or a transformers model.
        samples: Texts, pairs of texts, images or audio, as `x` takes them.
        max_loss: The share of the task's quality that may be lost.
        processor: For a transformers model, its tokenizer or processor.
        call_options: The keywords that you give `encode`, `predict`, the pipeline or `generate`,
            such as `{"batch_size": 8}`.
        time_limit: Seconds, with the recording.
        options: Others of `bidroute.speed_up`. A `metric` gets the model that `x` runs.
    """
    front, start = frontend(x, processor, call_options or {}), now(())
    check_request(front.model, max_loss, _checked(speedup.speed_up, options)["routes"])
    batches = _record(front, samples, _RECORDING_TIME * checks.number("time_limit", time_limit))
    if len(batches) < 2:
        raise ValueError(
            f"The samples make one batch of up to {front.batch_size}, and it takes at least two. "
            "Pass a few hundred."
        )
    left = max(time_limit - (now(()) - start), 0)
    speedup.speed_up(
        front.model, batches, max_loss, time_limit=left, **_how(front, batches) | options
    )
    return x


def compare(
    x: Any,
    samples: Iterable[Any],
    budgets: Sequence[float] | None = None,
    *,
    processor: Any = None,
    call_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """`bidroute.compare` for what `speed_up` takes, with the arguments of those two."""
    front = frontend(x, processor, call_options or {})
    _checked(comparison.compare, options)
    # What is written at the highest budget is the stock model's text.
    with budget(front.model, dial_of(front.model)[2]):
        batches = _record(front, samples, _RECORDING_TIME * TIME_LIMIT)
    return comparison.compare(front.model, batches, budgets, **_how(front, batches) | options)


def _checked(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options` with their defaults. Recording can take minutes, so a typo must show before it."""
    bound = inspect.signature(function).bind_partial(**options)
    bound.apply_defaults()
    checked_trial(**{name: bound.arguments[name] for name in Trial._fields})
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
        front.run(drawn[:1])  # The first call is slow.
        start = now(devices)
        front.run(drawn[:size])
        count = max(int(seconds / (now(devices) - start + 1e-9)), _FEWEST_BATCHES)
        batches.clear()
        # In one call, since a front end may sort its samples by length.
        with suppress(OutOfTime):
            front.run(drawn[: count * size])
    if not batches:
        raise ValueError("The samples never reached the model's forward or generate.")
    return batches


def _how(front: Frontend, batches: list[Batch]) -> dict[str, Any]:
    if all(map(generates, batches)):
        return {"forward": written_logits, "serve": generate_again, "kind": "generated"}
    return {"forward": front.forward, "kind": front.kind}
