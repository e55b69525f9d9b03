import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def torchrun():
    """Run a script on two ranks of this machine, and return what it printed."""

    def run(*arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        command = [*launcher, *local, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
