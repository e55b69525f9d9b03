"""How the user runs a model, and what counts as its quality."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from bidroute._utils import checks
from bidroute._utils.batches import Forward
from bidroute._utils.progress import say
from bidroute.runtimes import RUNTIMES
from bidroute.search.answers import UNKNOWN, kind_of
from bidroute.search.judge import Metric
from bidroute.search.measures import KINDS

CALLS = "forward", "serve", "answer"


class Trial(NamedTuple):
    """The arguments of `speed_up` of these names."""

    forward: Forward  # is one pass
    serve: Forward  # is what is timed
    answer: Forward  # gives what is judged
    kind: str
    metric: Metric | None = None
    mask: str | None = "attention_mask"


def checked_trial(
    forward: Forward,
    serve: Forward | None,
    answer: Forward | None,
    kind: str,
    metric: Metric | None,
    mask: str | None,
) -> Trial:
    """These arguments, if they go together."""
    checks.choice("kind", kind, KINDS)
    trial = Trial(forward, serve or forward, answer or forward, kind, metric, mask)
    for name in (*CALLS, "metric"):
        if (function := getattr(trial, name)) is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    return trial


def checked_runtimes(runtime: str | Sequence[str], trial: Trial) -> list[str]:
    """The runtimes to try. One that is named must be installed, and able to make the calls."""
    one_pass = trial.serve is trial.forward
    if runtime == "auto":
        return [name for name, kind in RUNTIMES.items() if one_pass or not kind.exports]
    listed: Any = runtime if isinstance(runtime, list | tuple) and runtime else [runtime]
    for name in listed:
        kind = RUNTIMES[checks.choice("runtime", name, RUNTIMES)]
        if kind.exports and not one_pass:
            raise ValueError(
                f"{name} runs one pass, so it cannot time serve= or generation. Leave runtime out."
            )
        if missing := kind.missing():
            raise ImportError(f"The runtime {name} is not installed: {missing}.")
    return [name for name in RUNTIMES if name in listed]


def resolved(kind: str, stock: nn.Module, output: Any) -> str:
    """The kind that `"auto"` stands for."""
    if kind == "auto" and (kind := kind_of(stock, output)) == UNKNOWN:
        say(
            "The output doesn't say what it is, so it must pass as every kind that it could be. "
            'kind=, such as "classes" or "embeddings", finds more speed.'
        )
    return kind
