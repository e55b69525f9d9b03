"""The runtimes "onnx" and "onnx-int8": ONNX Runtime, on a file that the first call exports."""

import threading
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._torch import tree_flatten
from bidroute._utils.hooks import watched
from bidroute._utils.probes import copy_sharing
from bidroute._utils.progress import say
from bidroute._utils.rejections import InputError, Rejection, call_theirs
from bidroute._utils.wrappers import positional_names
from bidroute.core.context import SamplePrices, at_prices
from bidroute.core.layer import RoutedLayer
from bidroute.runtimes.runtime import Runtime, Stock
from bidroute.runtimes.watch import Attributes

_EXTRA = "onnx", "onnx_ir", "onnxscript", "onnxruntime"


class Onnx(Runtime):
    """The file takes one form of call: the same tensors, and the same values for all else.

    Its `notes` say which, so a loaded model waits for such a call. The prices are inputs.
    """

    name, exports, learns = "onnx", True, False
    int8: ClassVar[bool] = False

    def __init__(self, model: nn.Module, notes: dict[str, Any]) -> None:
        super().__init__(model, notes)
        self._names, self._parts = positional_names(model), list(model.modules())
        self._layers = [m for m in model.modules() if isinstance(m, RoutedLayer)]
        self._priced = {m.context: m.auction for m in self._layers if m.auction is not None}
        self._session: Any = None
        self._output: Any = None  # how the file's tensors make up the model's output
        self._attributes = Attributes(self._parts)
        self._unexportable: str | None = None
        self._exporting = threading.Lock()

    @classmethod
    def missing(cls) -> str | None:
        if all(map(find_spec, _EXTRA)):
            return None
        return "it needs ONNX Runtime, which pip install 'bidroute[onnx]' brings"

    @classmethod
    def obstacle(cls, model: nn.Module) -> str | None:
        if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
            return "a file cannot follow adapters. Call merge_and_unload first"
        weights = (p for p in model.parameters() if p.is_floating_point())
        plain = all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        return None if plain else "it needs float32 weights on the CPU"

    @classmethod
    def fastest_pace(cls, rows: int) -> float:
        from bidroute.onnx.pace import product_pace

        return product_pace(rows, cls.int8)

    def enter(self, module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
        if module is not self.model or (prices := self._prices()) is None:
            return stock(*args, **kwargs)
        with Rejection() as rejection:
            output = self._answer(args, kwargs, prices)
        self.failure = str(rejection.error).partition("\n")[0].rstrip(".") if rejection else None
        if rejection:  # The model's own call has the answer, or the better error.
            output = stock(*args, **kwargs)
            message = f"A call runs in PyTorch, and not in {self.name}: {self.failure}."
            warnings.warn(message, stacklevel=1)
        return output

    def _answer(self, args: Any, kwargs: Any, prices: list[Tensor]) -> Any:
        """The file's output. It raises an `InputError` for a call that the file cannot make."""
        named = dict(zip(self._names, args, strict=False)) | kwargs
        given = {name: named[name] for name in sorted(named) if named[name] is not None}
        leaves, spec = tree_flatten((args, kwargs) if args[len(self._names) :] else ((), given))
        form = [*given, spec.num_nodes, *map(_described, leaves)]
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        if None in form or not places:
            raise InputError("a file takes only tensors, with numbers or strings beside them")
        if form != self.notes.setdefault("form", form):
            raise InputError(f"the file is for calls with other arguments than {list(given)}")
        if not self._attributes.holds:
            raise InputError("an attribute or the config has changed. Call set_runtime again")
        batch = {"input": [leaves[index] for index in places], "price": prices}
        with self._exporting:
            if self._session is None and not self._unexportable:
                self._export(spec, leaves, places, batch)
        if self._unexportable:
            raise InputError(self._unexportable)
        tensors, (layout, constants) = iter(self._session(batch)), self._output
        return layout.unflatten([next(tensors) if each is Tensor else each for each in constants])

    def _prices(self) -> list[Tensor] | None:
        """Each auction's, unless someone needs what only PyTorch's pass has."""
        for layer in self._layers:
            context = layer.context
            if context.wanted(False) or context.replays or getattr(layer, "fixed", None):
                return None
            if isinstance(context.own_price, SamplePrices) or context.stated_mask.values:
                return None
        if watched(before=self._parts, after=self._parts):
            return None
        return [
            auction.price if (own := context.own_price) is None else auction.price.new_tensor(own)
            for context, auction in self._priced.items()
        ]

    def _export(self, spec: Any, leaves: list[Any], places: list[int], batch: Any) -> None:
        from bidroute import onnx

        # An export puts stand-ins in the place of the weights, which other threads must not meet.
        model = copy_sharing(self.model)
        layers = (m for m in model.modules() if isinstance(m, RoutedLayer))
        contexts = [layer.context for layer in layers if layer.auction is not None]

        def forward(_: nn.Module, batch: Any) -> tuple[Tensor, ...]:
            given = dict(zip(places, batch["input"], strict=True))
            args, kwargs = spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            attributes = Attributes(model.modules())
            with at_prices(dict(zip(contexts, batch["price"], strict=True))):
                found, own = tree_flatten(call_theirs(model, *args, **kwargs))
            if not is_exporting() and not attributes.holds:
                raise InputError("its forward sets attributes, which a file would not")
            if not all(isinstance(each, Tensor | None) for each in found):
                raise InputError("its output holds more than tensors, such as a cache")
            self._output = self._output or (own, [None if t is None else Tensor for t in found])
            return tuple(each for each in found if each is not None)

        say(f"Exporting the model for {self.name}")
        with TemporaryDirectory() as folder, torch.inference_mode(False), Rejection() as rejection:
            example = {name: [t.clone() for t in each] for name, each in batch.items()}
            options: dict[str, Any] = {"forward": forward, "int8": self.int8, "accept_loss": True}
            with warnings.catch_warnings(action="ignore"):  # Sizes that it refuses go to PyTorch.
                path = onnx.export(model, example, Path(folder, "model.onnx"), **options)
            self._session = onnx.Session(path)
        if rejection:
            self._unexportable = f"it cannot be exported: {rejection.error}"


class OnnxInt8(Onnx):
    name, int8 = "onnx-int8", True


def _described(leaf: Any) -> str | None:
    """All of an argument that a file holds fixed. None for an object that it cannot hold."""
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} in {leaf.ndim}"
    return repr(leaf) if isinstance(leaf, int | float | str | None) else None
