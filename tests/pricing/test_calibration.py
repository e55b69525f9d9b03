import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from builders import DIM, Stack, assert_same, make_layer, make_stack, snapshot, train_step
from torch.utils.data import DataLoader, TensorDataset

from bidroute import BiddingRouter, LagrangianComputeController, calibrate, set_compute, track


def batches(count=4):
    return (torch.randn(2048, DIM) for _ in range(count))


def compute_at(model, budget, x):
    set_compute(model, budget)
    with torch.no_grad(), track(model) as usage:
        model(x)
    return usage.compute


def chained_model():
    """Unlike layers, whose bids depend strongly on what ran before them."""
    value = [BiddingRouter(DIM, 8, bids="value") for _ in range(3)]
    model = Stack(
        *(
            make_layer(r, e, 8)
            for r, e in zip(value, ["stacked", "modules", "stacked"], strict=True)
        )
    )
    for router in value:
        router.weight *= 5
    return model


@pytest.mark.parametrize("build", [chained_model, lambda: make_layer(count=32)])
@pytest.mark.own_device
def test_held_out_compute_is_what_was_asked_and_rises_with_the_dial(build):
    model, x = build(), torch.randn(8192, DIM)
    calibrate(model, batches())
    budgets = [0.05, 0.051, 0.08, 0.125, 0.2, 0.35, 0.5, 0.75, 0.9, 0.99, 1.0]
    computes = [compute_at(model, budget, x) for budget in budgets]
    assert computes == pytest.approx(budgets, rel=0.05)
    assert computes == sorted(computes)


def test_the_ends_of_the_dial_hold_for_any_data():
    layer = make_layer()
    calibrate(layer, batches(1))
    for scale in 1e-3, 1e3:
        assert [compute_at(layer, b, scale * torch.randn(99, DIM)) for b in (0.25, 1)] == [0.25, 1]


def test_the_dial_travels_in_the_state_dict():
    model, fresh, x = make_stack(), make_stack(), torch.randn(500, DIM)
    calibrate(model, batches(1))
    fresh.load_state_dict(model.state_dict())
    assert compute_at(fresh, 0.4, x) == compute_at(model, 0.4, x)


def test_every_kind_of_batch_gives_the_same_dial():
    model, x, dials = make_stack(), torch.randn(64, DIM), []
    loader = DataLoader(TensorDataset(x, torch.zeros(64)), 32)
    for source, options in [
        ([x], {}),
        (iter([(x,)]), {}),
        ([{"x": x}], {}),
        (loader, {"forward": lambda model, batch: model(batch[0])}),
    ]:
        calibrate(model, source, **options)
        dials.append(model.layers[0].router.dial.clone())
    torch.testing.assert_close(dials[1:], dials[:-1], atol=1e-3, rtol=0)


def test_calibrating_changes_only_the_dial():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(DIM), make_layer().eval())
    before = snapshot(model)
    calibrate(model, batches(1))
    dial = [
        f"1.router.auction.{n}" for n in ("dial", "calibrated", "fingerprint", "fingerprint_depth")
    ]
    assert_same(snapshot(model) | {name: before[name] for name in dial}, before)
    assert (model[0].training, model[1].training) == (True, False)


def test_a_missing_or_outdated_calibration_says_what_to_do():
    model = make_stack()
    with pytest.raises(RuntimeError, match=r"isn't calibrated. Call bidroute.calibrate"):
        set_compute(model, 0.5)
    calibrate(model, batches(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train_step(model, LagrangianComputeController(model), optimizer, torch.randn(8, DIM))
    with pytest.raises(RuntimeError, match=r"has trained since .* Call bidroute.calibrate"):
        set_compute(model, 0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: set_compute(model, 0.1), "from 0.25 to 1. Lower min_experts"),
        (lambda model: set_compute(model, 50), "from 0 to 1, got 50"),
        (lambda model: calibrate(model, iter([])), "empty"),
        (lambda model: calibrate(model, torch.randn(4, DIM)), "single one in a list"),
        (lambda model: calibrate(model, ["text"]), "got str"),
        (lambda model: calibrate(model, [(torch.randn(4, DIM), 1, 2)]), r"If it is \(x, y\)"),
        (lambda model: calibrate(model, [torch.randn(4, 3)]), r"got \[4, 3\]"),
        (lambda model: calibrate(model, [torch.zeros(0, DIM)]), "No real item"),
        (lambda model: calibrate(make_layer("topk"), batches()), "Only BiddingRouter"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    model = make_layer()
    calibrate(model, batches(1))
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(model)
    assert_same(snapshot(model), before)


def sorted_data():
    return [(torch.randn(32, DIM) + k % 3) * (0.2 + k / 4) for k in range(10) for _ in range(30)]


def as_loader(data):
    return DataLoader(torch.cat(data), 32)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.parametrize("source", [list, iter, as_loader, lambda d: DataLoader(Stream(d), None)])
def test_calibration_stands_for_all_of_sorted_data(source):
    layer, data = make_layer(count=16), sorted_data()
    calibrate(layer, source(data))
    assert compute_at(layer, 0.25, torch.cat(data)) == pytest.approx(0.25, rel=0.03)


def test_an_endless_stream_is_cut_off_with_a_warning():
    layer, x = make_layer(), torch.randn(512, DIM)
    with pytest.warns(UserWarning, match="first 4096"):
        calibrate(layer, itertools.repeat(x), max_batches=2)
    assert compute_at(layer, 0.5, x) == pytest.approx(0.5, rel=0.01)


def test_other_threads_keep_their_answers_while_one_calibrates():
    model, x, answers = make_stack().eval(), torch.randn(64, DIM), []
    expected = model(x)

    def forward(model, batch):
        with ThreadPoolExecutor(1) as pool:
            answers.append(pool.submit(model, x).result())
        return model(batch)

    calibrate(model, [x], forward=forward)
    assert_same(answers, [expected] * 10)


@pytest.mark.parametrize("gain", [0, 1e4])  # All bids are equal; or all but one underflow.
def test_the_dial_holds_when_bids_tie(gain):
    layer, x = make_layer(count=16), torch.randn(512, DIM)
    layer.router.weight.data *= gain
    calibrate(layer, [x])
    budgets = [0.125, 0.25, 0.5, 0.75]
    assert [compute_at(layer, b, x) for b in budgets] == pytest.approx(budgets, abs=1 / 16)


def test_the_dial_holds_for_nested_layers():
    model = make_layer(experts=[make_layer(count=8) for _ in range(4)])
    calibrate(model, batches(1))
    budgets, x = [0.04, 0.1, 0.25, 0.5, 0.9, 1], torch.randn(4096, DIM)
    assert [compute_at(model, b, x) for b in budgets] == pytest.approx(budgets, rel=0.05)
