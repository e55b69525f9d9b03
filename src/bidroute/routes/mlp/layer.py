"""Routes a stock MLP, whose modules, parameters and code all stay."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._torch import children_of, hooks_of, in_dispatch_mode, parameters_of
from bidroute._utils import optimizers
from bidroute._utils.hooks import watched, watched_in_backward
from bidroute._utils.options import build
from bidroute._utils.passes import recomputing
from bidroute._utils.progress import say
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import unwrap_forward, wrap_forward
from bidroute.checkpoint import migration
from bidroute.checkpoint.records import KEY, absolute, prefixed, under
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.mlp.slices import SlicedExperts
from bidroute.routes.route import AddedLayer, host_of

# What a down projection calls its layer.
NAME = "mixture"
LARGE = 32  # hidden units of an expert


class SplitMLP(AddedLayer, MixtureOfExperts):
    """The child `mixture` of an MLP's down projection. Its experts are slices of that MLP.

    It wraps the `forward` of the linear layers. As a rule an up projection only keeps its input,
    and returns no features, so the model's activation costs nothing. The down projection then runs
    the winners. That works even where two modules hold half of the MLP each.

    Where someone needs the hidden units, as a hook or an adapter does, the MLP runs as it always
    did, and the losers' units are zeroed before the down projection. The output is the same.

    Attributes:
        needs: The names of the up projections, relative to the down projection.
        dropout: The share of the hidden units that the model drops in train mode.
        spread: How much a feature of an expert's output varies, which paces fitting.
        padding: The arguments of `bind` for the padding that it may skip, if any.
    """

    experts: SlicedExperts

    def __init__(
        self, experts: SlicedExperts, router: nn.Module, needs: list[str], dropout: float
    ) -> None:
        MixtureOfExperts.__init__(self, experts, router)
        self.needs, self.dropout = needs, dropout
        self.spread = 0.0
        self.padding: Any = None
        self._fast: PerThread[bool] = PerThread()  # during a call of the MLP's module
        self._inputs: PerThread[Tensor] = PerThread()  # from an up to the down projection
        self._weights: PerThread[Tensor] = PerThread()  # from `_zero_losers` to that
        self._migrated = self._loaded = False
        self.make_room()

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        down, saved = name.rpartition(".")[0], record["experts"]
        linears = linears_at(model, [*(absolute(up, down) for up in record["needs"]), down])
        sizes = (saved[key] for key in ("hidden_dim", "num_experts", "activation"))
        experts = SlicedExperts(linears, *sizes)
        router = build(record["router"], experts.offsets.device, experts.offsets.dtype)
        return cls(experts, router, record["needs"], record["dropout"])

    def record(self) -> dict[str, Any]:
        order = self.experts.order
        own = {"needs": self.needs, "dropout": self.dropout}
        return super().record() | own | {"order": None if order is None else order.tolist()}

    def load_record(self, record: dict[str, Any]) -> None:
        super().load_record(record)
        order = record["order"]
        self.experts.order = order and torch.tensor(order, device="cpu")
        self._migrated = record.get("migrated", False)
        self.make_room()
        self._loaded = True

    def attach(self, model: nn.Module, name: str) -> None:
        down = name.rpartition(".")[0]
        self.site = Places.of(model, [*(absolute(up, down) for up in self.needs), down])
        for module, around in self._wrappers():
            wrap_forward(module, around, ExitStack())
        for linear in self.experts.sources:
            vars(linear)["qconfig"] = None  # Else torch's quantiser would swap it, and us with it.
        self._hooks = [
            self.site.mlp.register_load_state_dict_pre_hook(self._before_mlp_loads),
            self.site.mlp.register_load_state_dict_post_hook(self._after_mlp_loads),
        ]

    def detach(self, model: nn.Module, name: str) -> None:
        for module, around in self._wrappers():
            unwrap_forward(module, around)
        for linear in self.experts.sources:
            vars(linear).pop("qconfig", None)
        for hook in self._hooks:
            hook.remove()

    def after_restore(self, model: nn.Module, name: str) -> None:
        """Earlier formats left spare places in large experts, which each call would copy."""
        from bidroute.routes.mlp.stacked import stack

        experts = self.experts
        large = experts.has_spares and experts.hidden_dim >= LARGE
        if self._migrated and large and experts.readable():
            say(f"To keep their speed, the experts of {name} get weights of their own.")
            stack(model, name, self, ExitStack())

    def compact(self, undo: ExitStack) -> None:
        """`SlicedExperts.compact`, after which the record needs no room for an order."""
        undo.callback(self.make_room)
        self.experts.compact(undo)
        self.make_room()

    def follow(self) -> None:
        """Have an adapter around the down projection see only the winners' units too."""
        parent, child = self.site.slots[-1]
        outer = parent.get_submodule(child)
        hooked = self._zero_losers in hooks_of(outer, before=True).values()
        if outer is not self.experts.sources[-1] and not hooked:
            self._hooks.append(outer.register_forward_pre_hook(self._zero_losers))

    def _wrappers(self) -> list[tuple[nn.Module, Callable[..., Any]]]:
        *ups, down = self.experts.sources
        around_ups = [(up, self._around_up) for up in ups]
        return [(self.site.mlp, self._around_mlp), *around_ups, (down, self._around_down)]

    def make_room(self) -> None:
        """Size the record for the order of the hidden units, if there is one."""
        places = 0 if self.experts.order is None else len(self.experts.order)
        self._move_record(
            self.experts.offsets.device, 26 * self.num_experts + places * len(f"{places}, ")
        )

    def _around_mlp(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._fast.during(self._runs_fast(), partial(forward, *args, **kwargs))

    def _around_up(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        self._inputs.values[:] = [x]
        if self._fast.values:
            fast = self._fast.values[-1]
        else:
            # Whoever calls it alone wants its features. A checkpoint or a count of FLOPs may come
            # in below the MLP's module too.
            fast = not torch.compiler.is_compiling() and (recomputing() or in_dispatch_mode())
            fast = fast and self._runs_fast()
        return x.new_empty(*x.shape[:-1], 0) if fast else forward(x)

    def _around_down(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        offsets = self.experts.offsets
        if hidden.shape[-1] == 0 and self._inputs.values:
            out: Tensor = self(self._inputs.values.pop())
            own = getattr(self.experts.sources[-1], "bias", None)
            bias = (-offsets.sum(0) if own is None else own - offsets.sum(0)).to(out.dtype)
            return out + bias if torch.is_grad_enabled() else out.add_(bias)
        if not self._weights.values:
            (hidden,) = self._zero_losers(self, (hidden,))
        if not self._weights.values:  # It was called alone.
            return forward(hidden)
        out, skipped = forward(hidden), self._weights.values.pop() - 1
        return out + (skipped @ offsets.to(skipped)).to(out.dtype)

    def _zero_losers(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        x, (hidden,) = self._inputs.values.pop() if self._inputs.values else None, args
        if x is None or x.shape[:-1].numel() != hidden.shape[:-1].numel():
            return args
        weights, _routing = self._mix(lambda x, won, weights, _: weights * won, x, None, None)
        weights = weights.reshape(*hidden.shape[:-1], self.num_experts)
        self._weights.values[:] = [weights]
        return (hidden * self.experts.by_unit(weights.to(hidden.dtype)),)

    def _runs_fast(self) -> bool:
        site, experts = self.site, self.experts
        if self.dropout and any(module.training for module in site.droppers):
            return False
        if any(
            children_of(a)[b] is not m
            for (a, b), m in zip(site.slots, experts.sources, strict=True)
        ):
            cause = "an adapter is on its linear layers"
        elif not experts.readable():
            cause = (
                "its weights are quantised, offloaded, sharded or of two dtypes. For int8, call "
                "bidroute.quantize_experts(model)"
            )
        elif watched(site.before, site.after) or watched_in_backward(site.after):
            cause = "a hook looks at its hidden units"
        else:
            return True
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"A converted MLP runs every unit, and saves no time: {cause}.", stacklevel=1
            )
        return False

    def _before_mlp_loads(
        self, mlp: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """Migrate an earlier format, and refuse weights whose units lie in another order."""
        names, entries = self.site.names, under(state, prefix)
        if f"{names[-1]}.{KEY}" in entries:
            own = {key: t for key, t in entries.items() if key.startswith(f"{names[-1]}.")}
            migrated = migration.current(own, mlp)
            if f"{names[-1]}.{KEY}" in migrated:
                raise ValueError(
                    f"{prefix}{names[-1]} was saved with experts that have weights of their own. "
                    "Call bidroute.stack_experts(model) first, or use bidroute.restore."
                )
            for key in own:
                del state[prefix + key]
            state.update(prefixed(prefix, migrated))
        elif self.experts.order is None and self._is_in_another_order(entries):
            raise ValueError(
                f"These weights for {prefix}{names[0]} come without its routing, and convert has "
                "put its hidden units in another order. Load them, and merge any adapter, before "
                "you convert. For a Trainer's checkpoint, import bidroute.hf first."
            )

    def _is_in_another_order(self, entries: dict[str, Tensor]) -> bool:
        names = self.site.names
        own = {key for key in entries if key.startswith(tuple(f"{name}." for name in names))}
        if any(f".{NAME}." in key for key in own):
            return False
        if any(key.rpartition(".")[0].removesuffix(".base_layer") not in names for key in own):
            return True  # An adapter of the stock model's: one of ours has our prices.
        theirs = entries.get(f"{names[0]}.weight")
        ours = parameters_of(self.experts.sources[0]).get("weight")
        if theirs is None or ours is None or theirs.shape != ours.shape or theirs.is_meta:
            return False
        if not self.experts.readable():
            return False
        # Training leaves weights much as they were, and another order leaves nothing alike.
        a, b = (t.detach().flatten().float().cpu() for t in (theirs, ours))
        return bool(F.cosine_similarity(a, b, 0) < 0.5)

    def _after_mlp_loads(self, *_: object) -> None:
        if not self._loaded:
            return
        self._loaded = False
        self.compact(ExitStack())
        advice = "To resume an earlier release's run, call bidroute.stack_experts(model) first."
        weights = (p for linear in self.experts.sources for p in linear.parameters(recurse=False))
        optimizers.loaded(weights, advice if self._migrated else None)


class Places(NamedTuple):
    """The modules of a model that an MLP's hidden units pass through."""

    mlp: nn.Module  # the innermost that is called, and holds all its linear layers
    names: list[str]  # of those, within it
    slots: list[tuple[nn.Module, str]]  # their parents, and their names there
    before: list[nn.Module]  # a hook before these would see the hidden units
    after: list[nn.Module]  # and so would one after these
    droppers: list[nn.Module]  # those whose mode may switch dropout on

    @classmethod
    def of(cls, model: nn.Module, names: list[str]) -> Places:
        """For the linear layers of these names, the down projection last."""
        path = names[-1]
        while path and (
            not all(name.startswith(f"{path}.") for name in names)
            or type(model.get_submodule(path)).forward is nn.Module.forward
        ):
            path = path.rpartition(".")[0]
        mlp, names = model.get_submodule(path), [n.removeprefix(path).lstrip(".") for n in names]

        def around(name: str) -> list[nn.Module]:
            parts = name.split(".")
            return [mlp.get_submodule(".".join(parts[:end])) for end in range(1, len(parts) + 1)]

        ups, downs = [m for name in names[:-1] for m in around(name)], around(names[-1])
        parents = dict.fromkeys([mlp, *ups, *downs])
        # An activation or dropout has no parameters, and is a child of one of those.
        between = [
            child
            for parent in parents
            for child in parent.children()
            if next(child.parameters(), None) is None
        ]
        slots = [(host_of(mlp, name), name.rpartition(".")[2]) for name in names]
        return cls(mlp, names, slots, downs + between, ups + downs + between, [*parents, *between])


def linears_at(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """The modules of these names, which a saved layer expects to be linear layers."""
    linears = [model.get_submodule(name) for name in names]
    for name, linear in zip(names, linears, strict=True):
        if getattr(getattr(linear, "weight", None), "ndim", 0) != 2 or hasattr(
            linear, "base_layer"
        ):
            raise ValueError(
                f"A converted MLP was saved at {name!r}, and this model has no plain linear layer "
                "there. Restore it before you quantise the model or add adapters."
            )
    return linears
