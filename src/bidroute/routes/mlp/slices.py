"""Experts that are runs of a stock MLP's hidden units, and read that MLP's own weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from bidroute import kernels
from bidroute._torch import parameters_of
from bidroute._utils import quantizers
from bidroute._utils.optimizers import reorder
from bidroute._utils.passes import beforehand
from bidroute._utils.probes import device_of
from bidroute._utils.tensors import sharded
from bidroute._utils.wrappers import assign
from bidroute.experts.base import Experts
from bidroute.experts.feed_forward import FeedForwardExperts


class SlicedExperts(FeedForwardExperts):
    """Each expert is `hidden_dim` hidden units of the linear layers `sources`, the down one last.

    `up`, `up_bias` and `down` are views of those layers' weights.

    Attributes:
        order: The stock model's hidden unit in each place of the experts. A place past the last
            unit is spare.
        compact: Whether the units lie in that order. If not, each call gathers a copy.
        down_bias: [experts, out_dim], minus the constant that stands in for a skipped expert.
    """

    only_a_job = True

    def __init__(
        self, sources: Sequence[nn.Module], hidden_dim: int, num_experts: int, activation: str
    ) -> None:
        Experts.__init__(self, num_experts)
        self.sources = tuple(sources)  # In a tuple, they are no children.
        self.hidden_dim, self.activation = hidden_dim, activation
        self.order, self.compact = torch.arange(num_experts * hidden_dim, device="cpu"), False
        (_, self.dim), (self.out_dim, self.hidden) = (shape_of(sources[i]) for i in (0, -1))
        like: Any = sources[-1].weight
        zeros = torch.zeros(
            num_experts, self.out_dim, device=device_of(sources[-1]), dtype=like.dtype
        )
        self.down_bias = nn.Parameter(zeros, requires_grad=False)
        kernels.register_flops()

    @property
    def up(self) -> Tensor:  # type: ignore[override]
        return self.stacks().joined().up

    @property
    def down(self) -> Tensor:  # type: ignore[override]
        return self.stacks().down

    @property
    def up_bias(self) -> Tensor | None:  # type: ignore[override]
        return self.stacks().up_bias

    @property
    def options(self) -> dict[str, Any]:
        names = "dim", "hidden_dim", "num_experts", "activation", "out_dim"
        return {name: getattr(self, name) for name in names}

    def reset_parameters(self) -> None:
        """Let nothing stand in for a skipped expert. The linear layers reset their own weights."""
        nn.init.zeros_(self.offsets)

    def measure(self, example: Tensor) -> list[float]:
        self._check(example)
        halves = 1 + kernels.ACTIVATIONS[self.activation].gated
        flops = 2.0 * self.hidden_dim * (halves * self.dim + self.out_dim)
        return [flops * example.shape[1:-1].numel()] * self.num_experts

    @property
    def offsets(self) -> Tensor:
        """`down_bias`, which these experts always have."""
        return cast(Tensor, self.down_bias)

    @property
    def has_spares(self) -> bool:
        return self.num_experts * self.hidden_dim > self.hidden

    @property
    def movable(self) -> bool:
        """Whether the weights are plain parameters, whose units can change places."""
        weights = (parameters_of(linear).get("weight") for linear in self.sources)
        return all(weight is not None and is_plain(weight) for weight in weights)

    def readable(self) -> bool:
        """Whether the weights are here, whole, in float and of one dtype, as kernels need them."""
        dtype = self.offsets.dtype
        for linear in self.sources:
            weight = parameters_of(linear).get("weight")  # None if it is computed
            if weight is not None and not (is_plain(weight) and weight.dtype == dtype):
                return False
        return True

    def by_unit(self, weights: Tensor) -> Tensor:
        """From each expert's `weights` [..., experts] to each hidden unit's."""
        if self.compact:
            return weights.repeat_interleave(self.hidden_dim, -1)
        owners = self.order.argsort()[: self.hidden] // self.hidden_dim
        return weights.index_select(-1, owners.to(weights.device))

    def forward(
        self,
        x: Tensor,
        won: Tensor,
        weights: Tensor,
        max_winners: int | None = None,
        run: bool = True,
    ) -> Tensor:
        """Without `run`, each expert's weight, and then what stands in for the losers."""
        if run:
            return super().forward(x, won, weights, max_winners)
        weights = weights * won
        return torch.cat([weights, (weights - 1) @ self.offsets.to(weights)], 1)

    def arrange(self, compact: bool, undo: ExitStack) -> None:
        """Move the hidden units to the experts' order or back, in place, if the weights allow."""
        if compact == self.compact or self.has_spares or not self.movable:
            return
        for linear, name, dim, order in self.moves(self.order if compact else self.order.argsort()):
            reorder(linear.get_parameter(name), dim, order, undo)
        assign(self, "compact", compact, undo)

    def moves(self, order: Tensor) -> Iterator[tuple[nn.Module, str, int, Tensor]]:
        """What puts the units in `order`: a linear layer, its parameter, a dimension, indices."""
        *ups, down = self.sources
        for up in ups:
            rows = torch.cat([order + start for start in range(0, shape_of(up)[0], self.hidden)])
            yield up, "weight", int(not isinstance(up, nn.Linear)), rows
            if getattr(up, "bias", None) is not None:
                yield up, "bias", 0, rows
        yield down, "weight", int(isinstance(down, nn.Linear)), order

    def as_if_stacked(self, read: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, ...]]:
        """A `StackedMLP`'s bias, up, down, up bias and down bias. Each is in parts, to be joined.

        `read` gives a weight's values.
        """
        weights, biases = (
            [None if t is None else read(t) for t in each] for each in self._weights()
        )
        offsets, own = read(self.offsets), biases[-1]
        up, down, up_bias, *_, gate = self._sliced(weights, biases, offsets)
        ups = (up,) if gate is None else (gate, up)
        if up_bias is None:
            up_bias = offsets.new_zeros(self.num_experts, len(ups) * self.hidden_dim)
        bias = (0 if own is None else own.float()) - offsets.float().sum(0)
        return [(bias.to(offsets.dtype),), ups, (down,), (up_bias,), (offsets,)]

    def stacks(self) -> kernels.Parameters:
        weights, biases = self._weights()
        # ONNX Runtime quantises a product only if its weight is a constant.
        onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
        if onnx and (stacks := beforehand(self._sliced, weights, biases, self.offsets)):
            return stacks
        return self._sliced(weights, biases, self.offsets)

    def as_they_lie(self) -> kernels.Parameters:
        weights, biases = self._weights()
        plain = self.compact and all(type(each) is nn.Linear for each in self.sources)
        if not plain or (len(weights) > 2 and (biases[0] is not None or biases[1] is not None)):
            return self.stacks()
        *gate, up, down = weights
        if up.shape[0] > self.hidden:  # It holds the gate too.
            return self.stacks()
        return kernels.Parameters(up, down, biases[0], self.offsets, None, None, *gate)

    def _weights(self) -> tuple[list[Any], list[Any]]:
        return [m.weight for m in self.sources], [getattr(m, "bias", None) for m in self.sources]

    def _sliced(self, weights: list[Any], biases: list[Any], offsets: Tensor) -> kernels.Parameters:
        *ups, down = (
            weight if isinstance(linear, nn.Linear) else weight.T
            for linear, weight in zip(self.sources, weights, strict=True)
        )
        up_bias = None
        if any(bias is not None for bias in biases[:-1]):
            pairs = zip(ups, biases, strict=False)
            parts = [up.new_zeros(len(up)) if bias is None else bias for up, bias in pairs]
            up_bias = torch.cat(self._halves(parts), 1)
        *gate, up = self._halves(ups)
        down = self._cut(down.T).mT
        return kernels.Parameters(up, down, up_bias, offsets, None, None, *gate)

    def _halves(self, ups: list[Tensor]) -> list[Tensor]:
        """The gate's rows, if there is one, and the value's. One linear layer may hold both."""
        rows = ups if ups[0].shape[0] == self.hidden else ups[0].chunk(2)
        return [self._cut(each) for each in rows]

    def _cut(self, units: Tensor) -> Tensor:
        """From [hidden, ...] to [experts, hidden_dim, ...]."""
        if not self.compact:
            spares = units.new_zeros(len(self.order) - self.hidden, *units.shape[1:])
            units = torch.cat([units, spares]).index_select(0, self.order.to(units.device))
        return torch.unflatten(units, 0, (self.num_experts, self.hidden_dim))


def shape_of(linear: Any) -> tuple[int, int]:
    """A linear layer's outputs and inputs. All but `nn.Linear` hold [in, out], as GPT-2's."""
    rows, columns = linear.weight.shape
    return (rows, columns) if isinstance(linear, nn.Linear) else (columns, rows)


def is_plain(weight: Tensor) -> bool:
    """Whether a weight is here, whole and not quantised."""
    return not (weight.is_meta or sharded(weight) or quantizers.made(weight))
