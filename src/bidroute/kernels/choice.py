"""Which kernel runs a job."""

from typing import Protocol

from torch import Tensor

from bidroute._utils import checks
from bidroute.kernels import cpu, gpu, grouped
from bidroute.kernels.job import Gradients, Job, Needs


class Kernel(Protocol):
    """A module, or any other object, with these three functions. They run outside autograd.

    It may also have `defers(job) -> bool`, to leave a job that it could take to a faster kernel.
    It gets int8 weights dequantised, except in the `forward` of a kernel with `READS_INT8 = True`.
    Its `forward` and `backward` get a separate gate joined to `up`, unless `READS_GATE = True`.
    """

    def refusal(self, job: Job) -> str | None:
        """Why it doesn't take `job`, and what would help. None if it does."""

    def forward(self, job: Job, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and with `keep`, whatever would spare `backward` work."""

    def backward(self, job: Job, grad: Tensor, kept: list[Tensor], needs: Needs) -> Gradients:
        """Return the gradients that `needs` asks for, also if nothing was `kept`.

        The operator adds what the down bias contributes.
        """


# In order of preference.
KERNELS: dict[str, Kernel] = {"triton": gpu, "numba": cpu, "torch": grouped}
_BUILT_IN = list(KERNELS.items())


def choose(job: Job, name: str | None = None) -> str:
    """Return `name` if that kernel takes `job`. Without one, name the first kernel that does."""
    if name is None:
        return next(name for name, kernel in KERNELS.items() if _volunteers(kernel, job))
    if refusal := KERNELS[checks.choice("kernel", name, KERNELS)].refusal(job):
        raise ValueError(
            f"The kernel {name!r} doesn't take this job: {refusal}. "
            "With kernel=None, the first kernel that takes it runs."
        )
    return name


def is_usual(x: Tensor, name: str | None) -> bool:
    """Whether a few items like `x` go to the fused CPU kernel, if that can read the job."""
    return name == "numba" or (
        name is None and [*KERNELS.items()] == _BUILT_IN and not gpu.asynchronous(x)
    )


def _volunteers(kernel: Kernel, job: Job) -> bool:
    return kernel.refusal(job) is None and not (hasattr(kernel, "defers") and kernel.defers(job))
