"""bidroute with transformers. Needs the extra `hf`.

Importing it offers our kernels to transformers, as `experts_implementation="bidroute"`.
"""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "bidroute.hf needs transformers. Install bidroute with its extra, [hf]."
    )

from bidroute.hf import wrappers
from bidroute.hf.loader import from_pretrained, restore
from bidroute.hf.speedup import compare, speed_up
from bidroute.hf.tasks import load
from bidroute.hf.trainer import add_controller
from bidroute.routes.gates import fit_gates, swap_experts

wrappers.wrap()

__all__ = [
    "add_controller",
    "compare",
    "fit_gates",
    "from_pretrained",
    "load",
    "restore",
    "speed_up",
    "swap_experts",
]
