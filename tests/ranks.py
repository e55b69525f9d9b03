"""Starts several ranks. They fork from one fresh process, which imports the libraries for all."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

multiprocessing.set_forkserver_preload(
    ["bidroute.hf", "bidroute.parallel", "lightning", "peft", "pytest", "transformers.trainer"]
)


def on_ranks(world, work, *arguments):
    """Call `work(rank, *arguments)` in each of `world` processes."""
    torch.multiprocessing.start_processes(work, arguments, world, start_method="forkserver")


def script_on_two_ranks(*command):
    """Run a script in the environment that torchrun gives it, and return what it printed."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(2, _run_script, [*map(str, command)], store.port, Path(folder))
        return "".join(log.read_text(encoding="utf-8") for log in Path(folder).iterdir())


def _run_script(rank, command, port, folder):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    sys.argv = command
    torch.set_num_threads(1)
    with (folder / str(rank)).open("w", encoding="utf-8") as log, redirect_stdout(log):
        runpy.run_path(command[0], run_name="__main__")
