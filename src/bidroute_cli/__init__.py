"""The command `bidroute`. It is a package of its own, so that `--help` need not import torch."""

import os
import sys
from importlib.util import find_spec

_NEEDS = (
    *("typer", "transformers", "sentence_transformers", "accelerate", "numba"),
    *("datasets", "matplotlib", "PIL", "soundfile", "soxr"),
)


def main() -> None:
    """Run the command line in `sys.argv`."""
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        sys.exit(
            f"The command needs {', '.join(missing)}. Install its extra: "
            'pip install "bidroute[cli]"'
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    from bidroute_cli.app import app

    if not sys.stderr.isatty():  # A log gets the lines of progress, but no bars.
        os.environ.setdefault("TQDM_DISABLE", "1")
    app()
