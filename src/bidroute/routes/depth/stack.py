"""What is known of a stack of blocks, and the calls that its model makes of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from bidroute._utils.wrappers import parts_of
from bidroute.routes.depth.readout import PARTS, Readout

_PLAIN = Tensor, int, float, str, type(None)


class Stack(NamedTuple):
    """Blocks that run one after another, as JSON can hold them."""

    path: str  # of their list, from the layer's host
    start: int  # the first one's place in it
    scope: int  # how many modules above the host the model is whose output was fitted
    head: str | None  # the class of that model, if it is one of transformers
    mask: str | None  # its argument that is 1 for real tokens
    shared: tuple[str, ...]  # the blocks' arguments that have no row for each sample
    nones: int | None  # how many follow an output in its tuple. None if blocks return other shapes.
    readout: Readout
    dims: tuple[int, ...]  # the features that each block after the first gets, and the last gives
    outputs: int
    classes: bool  # whether the outputs are logits
    length: int  # the positions of a usual sample, as the first block gets it
    flops: tuple[tuple[int, int], ...]  # of each block: for a position, and for a pair of them
    summary: int = 0  # Unless it is 0, a guess is made from a summary of so many numbers.

    @property
    def features(self) -> list[int]:
        """How many a guess is made from, before each block but the first."""
        return [PARTS * dim for dim in self.dims[:-1]]

    def blocks(self, host: nn.Module) -> list[nn.Module]:
        """The blocks, in the model that has this `host`."""
        return list(host.get_submodule(self.path).children())[self.start :][: len(self.dims)]

    def record(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Stack:
        stack = cls(**record)
        return stack._replace(readout=Readout(*stack.readout))


class Call(NamedTuple):
    """The arguments of a block. The first is the hidden state, which may come by name."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def x(self) -> Any:
        return self.args[0] if self.args else next(iter(self.kwargs.values()), None)

    def mapped(self, function: Callable[[str, Tensor], Tensor]) -> Call:
        """With `function(name, tensor)` for each tensor. A positional one is named by its place."""
        args = tuple(_mapped(function, str(at), each) for at, each in enumerate(self.args))
        return Call(args, {name: _mapped(function, name, v) for name, v in self.kwargs.items()})

    def obstacle(self) -> str | None:
        """An argument under which every sample must run every block: a cache, or such a switch."""
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            if not all(isinstance(each, _PLAIN) for each in parts_of(value)):
                return f"a {type(value).__name__}"
            if name == "output_attentions" and value:
                return "output_attentions"
        return None


def has_rows(name: str, tensor: Tensor, shared: Sequence[str], size: int) -> bool:
    """Whether a block's argument has a row for each of so many samples."""
    return name not in shared and tensor.shape[:1] == (size,)


def hidden_state(output: Any) -> Any:
    """Of what a block has returned."""
    return output[0] if isinstance(output, tuple) else output


def with_state(output: Any, y: Any) -> Any:
    """What a block has returned, with `y` as its hidden state."""
    return (y, *output[1:]) if isinstance(output, tuple) else y


def _mapped(function: Callable[[str, Tensor], Tensor], name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(name, value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, name, each) for each in value)
    return value
