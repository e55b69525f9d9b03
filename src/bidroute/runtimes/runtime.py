"""The protocol of a runtime: a way to run a model, routed or not."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bidroute._torch import parameters_of
from bidroute._utils.passes import unobserved
from bidroute._utils.wrappers import is_patched

type Stock = Callable[..., Any]  # a module's own `forward`

FLOATS = torch.float32, torch.bfloat16, torch.float16
# Narrower linear layers are heads and routers, which are quick and must be exact.
_NARROWEST = 32


class Runtime:
    """What is derived from one model's weights to run it. This class itself is PyTorch as it is.

    An instance lasts while the weights stay as they are, and is never saved or copied. It gets only
    the calls in eval mode without gradients, unless it `learns`.

    Attributes:
        name: What `speed_up(runtime=)` calls it. It is entered in `RUNTIMES` under that.
        exports: Whether it runs an exported graph. That takes long to make, and holds buffers too.
        learns: Whether it passes gradients to its inputs, so that bids can be fitted in it.
        notes: What it has saved with the model. It may add to them what JSON can hold.
        failure: Why it has left the last call to PyTorch, unless the caller asked for that.
    """

    name: ClassVar[str] = "torch"
    exports: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    failure: str | None = None

    def __init__(self, model: nn.Module, notes: dict[str, Any]) -> None:
        self.model, self.notes = model, notes

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed for it, if anything."""
        return None

    @classmethod
    def obstacle(cls, model: nn.Module) -> str | None:
        """Why it cannot run `model` on its device, or could only emulate that."""
        return None

    @classmethod
    def places(cls, model: nn.Module) -> list[nn.Module]:
        """The modules whose calls go to `run`."""
        return []

    @classmethod
    def fastest_pace(cls, rows: int) -> float | None:
        """If it `exports`, the FLOPs a second of its bare products on so many `rows`."""
        return None

    def enter(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        """Make a call that comes from outside: of the model, or of a part such as its encoder."""
        return stock(*args, **kwargs)

    def run(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        """Make a call of one of the `places`, within `enter`."""
        return stock(*args, **kwargs)


def device_type(model: nn.Module) -> str:
    """Where the model's first weight is."""
    return next(model.parameters(), torch.empty(0)).device.type


def has_own_weight(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` computes as a `kind` does, with a plain weight of its own."""
    weight = parameters_of(module).get("weight")
    plain = type(weight) is nn.Parameter and weight.is_floating_point()
    return plain and type(module).forward is kind.forward and not is_patched(module)


def linear_weight(module: nn.Module) -> Tensor | None:
    """[outputs, inputs], if `module` is a plain linear layer that is wide enough to narrow."""
    # transformers' Conv1D, as in GPT-2, is a linear layer whose weight is turned.
    turned = type(module).__module__ == "transformers.pytorch_utils" and hasattr(module, "nf")
    if not has_own_weight(module, type(module) if turned else nn.Linear):
        return None
    weight = module.get_parameter("weight")
    return None if min(weight.shape) < _NARROWEST else weight.T if turned else weight


def plain_rows(x: Any, width: int) -> bool:
    """Whether `x` is dense memory that a kernel may read, with rows of this `width`."""
    if not isinstance(x, Tensor) or not unobserved(x) or x.is_nested or x.layout != torch.strided:
        return False
    return x.is_cpu and x.dtype in FLOATS and x.shape[-1:] == (width,)
