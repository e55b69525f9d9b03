"""Routes a stock MLP, whose modules, parameters and code all stay."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from bidroute._torch import children_of, in_dispatch_mode
from bidroute._utils import optimizers
from bidroute._utils.hooks import watched, watched_in_backward
from bidroute._utils.options import build
from bidroute._utils.passes import recomputing
from bidroute._utils.progress import say
from bidroute._utils.rejections import InputError
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import unwrap_forward, wrap_forward
from bidroute.checkpoint import migration
from bidroute.checkpoint.records import KEY, absolute, prefixed, under
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.routes.mlp.places import Places, linears_at
from bidroute.routes.mlp.slices import SlicedExperts
from bidroute.routes.mlp.stock_order import check_order, save_in_stock_order, savers
from bidroute.routes.route import AddedLayer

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
        self._stand_ins: PerThread[Tensor] = PerThread()  # from before that to after it
        self._migrated = self._loaded = False
        self._followed: set[int] = set()  # the linear layers whose wrappers have our hooks
        places = len(experts.order)  # The record needs room for each, as JSON.
        self._move_record(self.device, 26 * self.num_experts + places * len(f"{places}, "))

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        down, saved = name.rpartition(".")[0], record["experts"]
        linears = linears_at(model, [*(absolute(up, down) for up in record["needs"]), down])
        sizes = (saved[key] for key in ("hidden_dim", "num_experts", "activation"))
        experts = SlicedExperts(linears, *sizes)
        router = build(record["router"], experts.offsets.device, experts.offsets.dtype)
        return cls(experts, router, record["needs"], record["dropout"])

    def record(self) -> dict[str, Any]:
        layout = {"order": self.experts.order.tolist(), "compact": self.experts.compact}
        return super().record() | {"needs": self.needs, "dropout": self.dropout} | layout

    def load_record(self, record: dict[str, Any]) -> None:
        super().load_record(record)
        self.experts.order = torch.tensor(record["order"], device="cpu")
        self.experts.compact = record["compact"]
        self._migrated, self._loaded = record.get("migrated", False), True

    def attach(self, model: nn.Module, name: str) -> None:
        down = name.rpartition(".")[0]
        self.site = Places.of(model, [*(absolute(up, down) for up in self.needs), down])
        self._around = [partial(self._around_up, index) for index in range(len(self.needs))]
        for module, around in self._wrappers():
            wrap_forward(module, around, ExitStack())
        for linear in self.experts.sources:
            vars(linear)["qconfig"] = None  # Else torch's quantiser would swap it, and us with it.
        self._hooks = [
            self.site.mlp.register_load_state_dict_pre_hook(self._before_mlp_loads),
            self.site.mlp.register_load_state_dict_post_hook(self._after_mlp_loads),
        ]
        for each in savers(model, name):
            vars(each).setdefault("save_pretrained", partial(save_in_stock_order, each))

    def detach(self, model: nn.Module, name: str) -> None:
        for module, around in self._wrappers():
            unwrap_forward(module, around)
        for linear in self.experts.sources:
            vars(linear).pop("qconfig", None)
        for hook in self._hooks:
            hook.remove()
        for each in savers(model, name):
            ours = getattr(vars(each).get("save_pretrained"), "func", None) is save_in_stock_order
            if ours and not any(isinstance(m, SplitMLP) and m is not self for m in each.modules()):
                del vars(each)["save_pretrained"]

    def restore_stock(self) -> None:
        """The copy gets weights of its own, in the stock order."""
        experts = self.experts
        if experts.compact and experts.movable:
            for linear, key, dim, order in experts.moves(experts.order.argsort()):
                old = linear.get_parameter(key)
                new = old.detach().index_select(dim, order.to(old.device))
                setattr(linear, key, nn.Parameter(new, old.requires_grad))

    @property
    def adapted(self) -> bool:
        """Whether something, such as an adapter, has been wrapped around a linear layer."""
        return any(map(self._is_wrapped, range(len(self.site.slots))))

    def on_replacement(self, old: nn.Module, new: nn.Module) -> None:
        """One of the linear layers, or a wrapper around it, is about to give way to `new`."""
        index = next(i for i, m in enumerate(self.experts.sources) if m in set(old.modules()))
        linear, others = self.experts.sources[index], range(len(self.site.slots))
        if new is linear:
            self._followed.discard(index)
            if not any(self._is_wrapped(other) for other in others if other != index):
                self.experts.arrange(True, ExitStack())
        elif linear not in set(new.modules()):
            raise ValueError(
                "This linear layer holds the weights of a converted MLP, which would lose its "
                "routing. Replace it before bidroute.convert, or in bidroute.stock_model(model)."
            )
        elif index not in self._followed:
            # An adapter may change the input and scale the output. Routing goes on outside it.
            self._followed.add(index)
            if linear is self.experts.sources[-1]:
                self._hooks.append(new.register_forward_pre_hook(self._zero_losers))
                self._hooks.append(new.register_forward_hook(self._add_stand_ins))
            else:
                self._hooks.append(new.register_forward_pre_hook(self._keep_input))

    def _is_wrapped(self, index: int) -> bool:
        parent, child = self.site.slots[index]
        return children_of(parent)[child] is not self.experts.sources[index]

    def after_restore(self, model: nn.Module, name: str) -> None:
        """Earlier formats left spare places in large experts, which each call would copy."""
        from bidroute.routes.mlp.stacked import stack

        experts = self.experts
        large = experts.has_spares and experts.hidden_dim >= LARGE
        if self._migrated and large and experts.readable():
            say(f"To keep their speed, the experts of {name} get weights of their own.")
            stack(model, name, self, ExitStack())

    def _wrappers(self) -> list[tuple[nn.Module, Callable[..., Any]]]:
        *ups, down = self.experts.sources
        around_ups = [(up, self._around[i]) for i, up in enumerate(ups)]
        return [(self.site.mlp, self._around_mlp), *around_ups, (down, self._around_down)]

    def _around_mlp(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._fast.during(self._runs_fast(), partial(forward, *args, **kwargs))

    def _around_up(self, index: int, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        if index in self._followed and self._is_wrapped(index):
            return forward(x)
        self._inputs.values[:] = [x]
        if self._fast.values:
            fast = self._fast.values[-1]
        else:
            # Whoever calls it alone wants its features. A checkpoint or a count of FLOPs may come
            # in below the MLP's module too.
            fast = not torch.compiler.is_compiling() and (recomputing() or in_dispatch_mode())
            fast = fast and self._runs_fast()
        return x.new_empty(*x.shape[:-1], 0) if fast else self._shown(forward(x), back=False)

    def _around_down(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        down = self.experts.sources[-1]
        if hidden.shape[-1] == 0 and self._inputs.values:
            out: Tensor = self(self._inputs.values.pop())
            own, total = getattr(down, "bias", None), self.experts.offsets.sum(0)
            lacking = total if own is None else total - own
            lacking = lacking if lacking.dtype == out.dtype else lacking.to(out.dtype)
            return out - lacking if torch.is_grad_enabled() else out.sub_(lacking)
        if len(self.needs) in self._followed and self._is_wrapped(-1):
            return forward(hidden)
        if not self._inputs.values and (hidden.shape[-1] == 0 or recomputing()):
            raise InputError(
                "The down projection of a converted MLP ran without its up projection, whose input "
                "it routes on. Checkpoint or call a module that holds both."
            )
        return self._add_stand_ins(
            down, (), forward(*self._zero_losers(down, (self._shown(hidden, back=True),)))
        )

    def _shown(self, units: Tensor, back: bool) -> Tensor:
        """Hidden units in the stock order, for whoever looks, or `back` in that of the weights."""
        experts = self.experts
        if not experts.compact or self.adapted:  # An adapter must fit the weights, to merge.
            return units
        order = (experts.order if back else experts.order.argsort()).to(units.device)
        halves = torch.unflatten(units, -1, (-1, experts.hidden))
        return halves.index_select(-1, order).flatten(-2)

    def _keep_input(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._inputs.values[:] = args[:1]

    def _zero_losers(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        x, (hidden,) = self._inputs.values.pop() if self._inputs.values else None, args
        self._stand_ins.values.clear()
        if x is None or x.shape[:-1].numel() != hidden.shape[:-1].numel():  # It is called alone.
            return args
        both = self._mix(partial(self.experts, run=False), x, None, None)[0]
        both = both.reshape(*hidden.shape[:-1], both.shape[-1])
        self._stand_ins.values.append(both[..., self.num_experts :])
        return (hidden * self.experts.by_unit(both[..., : self.num_experts].to(hidden.dtype)),)

    def _add_stand_ins(self, _: nn.Module, args: object, out: Tensor) -> Tensor:
        return out + self._stand_ins.values.pop().to(out.dtype) if self._stand_ins.values else out

    def _runs_fast(self) -> bool:
        site, experts = self.site, self.experts
        if self.dropout and any(module.training for module in site.droppers):
            return False
        if any(module.training and module.p != p for module, p in site.rates):
            return False
        if any(children_of(parent).get(name) is not m for parent, name, m in site.between):
            cause = "its activation has been replaced"
        elif self.adapted:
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
        else:
            check_order(self.experts, [prefix + name for name in names], state)
        # An adapter has its prices one level deeper if it wraps the down projection.
        plain, deeper = (f"{prefix}{names[-1]}.{level}{NAME}." for level in ("", "base_layer."))
        theirs, ours = (plain, deeper) if self._under_peft() else (deeper, plain)
        for key in under(state, theirs):
            state[ours + key] = state.pop(theirs + key)

    def _under_peft(self) -> bool:
        parent, child = self.site.slots[-1]
        return getattr(children_of(parent)[child], "base_layer", None) is self.experts.sources[-1]

    def _after_mlp_loads(self, *_: object) -> None:
        if not self._loaded:
            return
        self._loaded = False
        if not self.adapted:
            self.experts.arrange(True, ExitStack())
        advice = "To resume an earlier release's run, call bidroute.stack_experts(model) first."
        weights = (p for linear in self.experts.sources for p in linear.parameters(recurse=False))
        optimizers.loaded(weights, advice if self._migrated else None)
