"""Puts a runtime in place, saves it with the model, and drops it when the weights change."""

import json
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import nn

from bidroute._torch import children_of
from bidroute._utils import checks
from bidroute._utils.passes import in_own_precision, unobserved
from bidroute._utils.wrappers import assign, wrappers_of
from bidroute.checkpoint.records import KEY
from bidroute.core.layer import RoutedLayer
from bidroute.routes.reader import is_pretrained
from bidroute.routes.route import Addition, add_layer
from bidroute.runtimes.entrances import Entrance, Shortcut, entrances_of, rewrap
from bidroute.runtimes.registry import RUNTIMES
from bidroute.runtimes.runtime import Runtime, device_type
from bidroute.runtimes.watch import Watch, checksum, unwatchable

NAME = "runtime_record"
_ROOM = 8192  # bytes, for a report and the notes
_DERIVING = threading.RLock()


class Served(Addition):
    """Says in which runtime a model runs, and saves that with it. `set_runtime` makes one.

    It is the child of a module that has no others, since a model may call all its own children.

    Attributes:
        runtime: A name in `RUNTIMES`.
        depth: How many modules up the model is.
        weights: The checksum of the weights that the runtime was chosen for.
        own_notes: The runtime's `notes`.
        report: What `speed_up` measured, as JSON can hold it.
    """

    settings = ("runtime",)

    def __init__(
        self,
        runtime: str,
        depth: int,
        weights: int = 0,
        own_notes: dict[str, Any] | None = None,
        report: Any = None,
    ) -> None:
        super().__init__(_ROOM)
        self.runtime, self.depth, self.weights = runtime, depth, weights
        self.own_notes, self.report = own_notes or {}, report
        self.derived = _Derived()
        self._make_room()

    def record(self) -> dict[str, Any]:
        names = "runtime", "depth", "weights", "own_notes", "report"
        return {name: getattr(self, name) for name in names}

    def load_record(self, record: dict[str, Any]) -> None:
        self.weights, self.report = record["weights"], record["report"]
        self.own_notes, self.derived = record["own_notes"], _Derived()
        self._make_room()

    def _before_loading(self, state: dict[str, Any], prefix: str) -> None:
        if prefix + KEY not in state:  # A stock checkpoint loads too. The checksum then decides.
            state |= self.state_dict(prefix=prefix)
        super()._before_loading(state, prefix)

    def _make_room(self) -> None:
        """A loader makes no room, so all records are of one size unless a report is very long."""
        self._move_record(self.device, _ROOM * (1 + len(json.dumps(self.report)) // (_ROOM - 1024)))

    def scope(self, model: nn.Module, name: str) -> nn.Module:
        """The module that it serves, if this one is at `name` in `model`."""
        return model.get_submodule(".".join(name.split(".")[: -self.depth]))

    def attach(self, model: nn.Module, name: str) -> None:
        if (kind := RUNTIMES.get(self.runtime, Runtime)) is Runtime:
            return
        scope = self.scope(model, name)
        added: dict[nn.Module, list[Any]] = {m: [Shortcut(m)] for m in kind.places(scope)}
        for module in entrances_of(scope):
            added.setdefault(module, []).insert(0, Entrance(self, scope, module))
        rewrap(scope, added)

    def detach(self, model: nn.Module, name: str) -> None:
        rewrap(self.scope(model, name), {})

    def after_restore(self, model: nn.Module, name: str) -> None:
        """Take in the routed layers that came after this one, and say if it cannot run here."""
        self.attach(model, name)
        scope = self.scope(model, name)
        if self.runtime != Runtime.name and (reason := obstacle(self.runtime, scope)):
            self._refuse(scope, reason)

    @property
    def failure(self) -> str | None:
        """Why the runtime has left a call to the model's own precision, once one has been made."""
        if (runtime := self.derived.runtime) is not None:
            return runtime.failure
        return self.derived.refusal or "no call reaches the model in eval mode"

    def take_over(self, other: Served) -> None:
        """Keep what `other` has derived for the same model, at the same weights and settings."""
        self.own_notes, self.derived = other.own_notes, other.derived
        if (runtime := self.derived.runtime) is not None:
            self.derived.watch = Watch(runtime.model, runtime.exports)

    def serving(self, scope: nn.Module) -> Runtime | None:
        """The runtime, if it may take a call that starts now."""
        derived = self.derived
        if in_own_precision() or not unobserved():
            return None
        if derived.fitting:
            return derived.runtime
        if torch.is_grad_enabled() or scope.training:
            return None
        if derived.refusal:
            # The cause may pass, but looking is slow, so the pauses between looks double.
            derived.refused_calls += 1
            if derived.refused_calls.bit_count() > 1 and device_type(scope) == derived.device:
                return None
        if derived.watch is None or not derived.watch.holds:
            with _DERIVING, torch.inference_mode(False), torch.no_grad():
                self._derive(scope)
        watch = derived.watch
        if watch is None or watch.training or torch.is_autocast_enabled(derived.device):
            return None
        return derived.runtime

    def _derive(self, scope: nn.Module) -> None:
        derived, device = self.derived, device_type(scope)
        if reason := obstacle(self.runtime, scope):
            return self._refuse(scope, reason)
        kind = RUNTIMES[self.runtime]
        watch = Watch(scope, kind.exports)
        if watch.weights != self.weights:
            return self._refuse(
                scope,
                "the weights have changed since that was chosen. For the new ones, call "
                f"bidroute.set_runtime(model, {self.runtime!r})",
            )
        if derived.watch is None or derived.watch.rest != watch.rest:
            derived.runtime = kind(scope, self.own_notes)
        derived.watch, derived.device, derived.refusal = watch, device, None

    def _refuse(self, scope: nn.Module, reason: str) -> None:
        derived = self.derived
        derived.watch = derived.runtime = None
        derived.device = device_type(scope)
        if reason == derived.refusal:
            return
        derived.refusal, derived.refused_calls = reason, 0
        warnings.warn(
            f"The model runs in its own precision, and not in {self.runtime}: {reason}.",
            stacklevel=1,
        )

    def extra_repr(self) -> str:
        return self.runtime


class _Derived:
    """All that follows from the weights. A copy starts with none."""

    watch: Watch | None = None
    runtime: Runtime | None = None
    device = "cpu"
    refusal: str | None = None  # why there is no runtime
    refused_calls = 0
    fitting = False

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


def set_runtime[Model: nn.Module](model: Model, runtime: str) -> Model:
    """Have `model` run in `runtime`, as `speed_up` does, but with nothing measured. Returns it.

    The runtime takes calls in eval mode without gradients, until the weights change. It is saved
    with the model. `compare` tells what it loses.

    Weights that are mapped from a file are copied into memory at the first call. In a 16-bit
    runtime, hooks see 16-bit tensors. ONNX Runtime serves only calls of the whole model with one
    budget for all samples, and never generation.

    Args:
        model: Any module, with routed layers or without.
        runtime: `"torch"` for the model's own precision, `"torch-bf16"`, `"torch-fp16"`,
            `"torch-int8"`, `"onnx"` or `"onnx-int8"`.

    Examples:
        >>> model = set_runtime(nn.Sequential(nn.Linear(64, 64)), "torch")
        >>> list(model.state_dict())
        ['0.weight', '0.bias']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if reason := obstacle(checks.choice("runtime", runtime, RUNTIMES), scope_of(model)):
        raise ValueError(f"This model cannot run in {runtime}: {reason}.")
    with ExitStack() as undo:
        serve_in(model, runtime, undo)
        undo.pop_all()
    return model


def serve_in(model: nn.Module, runtime: str, undo: ExitStack, report: Any = None) -> Served | None:
    """`set_runtime`, until `undo` is closed. Without a new `report`, any earlier one stays."""
    inside = set(model.modules())
    outer = (w for m in inside for w in wrappers_of(m) if isinstance(w, Entrance))
    if any(entrance.scope not in inside for entrance in outer):
        raise ValueError("This is a part of a model that has a runtime. Pass the whole model.")
    for name, old in served_in(model).items():
        report, host = report or old.report, model.get_submodule(name.rpartition(".")[0])
        old.detach(model, name)
        delattr(host, NAME)
        undo.callback(add_layer, model, name, old, ExitStack())
    if runtime == Runtime.name and report is None:
        return None
    scope = scope_of(model)
    name = f"{_host_in(scope)}.{NAME}".lstrip(".")
    served = Served(runtime, name.count(".") + 1, report=report).to(next(scope.parameters()).device)
    if runtime != Runtime.name:
        served.weights = checksum(scope.parameters())
    add_layer(scope, name, served, undo)
    return served


@contextmanager
def fitting_in(model: nn.Module, runtime: str) -> Iterator[None]:
    """Let a runtime that `learns` take every call, while only the bids' weights may change."""
    with ExitStack() as undo:
        if served := serve_in(model, runtime, undo):
            assign(served.derived, "runtime", RUNTIMES[runtime](scope_of(model), {}), undo)
            served.derived.fitting = True
        yield


def served_in(model: nn.Module) -> dict[str, Served]:
    """By name. There is at most one, unless parts of `model` were given runtimes of their own."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Served)}


def obstacle(runtime: str, scope: nn.Module) -> str | None:
    """Why that runtime cannot serve `scope` here."""
    if (kind := RUNTIMES.get(runtime)) is None:
        return "this release of bidroute doesn't know it"
    return None if kind is Runtime else kind.missing() or unwatchable(scope) or kind.obstacle(scope)


def scope_of(model: nn.Module) -> nn.Module:
    """The model, or the transformers model that is most of it, since only that one gets saved."""
    inner = next((m for m in model.modules() if is_pretrained(m)), model)
    own, whole = (sum(p.numel() for p in each.parameters()) for each in (inner, model))
    return inner if own > 0.9 * whole or hasattr(type(model), "save_pretrained") else model


def _host_in(scope: nn.Module) -> str:
    """A norm if there is one, which adapters and quantisers leave alone."""
    routed = {m for r in scope.modules() if isinstance(r, RoutedLayer) for m in r.modules()}
    ranks: dict[str, tuple[bool, bool, int]] = {
        name: (module in routed, bool(children_of(module)), weight.ndim)
        for name, module in scope.named_modules()
        if (weight := next(module.parameters(recurse=False), None)) is not None
    }
    return min(ranks, key=ranks.__getitem__)
