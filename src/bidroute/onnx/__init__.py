"""Writes a model to an ONNX file, in float or int8, and runs that file. Needs the extra `onnx`.

ONNX Runtime sends telemetry by default. If this is the first to import it, it sends none.
"""

import os
import sys

if _first := "onnxruntime" not in sys.modules:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It sends its first event as it starts.
try:
    import onnxruntime
    import onnxscript  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"bidroute.onnx needs {error.name}. Install bidroute with its extra, [onnx]."
    ) from error
if _first:
    onnxruntime.disable_telemetry_events()  # for those builds for Windows that ignore the variable

from bidroute.onnx.exporter import export
from bidroute.onnx.session import Session

__all__ = ["Session", "export"]
