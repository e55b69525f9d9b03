"""Runs an exported file on torch's tensors."""

import os
import re
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from bidroute._utils import checks
from bidroute._utils.passes import CHECK
from bidroute._utils.rejections import InputError, call_theirs
from bidroute.onnx.signature import BUDGET, METADATA, Signature, constants, filled, leaves


def session_options() -> Any:
    """As many threads as torch has, which rest between calls."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # It would print each error as well as raise it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class Session:
    """A file that `export` wrote, in ONNX Runtime on the CPU. Call it as `session(batch)`.

    It takes as many threads as torch has when it is built, and they rest between calls.

    Attributes:
        runtime: The `onnxruntime.InferenceSession`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise FileNotFoundError(f"There is no file {path}. bidroute.onnx.export writes one.")
        self.runtime = call_theirs(
            onnxruntime.InferenceSession, self.path, session_options(), ["CPUExecutionProvider"]
        )
        metadata = self.runtime.get_modelmeta().custom_metadata_map
        if METADATA not in metadata:
            raise ValueError(
                f"{path} doesn't come from bidroute.onnx.export, so its batches are unknown. Run "
                "it with onnxruntime.InferenceSession."
            )
        self._signature = Signature.loads(metadata[METADATA])
        self._shapes = {
            each.name: [size if isinstance(size, int) else "any" for size in each.shape]
            for each in self.runtime.get_inputs()
        }
        self._outputs = [each.name for each in self.runtime.get_outputs()]

    def __call__(self, batch: Any, compute: float | None = None) -> Any:
        """Return what the model would for `batch`, with a dict in the place of a `ModelOutput`.

        Args:
            batch: A batch of the kind that was exported.
            compute: The budget, which a file needs if and only if it has `budget_input`.
        """
        given = leaves(batch, "input")
        self._check_tensors(given)
        given |= self._budget(compute)
        feed = {name: self._input(name, given.get(name)).numpy(force=True) for name in self._shapes}
        self._check_constants(given)
        try:
            values = map(torch.from_numpy, call_theirs(self.runtime.run, self._outputs, feed))
        except Exception as error:
            if check := re.search(rf"Name:'([^']*) \({CHECK}", str(error)):
                raise InputError(f"{check[1]}. Run such a batch in PyTorch.") from None
            raise
        return filled(self._signature.output, dict(zip(self._outputs, values, strict=True)))

    def __repr__(self) -> str:
        return f"Session({str(self.path)!r})"

    def _check_tensors(self, given: dict[str, Any]) -> None:
        """Raise if the graph would ignore a tensor that the model would heed."""
        known = self._signature.tensors
        for name, value in given.items():
            if isinstance(value, Tensor) and name not in known:
                raise ValueError(
                    f"The batch has a tensor {name!r}, and the file was exported with only "
                    f"{', '.join(known)}. Export it with a batch like this one."
                )

    def _check_constants(self, found: dict[str, Any]) -> None:
        fixed = self._signature.constants
        if fixed is None or (given := constants(found)) == fixed:
            return
        name = min(name for name in fixed | given if fixed.get(name) != given.get(name))
        then, now = (f"{name}={c[name]!r}" if name in c else f"no {name}" for c in (fixed, given))
        raise ValueError(
            f"The file was exported with {then}, got {now}. Only tensors can change after an "
            "export."
        )

    def _budget(self, compute: float | None) -> dict[str, Tensor]:
        if self._signature.budget:
            if compute is None:
                raise ValueError("The budget is an input of this file. Pass compute, from 0 to 1.")
            return {
                BUDGET: torch.tensor(checks.number("compute", compute, 0, 1), dtype=torch.float32)
            }
        if compute is not None:
            raise ValueError(
                "This file has one fixed budget. Leave compute out, or export it with "
                "budget_input=True."
            )
        return {}

    def _input(self, name: str, value: Any) -> Tensor:
        shape = self._shapes[name]
        if not isinstance(value, Tensor):
            raise ValueError(
                f"The batch needs a tensor {name!r} of shape {shape}, got "
                f"{'none' if value is None else type(value).__name__}. Pass the kind of batch that "
                "was exported."
            )
        sizes = zip(shape, value.shape, strict=False)
        if value.ndim != len(shape) or any(fixed not in ("any", size) for fixed, size in sizes):
            raise InputError(f"The file takes {name!r} of shape {shape}, got {list(value.shape)}")
        return value
