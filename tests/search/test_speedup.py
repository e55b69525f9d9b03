import copy
import logging
import math
import threading

import pytest
import torch
from architectures import DENSE
from builders import assert_same, interrupted_at, snapshot
from hypothesis import given
from hypothesis import strategies as st
from test_token_route import Own, pair
from torch import nn
from torch.testing import assert_close

import bidroute
from bidroute import MixtureOfExperts, compare, convert, speed_up, stock_model
from bidroute.judging import Row
from bidroute.pricing.dial import dial_of
from bidroute.routes.registry import route_of
from bidroute.search.budgets import search

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(autouse=True)
def said(caplog):
    caplog.set_level(logging.INFO, "bidroute")
    return caplog


class Pooled(Own):
    def forward(self, x):
        return super().forward(x).mean(1)


def repetitive(batches=6):
    """Each sample nearly repeats three tokens, so that tokens join at little loss."""
    draws = (torch.randn(16, 3, 16).repeat_interleave(8, 1) for _ in range(batches))
    return [x + 0.05 * torch.randn_like(x) for x in draws]


def mlp(hidden=96):
    return nn.Sequential(nn.Linear(16, hidden), nn.ReLU(), nn.Linear(hidden, 16))


def untouched(model, before):
    assert_same(snapshot(model), before)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(m.training and "forward" not in vars(m) for m in model.modules())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_it_keeps_the_fastest_setting_within_the_loss_which_holds_on_other_data(said):
    model = Pooled()
    stock = copy.deepcopy(model)
    assert speed_up(model, repetitive(), 0.02) is model
    rows = [line.split() for line in said.text.splitlines() if line.endswith(("×", "chosen"))]
    assert {row[0] for row in rows} == {"stock", "tokens", "experts", "both"}
    (chosen,) = (row for row in rows if row[-1] == "chosen")
    assert (route_of(model), dial_of(model)[1]) == (chosen[0], pytest.approx(float(chosen[1])))
    _, row = compare(model, repetitive(), [dial_of(model)[1]], stock=stock).rows
    assert row.loss < 0.025
    assert row.speed_up > 2
    assert all(module.training for module in model.modules())


def test_a_metric_decides_and_sees_the_model_in_place():
    model, x = mlp(), torch.randn(500, 16)
    expected = model(x)

    def metric(_):
        return 1 - (model(x) - expected).square().mean() / expected.var()

    speed_up(model, torch.randn(6, 200, 16).unbind(), 0.1, metric=metric)
    assert 0.9 <= metric(model) < 0.93


def test_a_metric_where_lower_is_better_is_caught():
    model, x = mlp(), torch.randn(500, 16)
    before, expected = snapshot(model), model(x)
    with pytest.raises(ValueError, match="Higher must be better"):
        speed_up(model, x.split(100), metric=lambda m: 0.01 + (m(x) - expected).abs().mean())
    untouched(model, before)


@pytest.mark.parametrize(
    ("overhead", "options", "reason"),
    [
        (10, {}, "would be only"),
        (0.1, {"max_loss": 0.0003}, "The model is unchanged"),
        (0, {"max_loss": 1e-5}, "Few samples were held out"),
        (0, {"time_limit": 15}, "time ran out"),
    ],
)
def test_with_nothing_to_gain_the_model_is_unchanged_and_it_says_why(
    clock, said, overhead, options, reason
):
    model, clock.overhead = mlp(), lambda _: overhead
    before = snapshot(model)
    speed_up(model, torch.randn(6, 200, 16).unbind(), **options)
    untouched(model, before)
    assert "The model is unchanged" in said.text
    assert reason in said.text


def test_layers_that_gain_no_time_stay_dense(clock, said):
    model, clock.overhead = nn.ModuleDict({"wide": mlp(960), "narrow": mlp(24)}), lambda _: 0.2
    speed_up(model, torch.randn(6, 200, 16).unbind(), 0.2, forward=lambda m, x: m.wide(m.narrow(x)))
    routed = [name for name, m in model.named_modules() if isinstance(m, MixtureOfExperts)]
    assert routed == ["wide.2.mixture"]
    assert "stay dense: narrow.2" in said.text


@pytest.mark.parametrize("fatal_call", [3, 25, 90, 150])
def test_an_interruption_leaves_the_model_as_it_was(fatal_call):
    model, forward = Pooled(), interrupted_at(fatal_call)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        speed_up(model, repetitive(3), 0.02, forward=forward)
    untouched(model, before)


@pytest.mark.parametrize(
    "label", [lambda b, y: b | {"labels": y}, lambda b, y: b | {"label": y}, lambda b, y: [b, y]]
)
def test_batches_may_have_labels(label):
    build, draw = DENSE["distilbert"]
    batches = [label(draw(), torch.randint(2, (16,))) for _ in range(3)]
    assert route_of(speed_up(build(), batches, 0.2, routes=["tokens"])) == "tokens"


def test_a_loader_of_pairs_works():
    data = torch.utils.data.TensorDataset(torch.randn(900, 16), torch.randint(16, (900,)))
    model = speed_up(mlp(), torch.utils.data.DataLoader(data, 150), 0.05, kind="classes")
    assert route_of(model) == "experts"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_loss": 1}, "share below 1"),
        ({"kind": "logits"}, "kind must be one of"),
        ({"routes": "tokens"}, "must be a list"),
        ({"metric": 0.9}, "must be a function"),
        ({"runtime": "onnx", "serve": print}, "cannot time"),
        ({"batches": [torch.ones(4, 16)]}, "at least 2 batches"),
        ({"batches": [torch.full((4, 16), torch.nan)] * 2}, "NaN"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        speed_up(mlp(), **{"batches": [torch.ones(4, 16)] * 2} | options)


@given(edge=st.floats(0.25, 1.1), slope=st.floats(3, 25), start=st.sampled_from([0.3, 0.5, 0.6]))
def test_the_search_ends_near_the_lowest_budget_that_passes(edge, slope, start):
    rows = []

    def measure(compute):
        loss = 0.01 * math.exp(slope * (edge - compute)) * (compute < 1)
        rows.append(Row("tokens", compute, loss, 0, 0, 0, 1.2 / compute))
        return rows[-1]

    search(measure, start, (0.1, 1), 0.01, 1.1)
    assert len({row.compute for row in rows}) == len(rows)
    assert min(row.compute for row in rows if row.loss <= 0.01) <= min(edge + 0.06, 1)


@pytest.mark.parametrize(
    ("name", "route"), [("bert", "both"), ("torch", "both"), ("whisper", "tokens")]
)
@torch.no_grad()
def test_the_stock_model_is_rebuilt_to_compare_with(name, route):
    with torch.enable_grad():
        stock, model, batch = pair(name, route)
    rebuilt = stock_model(model)
    assert str(rebuilt) == str(stock)
    assert_close(rebuilt(**batch)[0], stock(**batch)[0], atol=1e-5, rtol=1e-5)
    assert not any("forward" in vars(module) for module in rebuilt.modules())


def test_compare_gives_a_table_and_a_plot_and_leaves_the_dial():
    _, model, batch = pair("vit")
    before, table = snapshot(model), compare(model, [batch])
    assert_same(snapshot(model), before)
    assert [row.compute for row in table.rows] == [None, 0.5, 0.75, 1]
    assert table.rows[1].loss > table.rows[2].loss > 1e-6 > table.rows[3].loss
    assert table.rows[1].flops < table.rows[2].flops < table.rows[0].flops
    assert table.rows[1].milliseconds < table.rows[2].milliseconds < table.rows[0].milliseconds
    assert "judged as classes" in str(table)
    assert len(table.plot().axes[0].lines) == 2
    with pytest.raises(ValueError, match="out of reach"):
        compare(model, [batch], [0.01])
    with pytest.raises(ValueError, match="routed layers already"):
        speed_up(model, [batch] * 2)


def test_a_model_with_no_stock_form_is_compared_with_its_highest_budget():
    model = MixtureOfExperts(bidroute.FeedForwardExperts(16, 8, 8), bidroute.BiddingRouter(16, 8))
    batches = torch.randn(2, 300, 16).unbind()
    bidroute.calibrate(model, batches)
    _, half, full = compare(model, batches, [0.5, 1]).rows
    assert (half.speed_up, full.loss) == (pytest.approx(2, rel=0.1), 0)


def test_convert_says_what_it_lost_on_batches_that_it_did_not_fit_on(said):
    batches, fitted = torch.randn(10, 100, 16).unbind(), set()

    def forward(model, batch):
        fitted.update([id(batch)] * torch.is_grad_enabled())
        return model(batch)

    convert(mlp(), batches, target_compute=0.5, steps=20, forward=forward)
    assert len(fitted) == 9
    assert "estimated from 100 samples" in said.text


@pytest.mark.own_device
@pytest.mark.onnx
def test_the_loss_in_an_int8_runtime_includes_that_of_int8():
    batches = torch.randn(2, 300, 16).unbind()
    model = convert(mlp(), batches, target_compute=0.5, steps=2, num_experts=2)
    options = {"runtime": "onnx-int8", "kind": "scores", "answer": lambda m, x: m(x)[:, :4].numpy()}
    stock, full = compare(model, batches, [1], **options).rows
    assert 0.01 > full.loss > 1e-6 > stock.loss
    assert full.runtime == "onnx-int8"
    assert not [name for name in model.state_dict() if "runtime" in name]


def test_a_budget_of_nothing_can_be_the_choice():
    model = speed_up(mlp(), torch.randn(4, 200, 16).unbind(), metric=lambda _: 1)
    assert dial_of(model)[1] == 0


def test_compare_scores_the_stock_model_also_by_a_metric_that_ignores_its_argument():
    x, model = torch.randn(300, 16), mlp()
    expected = model(x)
    convert(model, [x], target_compute=0.4, steps=5)
    _, row = compare(model, [x], [0.4], metric=lambda _: 1 - (model(x) - expected).std()).rows
    assert row.loss == pytest.approx((model(x) - expected).std().item(), rel=1e-3)


class Masked(Own):
    def forward(self, x, real):
        return super().forward(x, attn_mask=real[:, None, None])


def test_padding_is_no_loss_whatever_its_mask_is_called(said):
    real = torch.arange(24) < torch.randint(4, 24, (16, 1))
    batches = [{"x": x, "real": real} for x in repetitive()]
    assert route_of(speed_up(Masked(), batches, routes=["tokens"], mask="real")) == "tokens"
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 2)
    batches = [{"src": x, "src_key_padding_mask": ~real} for x in repetitive()]
    speed_up(model, batches, routes=["tokens"])  # The stock one runs on nested tensors.
    assert "The model is unchanged" in said.text  # This clock doesn't see its fused path.
    convert(model, batches, target_compute=0.7, route="tokens", steps=2)
    assert compare(model, batches, [1]).rows[1].loss < 1e-6


def test_int8_experts_are_compared_with_their_highest_budget():
    x = torch.randn(300, 16)
    model = bidroute.quantize_experts(convert(mlp(), [x], target_compute=0.5, steps=2))
    _, half, full = compare(model, [x], [0.5, 1]).rows
    assert half.loss > full.loss == 0


def test_a_model_that_cannot_be_copied_still_converts(said):
    model = mlp()
    model.lock = threading.Lock()
    convert(model, torch.randn(10, 50, 16).unbind(), target_compute=0.5, steps=2)
    assert route_of(model) == "experts"
    assert "could not be judged" in said.text


def test_a_program_that_logs_only_warnings_still_gets_the_outcome(said):
    said.set_level(logging.WARNING, "bidroute")
    speed_up(mlp(), torch.randn(2, 50, 16).unbind(), 1e-5)
    assert ["The model is unchanged" in message for message in said.messages] == [True]
