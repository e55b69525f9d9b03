"""bidroute with transformers. Needs the extra `hf`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "bidroute.hf needs transformers. Install bidroute with its extra, [hf]."
    )

from bidroute.hf.trainer import add_controller

__all__ = ["add_controller"]
