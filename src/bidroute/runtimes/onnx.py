"""ONNX Runtime, on a file that `bidroute.onnx` exports."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from bidroute._utils.probes import copy_sharing
from bidroute._utils.progress import say
from bidroute._utils.wrappers import by_name
from bidroute.runtimes.runtime import Calls, Run, Running


class Onnx:
    """The runtimes "onnx" and "onnx-int8"."""

    exact = False

    def __init__(self, int8: bool) -> None:
        self._int8 = int8

    def check(self, calls: Calls) -> None:
        if calls.serve is not calls.forward:
            raise ValueError(
                "An ONNX runtime times one exported pass, so it cannot time serve= or generation. "
                'Use runtime="torch".'
            )
        import bidroute.onnx  # noqa: F401  (It says which extra is missing.)

    def load(
        self, model: nn.Module, calls: Calls, batch: Any, routed: bool
    ) -> Callable[[float | None], Running]:
        from bidroute import onnx

        say(f"Exporting the {'routed' if routed else 'stock'} model")
        with TemporaryDirectory() as folder, torch.enable_grad():
            path = Path(folder) / "model.onnx"
            options = {"int8": self._int8, "budget_input": routed, "accept_loss": True}
            session = onnx.Session(
                onnx.export(model, batch, path, forward=calls.forward, **options)
            )

        def at(compute: float | None) -> Running:
            run = partial(session, compute=compute)
            if calls.answer is calls.forward:
                return Running(run, run, run, run)
            served = copy_sharing(model)
            served.forward = partial(_served, model, batch, run)
            return Running(run, run, partial(calls.answer, served), run)

        return at


class _Output(dict[str, Any]):
    """Its entries are attributes too, as in the outputs of transformers."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _served(model: nn.Module, like: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """A call of `model`, as a batch `like` the exported one."""
    named = by_name(model, args, kwargs)
    values = tuple(named.values())
    output = run(
        named
        if isinstance(like, Mapping)
        else values
        if isinstance(like, tuple | list)
        else values[0]
    )
    return _Output(output) if isinstance(output, dict) else output
