"""Each example, end to end, on a little made-up data."""

import copy
import json
import runpy
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import cifar10_bidnet
import cifar10_model
import cifar10_muon
import cifar10_training
import hardware
import image_data
import language_model
import pytest
import small_language_model
import supermask
import supermask_networks
import torch
from builders import assert_same
from jsonargparse import auto_cli
from ranks import script_on_two_ranks
from supermask_networks import Network
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.own_device
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.exhaustive  # CI runs the script itself.
def test_the_quickstart_gives_hard_inputs_more_compute():
    result = runpy.run_path(EXAMPLES / "quickstart.py", run_name="__main__")
    winners, hard = result["winners"], result["hard"]
    assert winners[hard].mean() > 2 * winners[~hard].mean()


def config(*arguments):
    return auto_cli(cifar10_bidnet.Config, as_positional=False, args=list(map(str, arguments)))


def train_bidnet(mode, data, out, *more):
    small = ["--trunk=4", "--guess=4", "--towers=[4,6,8]", "--epochs=2", "--batch_size=64"]
    file = EXAMPLES / "configs" / f"{mode}.yaml"
    cifar10_bidnet.main(config("--config", file, "--data", data, "--out", out, *small, *more))
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.parametrize("mode", ["dense", "topk", "softmax", "fitted"])
def test_bidnet_trains_in_each_mode(mode, images, tmp_path):
    metrics = train_bidnet(mode, images, tmp_path)
    model = cifar10_model.BidNet(mode, 4, 4, [4, 6, 8], 2).eval()
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    pixels, labels = image_data.load(str(images)).test
    with FlopCounterMode(display=False) as counter, hardware.autocast():
        accuracy = (model(pixels).argmax(-1) == labels).float().mean()
    assert metrics["test_accuracy"] == pytest.approx(accuracy.item(), abs=1.5 / len(labels))
    assert metrics["test_macs"] == pytest.approx(
        counter.get_total_flops() / 2 / len(labels), rel=0.05
    )
    assert (metrics["test_compute"] == 1) == (mode == "dense")
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_an_interrupted_bidnet_resumes_exactly_and_guards_its_folder(images, tmp_path, monkeypatch):
    train_bidnet("softmax", images, tmp_path / "whole")
    step = cifar10_training.Optimizer.step

    def interrupt(self, progress):
        if progress > 0.6:
            raise KeyboardInterrupt
        step(self, progress)

    with monkeypatch.context() as patch:
        patch.setattr(cifar10_training.Optimizer, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_bidnet("softmax", images, tmp_path / "parts")
    with pytest.raises(SystemExit, match="'seed': 0"):
        train_bidnet("softmax", images, tmp_path / "parts", "--seed=1")
    train_bidnet("softmax", images, tmp_path / "parts")
    assert_same(*(torch.load(tmp_path / run / "model.pt") for run in ("whole", "parts")))


def test_a_config_as_windows_saves_it_is_read(tmp_path):
    (tmp_path / "c.yaml").write_bytes(b"\xef\xbb\xbfrouting_type: topk\r\nlambda_lr: 1e-3\r\n")
    read = config("--config", tmp_path / "c.yaml")
    assert (read.routing_type, read.lambda_lr) == ("topk", 0.001)


def test_a_choice_is_read_in_any_letter_case(tmp_path):
    (tmp_path / "c.yaml").write_text("routing_type: TopK")
    assert config("--config", tmp_path / "c.yaml").routing_type == "topk"
    assert config("--routing_type=DENSE").routing_type == "dense"


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 0.01)])
def test_muon_continues_as_torchs_would(shape, dtype, tolerance):
    ours, theirs = torch.randn(shape).expand(2, *shape).clone()
    options = {"lr": 0.1, "weight_decay": 0.05, "momentum": 0.9}
    muon = cifar10_muon.Muon([ours], **options, dtype=dtype)
    stock = torch.optim.Muon([theirs], **options)
    for step in range(3):
        ours.grad = theirs.grad = torch.randn(shape)
        muon.step(), stock.step()
        if step == 0:
            muon.load_state_dict(copy.deepcopy(stock.state_dict()))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="The examples would train on the GPU")
def test_the_examples_keep_to_float32_where_bfloat16_is_emulated(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False, raising=False)
    assert runpy.run_path(EXAMPLES / "hardware.py")["DTYPE"] == torch.float32


@pytest.mark.parametrize("line", ["lambda_rate: 1", "routing_type: Sparse", "target_compute: 25"])
def test_a_bad_config_is_named(line, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(line)
    with pytest.raises(SystemExit):
        config("--config", tmp_path / "c.yaml")
    assert line.split(":")[0] in capsys.readouterr().err.partition("error")[2]


def test_an_empty_value_in_a_config_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text("routing_type:\nepochs: 3")
    with pytest.raises(SystemExit, match="routing_type has no value"):
        config("--config", tmp_path / "c.yaml")


def test_data_that_cannot_be_had_says_what_to_do(tmp_path):
    with pytest.raises(SystemExit, match="pass their folder as --data"):
        train_bidnet("dense", tmp_path, tmp_path / "out")


def test_the_language_model_learns_and_prints_its_passage(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(language_model, "BATCH", 8)
    monkeypatch.setattr(language_model, "LAYERS", 2)
    language_model.main(text, tmp_path, steps=25)
    assert json.loads((tmp_path / "metrics.json").read_text())["validation_loss"] < 1.5
    assert "a good film, [bold] and" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_language_model_runs_on_two_ranks(text, tmp_path):
    options = "--data", text, "--out", tmp_path, "--steps=5"
    assert script_on_two_ranks(small_language_model.__file__, *options).count("Validation") == 1
    assert (tmp_path / "dial.png").exists()


@pytest.mark.parametrize("network", ["fc", "conv2"])
def test_the_supermask_comparisons_run(network, images, tmp_path):
    steps = {"steps": 40, "ticket_steps": 1, "mask_steps": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supermask, "UNTRAINED_KEEP", [0.5])
        patch.setitem(
            supermask.NETWORKS, network, Network([2] * (network != "fc"), [8], 1e-3, 1e-3, 16)
        )
        supermask.main(str(images), tmp_path, network, **steps, keep=(0.5,), seeds=1)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["trained_accuracy"] > 0.9
    if network == "fc":
        assert 1 <= metrics["single_mask"]["flops"] / metrics["mask_experts"]["flops"] < 1.05
    assert metrics["curves"].keys() == {"criteria", "signs", "pruned weights", "untrained"}


def test_interrupted_pruning_and_mask_learning_resume_exactly(images, tmp_path, monkeypatch):
    monkeypatch.setitem(supermask.NETWORKS, "conv4", Network([2, 2], [8], 1e-2, 1e-3, 16, 1))
    monkeypatch.setattr(supermask_networks, "SAVE_EVERY", 2)
    monkeypatch.setattr(supermask, "bands", lambda *_: Mock())
    options = {"mask_steps": 4, "round_steps": 4, "rounds": 2, "rate": 0.5, "seeds": 1}
    options |= {"parts": ("bernoulli", "iterative"), "only": "signs/reshuffle$"}
    run = partial(supermask.main, str(images), network="conv4", **options)
    run(out=tmp_path / "whole")
    save, saves = supermask_networks.save, []

    def interrupt(state, file):
        save(state, file)
        saves.append(file)
        if len(saves) in (1, 7):
            raise KeyboardInterrupt

    monkeypatch.setattr(supermask_networks, "save", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(out=tmp_path / "parts")
    run(out=tmp_path / "parts")
    assert len(saves) == 8
    files = [sorted((tmp_path / name).rglob("*.pt")) for name in ("whole", "parts")]
    assert_same(*([torch.load(file) for file in each] for each in files))
    metrics = json.loads((tmp_path / "parts" / "metrics.json").read_text())
    assert len(metrics["curves"]["signs, iterative"]["reshuffle"]) == 3
