"""Stacked MLP experts: the fast path."""

from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn
from torch.types import Device

from bidroute import kernels
from bidroute._utils import checks
from bidroute._utils.rejections import InputError
from bidroute._utils.tensors import autocasts, linear_dtype
from bidroute.experts.base import Experts
from bidroute.experts.int8 import int8_of


class FeedForwardExperts(Experts):
    """`num_experts` two-layer MLPs of one size, stacked so that fast kernels can run them.

    Args:
        dim: Features that go in.
        hidden_dim: Hidden units of each expert.
        num_experts: How many experts there are.
        activation: `"swiglu"`, `"geglu"` or `"geglu_tanh"`, which are gated; or `"silu"`,
            `"gelu"`, `"gelu_tanh"`, `"quick_gelu"`, `"relu"` or `"relu2"`.
        bias: Whether both projections have biases.
        out_dim: Features that come out. By default, `dim`.
        kernel: A name in `bidroute.kernels.KERNELS`. By default, the first kernel that takes each
            job. It is an attribute too, and is not saved.

    Attributes:
        up: [experts, hidden_dim, dim]. Gated experts have twice the rows: gate, then value.
        down: [experts, out_dim, hidden_dim]. After `quantize_experts` it is None, as is `up`, and
            the child `int8` holds both.

    Examples:
        >>> experts = FeedForwardExperts(16, 32, num_experts=2)
        >>> won = torch.tensor([[True, False], [True, True]])
        >>> experts(torch.randn(2, 16), won, weights=won * 0.5).shape
        torch.Size([2, 16])
    """

    alike = is_feed_forward = True
    # Whether `forward` only runs the job of `stacks`. Each subclass has to say so for itself.
    only_a_job = True
    kernel: str | None = None

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        num_experts: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        out_dim: int | None = None,
        kernel: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts)
        self.dim = checks.whole("dim", dim)
        self.out_dim = self.dim if out_dim is None else checks.whole("out_dim", out_dim)
        self.hidden_dim = checks.whole("hidden_dim", hidden_dim)
        self.activation = checks.choice("activation", activation, kernels.ACTIVATIONS)
        self.kernel = kernel if kernel is None else checks.choice("kernel", kernel, kernels.KERNELS)
        width = hidden_dim * (2 if kernels.ACTIVATIONS[activation].gated else 1)

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.up = stack(width, dim)
        self.down = stack(self.out_dim, hidden_dim)
        self.up_bias = stack(width) if bias else None
        self.down_bias = stack(self.out_dim) if bias else None
        self.reset_parameters()
        kernels.register_flops()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        kernels.register_flops()

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` would."""
        if int8_of(self) is not None:
            raise RuntimeError("int8 experts cannot be initialised again. Build new experts.")
        for parameter, fan_in in zip(
            self.stacks()[:4], [self.dim, self.hidden_dim] * 2, strict=True
        ):
            if parameter is not None:
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)

    def measure(self, example: Tensor) -> list[float]:
        """Return each expert's FLOPs for one item of the batch `example`."""
        self._check(example)
        return [float(self.stacks().flops * example.shape[1:-1].numel())] * self.num_experts

    def forward(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: int | None = None
    ) -> Tensor:
        """Run `x` [items, ..., dim] through the experts that it `won` [items, experts].

        `max_winners` promises that no item won more, which spares the Triton kernels a host sync.
        """
        self._check(x)
        parameters = self.stacks()
        if parameters.up_scale is not None:
            if not x.is_floating_point():
                raise TypeError(f"int8 experts expected floating-point input, got {x.dtype}")
        elif x.dtype != parameters.up.dtype and not (autocasts(x) and x.is_floating_point()):
            raise TypeError(
                f"FeedForwardExperts expected {parameters.up.dtype} input like its weights, got "
                f"{x.dtype}. Cast one of them, or use torch.autocast."
            )
        x = x.to(linear_dtype(x))
        rest = parameters, self.activation, max_winners
        if x.ndim == 2:
            return self._run(kernels.Job(x, won, weights, *rest))
        vectors = x.flatten(1, -2)
        won, weights = (repeat(t, "n e -> (n v) e", v=vectors.shape[1]) for t in (won, weights))
        out = self._run(kernels.Job(vectors.flatten(0, 1), won, weights, *rest))
        return out.view(*x.shape[:-1], self.out_dim)

    def _run(self, job: kernels.Job) -> Tensor:
        return kernels.feed_forward(job, self.kernel)

    def stacks(self) -> kernels.Parameters:
        """The weights, as a kernel takes them."""
        if (int8 := int8_of(self)) is not None:
            return int8.with_biases(self.up_bias, self.down_bias)
        return kernels.Parameters(self.up, self.down, self.up_bias, self.down_bias)

    def as_they_lie(self) -> kernels.Parameters:
        """The same, but a stack may be the matrix that it is a view of. Views are slow to make."""
        return self.stacks()

    def _check(self, x: Tensor) -> None:
        if x.ndim < 2 or x.shape[-1] != self.dim:
            raise InputError(
                f"FeedForwardExperts expected shape [items, ..., {self.dim}], got {list(x.shape)}"
            )

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build these experts again."""
        names = "dim", "hidden_dim", "num_experts", "activation", "out_dim"
        return {name: getattr(self, name) for name in names} | {"bias": self.up_bias is not None}
