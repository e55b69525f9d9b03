"""benchmarks/gpu.py and its parts, with Triton's interpreter and a stand-in for a CUDA graph."""

import json
import re
from pathlib import Path

import gpu
import gpu_conversion
import gpu_graphs
import layer
import pytest
import torch
from architectures import DENSE
from graphs import Graph
from jsonargparse import auto_cli, capture_parser

gpu_tiles = pytest.importorskip("gpu_tiles")


@pytest.fixture
def device(monkeypatch, request):
    def capture(step):
        for _ in range(gpu_graphs.WARM_UP - 1):
            step()
        with monkeypatch.context() as patch, Graph() as graph:
            for module in "stack", "calls", "groups", "joins", "rounds":
                patch.setattr(f"bidroute.routes.tokens.{module}.at_hand", lambda _: False)
            outputs = step()
        assert graph.waits == []
        return lambda: graph.replay() or outputs

    if (device := request.config.getoption("--device")) == "cpu":
        monkeypatch.setattr(gpu_graphs, "capture", capture)
    return device


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu.main(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_part_has_arguments_that_its_script_takes(tmp_path):
    scripts = {Path(m.__file__).name: m for m in (gpu_conversion, gpu_graphs, gpu_tiles, layer)}
    plan, tested = gpu.parts(tmp_path, ["--model=a", "--data=b"]), set()
    for name, (script, *arguments) in plan.items():
        if script == "-m":
            tested |= {(file, "--triton" in arguments) for file in arguments}
            continue
        parser = capture_parser(auto_cli, scripts[script.name].main)
        options = parser.parse_args(arguments)
        if name.startswith("layer"):
            assert sum(bool(re.search(options.only, str(s))) for s in layer.GPU_SHAPES) == 1
    assert {(Path(__file__).resolve(), triton) for triton in (False, True)} <= tested


def test_a_second_run_continues_and_a_failed_part_stops_no_other(tmp_path):
    def marking(name):
        return ["-S", "-c", f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r})"]

    plan = {"a": marking("a"), "bad": ["-S", "-c", "raise SystemExit('why')"], "b": marking("b")}
    assert gpu.work_through(plan, tmp_path, 600, False) == ["passed", "failed", "passed"]
    gpu.work_through(plan | {"c": marking("c")}, tmp_path, 600, False)
    gpu.work_through({"a": plan["a"]}, tmp_path, 600, again=True)
    assert (tmp_path / "ran").read_text() == "abca"
    assert (tmp_path / "bad.log").read_text() == "why\n"
    assert "| bad | failed |" in (tmp_path / "summary.md").read_text()


def test_a_part_that_gets_only_the_rest_of_the_time_is_left_for_the_next_run(tmp_path):
    plan = dict.fromkeys("ab", ("-S", "-c", "import time; time.sleep(600)"))
    assert gpu.work_through(plan, tmp_path, 0.01, False) == ["timed out", "left"]


@pytest.mark.parametrize("case", ["layer", "training", "vit"])
@pytest.mark.exhaustive
def test_a_replay_is_compared_with_eager_runs(case, device, capsys):
    gpu_graphs.main(case, 8, device)
    assert "the replay is within" in capsys.readouterr().out


def test_a_replay_that_ignores_its_input_is_caught(device):
    x = torch.randn(8)
    stale = x.clone()
    with pytest.raises(RuntimeError, match="differs"):
        gpu_graphs.compare(lambda: [stale * 2], lambda: [x * 2], x)


def test_other_tiles_are_tried_for_every_product(device, tmp_path):
    options = {"seconds": 0, "launches": 1, "rounds": 1, "device": device}
    gpu_tiles.main(16, 16, 2, 1, 8, **options, out=tmp_path / "tiles.json")
    rows = json.loads((tmp_path / "tiles.json").read_text())["rows"]
    assert [row["tried"] for row in rows] == [2] * 4


def test_a_converted_vit_is_timed_beside_the_stock_one(device, monkeypatch, tmp_path):
    vit, draw = DENSE["vit"]
    monkeypatch.setattr(
        gpu_conversion, "vit_and_images", lambda *_: (vit(), draw()["pixel_values"])
    )
    options = {"compute": 0.9, "batch_size": 4, "steps": 2, "seconds": 0, "device": device}
    gpu_conversion.main(**options, out=tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 3
    assert all(row["stock ÷ bids"] > 0 for row in rows)
