"""Fair timing on a noisy machine: rivals take turns, and every call gets a new input."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from multiprocessing import get_context
from typing import Any

import mute_telemetry  # noqa: F401
import torch
from torch.profiler import ProfilerActivity, profile

from bidroute._utils import clock

# The benchmarks run on the CPU, or on the current accelerator.
DEVICES = [torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")]


def interleaved(
    rivals: Mapping[str, Callable[[Any], object]],
    draw: Callable[[], Any],
    *,
    seconds: float,
    warm_up: int = 3,
    rounds: int = 5,
) -> dict[str, float]:
    """Each rival's median milliseconds, from at least `rounds` calls on inputs from `draw`."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    order, done, deadline = list(rivals), 0, time.perf_counter() + seconds
    while done < warm_up + rounds or time.perf_counter() < deadline:
        random.shuffle(order)  # So that no rival always inherits the same one's cache and heap.
        for name in order:
            times[name].append(clock.seconds(rivals[name], draw(), DEVICES))
        done += 1
    return {name: 1e3 * statistics.median(each[warm_up:]) for name, each in times.items()}


def mean_milliseconds(
    rivals: Mapping[str, Callable[[Any], object]], batches: Sequence[Any], seconds: float
) -> dict[str, float]:
    """Each rival's mean over the same `batches`, in a random order, which differ in their times."""
    once = partial(interleaved, rivals, seconds=0, warm_up=0, rounds=1)
    once(partial(dict, batches[-1]))
    rounds, deadline = [], time.perf_counter() + seconds
    for batch in cycle(random.Random(0).sample(batches, len(batches))):
        rounds.append(once(partial(dict, batch)))
        if time.perf_counter() > deadline and len(rounds) >= 3:
            break
    return {name: statistics.mean(each[name] for each in rounds) for name in rivals}


def workers() -> ProcessPoolExecutor:
    """One single-threaded process for each core, which trains small models fastest."""
    return ProcessPoolExecutor(
        torch.get_num_threads(), get_context("spawn"), torch.set_num_threads, (1,)
    )


def peak_megabytes(run: Callable[[], object], device: torch.device) -> float:
    """The most memory that `run` has allocated at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item() / 1e6


def hardware() -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{cpu}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}"


def table(rows: list[dict[str, Any]]) -> str:
    """Rows as a Markdown table."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[_cell(row.get(name, "")) for name in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]
    )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return str(value)
