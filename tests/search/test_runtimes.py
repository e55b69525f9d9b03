"""`speed_up` chooses among runtimes, and `report` tells what it measured."""

import copy
import json
import logging
import math
import re

import pytest
import torch
import transformers as tf
from builders import interrupted_at, snapshot
from test_speedup import untouched
from torch import nn

import bidroute
from bidroute import compare, report, speed_up
from bidroute._utils.tensors import error
from bidroute.judging import Row
from bidroute.routes.tokens.placement import place_auctions
from bidroute.runtimes import RUNTIMES, torch_16
from bidroute.search.search import Search
from bidroute.search.standings import Standings

pytestmark = [pytest.mark.own_device, pytest.mark.filterwarnings("error:The model runs in")]
IN_TORCH = ["torch", "torch-bf16", "torch-int8"]


@pytest.fixture(autouse=True)
def said(caplog, clock, monkeypatch):
    clock.shares = {"torch-int8": 0.25, "torch-bf16": 0.5}
    monkeypatch.setattr(torch_16, "_native", lambda _, dtype: dtype == torch.bfloat16)
    caplog.set_level(logging.INFO, "bidroute")
    return caplog


def mlp():
    return nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 32))


def vectors():
    return torch.randn(4, 4000, 32).unbind()


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = tf.BertConfig(**sizes, num_hidden_layers=2, vocab_size=5, num_labels=4)
    model = tf.BertForSequenceClassification(config).eval()
    model.bert.embeddings.position_embeddings.weight.data.zero_()  # Equal tokens then join freely.
    return model


def texts():
    real = (torch.arange(24) < torch.randint(8, 25, (32, 1))).long()
    return [{"input_ids": torch.randint(1, 5, (32, 24)), "attention_mask": real} for _ in range(4)]


def test_the_report_has_each_setting_once_and_the_shares_of_the_gain(said, tmp_path):
    model, batches = bert(), texts()
    speed_up(model, batches, 0.05, runtime=[*IN_TORCH, "torch-fp16"], routes=["tokens"])
    table = report(model)
    assert (table.chosen.runtime, table.chosen.routes) == ("torch-int8", ("tokens",))
    assert {row.runtime for row in table.rows} == set(IN_TORCH)
    assert "Left out torch-fp16: this device only emulates" in said.text
    precision, padding, routing = table.gains
    assert precision == pytest.approx(4, rel=0.1)
    assert padding == pytest.approx(1 / batches[0]["attention_mask"].float().mean().item(), rel=0.1)
    assert routing > 1.3
    assert math.prod(table.gains) == pytest.approx(table.chosen.speed_up)
    progress = re.findall(r"ms, ([\d.]+)× as fast", said.text)
    assert progress == [f"{row.speed_up:.2f}" for row in table.rows[1:]]

    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path)
    assert report(loaded).to_dict() == json.loads(json.dumps(table.to_dict(), allow_nan=False))
    assert str(report(loaded)) == str(table)
    with torch.no_grad():
        assert torch.equal(loaded(**batches[0]).logits, model(**batches[0]).logits)
    _, row = compare(loaded, batches, [table.chosen.compute]).rows
    assert (row.runtime, row.speed_up) == (
        "torch-int8",
        pytest.approx(table.chosen.speed_up, rel=0.1),
    )
    assert report(bidroute.set_runtime(loaded, "torch")).chosen == table.chosen


def test_a_runtime_alone_is_a_setting(clock):
    model, clock.overhead = mlp(), lambda _: 100
    speed_up(model, vectors(), runtime=IN_TORCH, kind="scores")
    chosen = report(model).chosen
    assert (chosen.runtime, chosen.routes, chosen.compute) == ("torch-int8", (), 1)
    assert all(module.training for module in model.modules())
    _, row = compare(model, vectors(), kind="scores").rows
    assert (row.loss, row.speed_up) == pytest.approx((chosen.loss, 4), rel=0.2)
    with pytest.raises(ValueError, match="has a runtime already"):
        speed_up(model, vectors())


def test_a_runtime_that_loses_too_much_gives_way_to_a_more_exact_one(clock):
    model, clock.overhead = mlp(), lambda _: 100
    speed_up(model, vectors(), 1e-4, runtime=IN_TORCH, kind="scores")
    assert report(model).chosen.runtime == "torch-bf16"


def test_an_unchanged_model_has_a_report_too(clock, said):
    model, clock.overhead, clock.shares = mlp(), lambda _: 100, {"torch-int8": 2}
    before = snapshot(model)
    with pytest.raises(ValueError, match="no report"):
        report(model)
    speed_up(model, vectors(), runtime=["torch", "torch-int8"], kind="scores")
    untouched(model, before)
    assert report(model).chosen.route == "stock"
    assert "torch-int8: it is slower" in said.text


@pytest.mark.parametrize("fatal_call", [12, 30, 60])
def test_an_interruption_takes_the_runtime_out_again(fatal_call):
    model, batches = mlp(), torch.randn(3, 200, 32).unbind()
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        speed_up(model, batches, 0.2, runtime=IN_TORCH, forward=interrupted_at(fatal_call))
    untouched(model, before)


@pytest.mark.onnx
@pytest.mark.parametrize(("pace", "exports"), [(1e12, 1), (1.0, 0)])
def test_a_file_is_made_once_and_only_if_it_can_win(pace, exports, clock, said, monkeypatch):
    model, clock.overhead = mlp().eval(), lambda _: 100
    clock.rate /= 10
    stock, x = copy.deepcopy(model), torch.randn(7, 32)
    monkeypatch.setattr(RUNTIMES["onnx-int8"], "fastest_pace", lambda _: pace)
    speed_up(model, vectors(), runtime=["torch-int8", "onnx-int8"], kind="scores")
    assert report(model).chosen.runtime == ["torch-int8", "onnx-int8"][exports]
    with torch.no_grad():
        assert 1e-4 < error(model(x), stock(x)) < 0.05
    assert said.text.count("Exporting") == exports


@pytest.mark.onnx
@pytest.mark.parametrize(
    ("hope", "order"), [(2, ["Exporting", "Timing"]), (1.2, ["Timing", "Exporting"])]
)
def test_a_doubtful_export_waits_for_the_routes(hope, order, clock, said, monkeypatch):
    clock.overhead, clock.rate = lambda _: 1, clock.rate / 10
    monkeypatch.setattr(Search, "_hope", lambda *_: hope)
    speed_up(
        mlp(), vectors(), runtime=["torch-int8", "onnx-int8"], kind="scores", routes=["experts"]
    )
    assert re.findall("Exporting|Timing", said.text) == order


@pytest.mark.onnx
def test_onnx_runtime_has_a_pace():
    assert all(0 < RUNTIMES[name].fastest_pace(4) < math.inf for name in ("onnx", "onnx-int8"))


def test_auctions_that_take_longer_than_they_save_are_given_up_for_good():
    model, batches = bert(), texts()
    bidroute.convert(model, batches, target_compute=0.9, route="tokens", steps=2)
    layers = [block.token_auction for block in model.bert.encoder.layer]
    task = bidroute.routes.Task(
        model, bidroute._utils.batches.Batches(batches, 4), lambda m, b: m(**b), "kl", 0.9
    )
    place_auctions(task, layers, 1.0, False)
    assert [layer.holds for layer in layers] == [True, True]
    place_auctions(task, layers, 1e15, False)
    assert sum(layer.holds for layer in layers) == 1
    layers[0].holds, layers[1].holds = True, False
    loaded = bidroute.restore(bert(), model.state_dict())
    with bidroute.budget(loaded, 0.8), bidroute.track(loaded) as usage:
        loaded(**batches[0])
    first, second = usage.layers.values()
    assert torch.equal(first.won, second.won)
    assert first.won.sum() < first.items


def test_a_search_starts_within_what_the_auctions_that_are_left_can_reach(monkeypatch):
    def keep_the_last(task, layers, *_):
        for layer in layers:
            layer.holds = layer is layers[-1]

    monkeypatch.setattr("bidroute.routes.tokens.route.place_auctions", keep_the_last)
    model = speed_up(bert(), texts(), 0.9, routes=["tokens"], runtime="torch")
    assert min(row.compute for row in report(model).rows[1:]) > 0.7


def test_a_runtime_that_the_models_code_rejects_is_left_out(clock, said):
    class Strict(nn.Sequential):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 9, torch.finfo(x.dtype).min)

    clock.overhead = lambda _: 100
    model = speed_up(Strict(mlp()), vectors(), runtime=IN_TORCH, kind="scores")
    assert report(model).chosen.runtime == "torch-int8"
    assert "Left out torch-bf16: the model raises" in said.text


@pytest.mark.parametrize(("milliseconds", "route"), [(99, "none"), (90, "tokens")])
def test_a_route_must_clearly_beat_its_runtime_in_any_order_of_rows(milliseconds, route):
    times = [("tokens", 0.9, 101), ("tokens", 1, milliseconds), ("none", 1, 100)]
    rows = [Row(name, compute, 0, 0, 1, ms, 200 / ms, "torch-int8") for name, compute, ms in times]
    assert best_of(rows).route == route


@pytest.mark.parametrize(
    ("stock", "milliseconds", "loss", "route"),
    [
        (400, 107, 0.004, "tokens+depth"),
        (400, 115, 0.004, "tokens"),
        (400, 107, 0.0065, "tokens"),  # It loses hardly less.
        (112, 107, 0.004, "tokens"),  # It gains too little to be kept at all.
    ],
)
def test_of_settings_about_as_fast_the_one_that_loses_less_wins(stock, milliseconds, loss, route):
    found = [("tokens", 0.007, 100), ("tokens+depth", loss, milliseconds)]
    rows = [Row(name, 0.7, lost, 0.002, 1, ms, stock / ms) for name, lost, ms in found]
    assert best_of(rows).route == route


def test_a_settings_slower_row_wins_if_it_beats_a_rival_in_both_time_and_loss():
    found = [("tokens", 0.75, 0.0078, 292), ("tokens+depth", 1, 0, 330)]
    found += [("tokens+depth", 0.62, 0.0054, 283), ("tokens+depth", 0.57, 0.0095, 279)]
    rows = [Row(name, compute, lost, 0, 1, ms, 1600 / ms) for name, compute, lost, ms in found]
    assert best_of(rows).compute == 0.62


def test_a_route_that_is_slower_than_its_runtime_does_not_win_by_a_lower_loss():
    found = [("none", "torch-int8", 0.009, 2), ("depth", "torch-int8", 0.002, 1.9)]
    found += [("none", "onnx", 0.002, 1.85)]
    rows = [
        Row(name, 1, lost, 0, 1, 1 / gain, gain, runtime) for name, runtime, lost, gain in found
    ]
    assert best_of(rows).runtime == "onnx"


def best_of(rows):
    return Standings(rows, max_loss=0.01).best()
