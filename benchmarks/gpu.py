"""Everything that needs a GPU: the suite on both paths, CUDA graphs, tiles and benchmarks.

python benchmarks/gpu.py                  # all parts; run it again to continue
python benchmarks/gpu.py --minutes 9      # stop by then
python benchmarks/gpu.py --only graph --again true
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from jsonargparse import auto_cli
from jsonargparse.typing import PositiveFloat
from timing import hardware, table

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 570
# The compile tests and the made-up device need no GPU, and the CPU's kernel uses none.
NOT_FOR_A_GPU = "tests/devices", "tests/kernels/cpu", "tests/kernels/gpu/test_triton_compiles.py"

Command = list[str | Path]


def suites() -> dict[str, list[Path]]:
    """The test files, by folder. Those at the top are slow, so each is a part of its own."""
    found = {"doctests": [ROOT / "src"]}
    for file in sorted(ROOT.glob("tests/**/test_*.py")):
        path = file.relative_to(ROOT)
        if not path.as_posix().startswith(NOT_FOR_A_GPU):
            found.setdefault(Path(path.parts[1]).stem.removeprefix("test_"), []).append(file)
    return found


def parts(out: Path, vit: Command) -> dict[str, Command]:
    """Python's arguments for each part. What shows a fault soonest comes first."""
    from layer import GPU_SHAPES

    here, paths = ROOT / "benchmarks", {"torch": False, "triton": True}
    plan: dict[str, Command] = {}
    for name in "layer", "training", "vit":
        plan[f"graph-{name}"] = [here / "gpu_graphs.py", name]
    for name, files in sorted(suites().items(), key=lambda pair: pair[0] != "kernels"):
        for path, triton in paths.items():
            options = ["-q", "-n0", "-m", "", "--device=cuda", *["--triton"] * triton]
            plan[f"tests-{name}-{path}"] = ["-m", "pytest", *options, *files]
    plan["conversion"] = [here / "gpu_conversion.py", *vit, f"--out={out}/conversion.json"]
    for index, shape in enumerate(GPU_SHAPES):
        for path, triton in paths.items():
            name = f"layer-{index}-{path}"
            options = [f"--only={re.escape(str(shape))}", f"--triton={str(triton).lower()}"]
            plan[name] = [here / "layer.py", *options, f"--out={out / name}.json"]
        if not shape.skewed:
            sizes = map(str, shape[1:6])
            plan[f"tiles-{index}"] = [
                here / "gpu_tiles.py",
                *sizes,
                f"--out={out}/tiles-{index}.json",
            ]
    return plan


def run(command: Command, log: Path, seconds: float) -> str:
    """Run a part in a process of its own, since a CUDA error spoils all that follows it."""
    with log.open("w") as file:
        try:
            done = subprocess.run(
                [sys.executable, *command], stdout=file, stderr=file, cwd=ROOT, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return "timed out"
    return "failed" if done.returncode else "passed"


def work_through(plan: dict[str, Command], out: Path, seconds: float, again: bool) -> list[str]:
    """Run the parts that have no result yet, for at most `seconds`. Return each one's state."""
    out.mkdir(parents=True, exist_ok=True)
    record, deadline = out / "parts.json", time.monotonic() + seconds
    results = json.loads(record.read_text()) if record.exists() else {}
    results = {name: result for name, result in results.items() if not (again and name in plan)}
    for index, name in enumerate([name for name in plan if name not in results]):
        start = time.monotonic()
        limit = min(PART_SECONDS, deadline - start)
        print(f"{name}: ", end="", flush=True)
        state = run(plan[name], out / f"{name}.log", limit)
        if state == "timed out" and index and limit < PART_SECONDS:
            print("left for the next run")
            break
        print(state)
        results[name] = {"state": state, "seconds": round(time.monotonic() - start)}
        results[name]["hardware"] = hardware()
        record.with_suffix(".tmp").write_text(json.dumps(results, indent=1))
        record.with_suffix(".tmp").replace(record)
    summary = table([{"part": name, **result} for name, result in results.items()])
    (out / "summary.md").write_text(f"{summary}\n", encoding="utf-8")
    return [results[name]["state"] if name in results else "left" for name in plan]


def main(
    out: Path = Path("runs/gpu"),
    only: str = "",
    again: bool = False,
    minutes: PositiveFloat | None = None,
    model: str | None = None,
    data: str | None = None,
) -> None:
    """Check and time bidroute on a CUDA GPU, in parts of under 10 minutes.

    Args:
        out: The folder for summary.md, and for each part's log and figures.
        only: Run just the parts whose name matches this pattern, such as graph or tests-.*-triton.
        again: Whether to repeat parts that have a result, passed or not.
        minutes: Stop by then. The same command continues from there.
        model: A ViT classifier to convert, with data. By default, ViT-B with random weights.
        data: Its photos, as tokens.py takes them.
    """
    if not torch.cuda.is_available():
        raise SystemExit(
            f"This needs a CUDA GPU, and torch {torch.__version__} sees none. Run it on a machine "
            "with one, and with a CUDA build of torch."
        )
    if (model is None) != (data is None):
        raise SystemExit("Pass --model and --data together, or neither.")
    out = out.resolve()  # The parts run in the repository's root.
    given = {"model": model, "data": data} if model and data else {}
    vit: Command = [
        f"--{name}={Path(value).resolve() if Path(value).exists() else value}"
        for name, value in given.items()
    ]
    every = parts(out, vit)
    plan = {name: command for name, command in every.items() if re.search(only, name)}
    if not plan:
        raise SystemExit(f"--only {only!r} matches none of the parts: {', '.join(every)}")
    states = work_through(plan, out, 60 * minutes if minutes else float("inf"), again)
    print(", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states)), f"(see {out})")
    if {"failed", "timed out"} & set(states):
        raise SystemExit(1)


if __name__ == "__main__":
    auto_cli(main)
