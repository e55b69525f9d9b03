import runpy

import language_model
import pytest
import small_language_model
import torch
from ranks import script_on_two_ranks

from bidroute.checkpoint.records import read_all

pytestmark = [pytest.mark.own_device, pytest.mark.exhaustive]


def test_the_language_model_shards_its_experts_and_saves_them_whole(text, tmp_path):
    options = "--data", text, "--out", tmp_path, "--steps=2", "--expert_parallel=2"
    assert script_on_two_ranks(small_language_model.__file__, *options).count("Validation") == 1
    state = torch.load(tmp_path / "model.pt")
    assert type(state["1.mlp.experts.up"]) is torch.Tensor
    assert len(state["1.mlp.experts.up"]) == small_language_model.EXPERTS
    assert read_all(state)["1.mlp"]["experts"]["kind"] == "FeedForwardExperts"


def test_the_option_without_torchrun_says_to_start_more_processes(text, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["", f"--data={text}", f"--out={tmp_path}", "--expert_parallel=2"]
    )
    with pytest.raises(SystemExit, match="torchrun --nproc-per-node"):
        runpy.run_path(language_model.__file__, run_name="__main__")
