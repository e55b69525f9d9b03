import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from builders import DIM, assert_same, every_layer, make_stack, snapshot, train_step
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from bidroute import LagrangianComputeController, bind_mask, track


def setup(router, experts):
    model = make_stack(router, experts)
    controller = LagrangianComputeController(model, 0.4 if router == "bidding" else None)
    return model, controller, torch.optim.AdamW(model.parameters(), 0.01)


@every_layer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_mid_step_works_and_reports_to_no_one(router, experts, clone):
    model, controller, _ = setup(router, experts)
    x = torch.randn(9, DIM)
    with track(model) as usage:
        out = model(x)
        twin = clone(model)
        assert_same(twin(x), out)
    assert usage.layers["layers.0"].items == 9
    assert twin.layers[0].taps.account is None
    assert controller.penalty().requires_grad


@every_layer
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_ema_copy_follows_weights_and_prices(router, experts, use_buffers):
    model, *training = setup(router, experts)
    x = torch.randn(64, DIM)
    train_step(model, *training, x)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.0), use_buffers=use_buffers)
    for _ in range(3):
        train_step(model, *training, x)
        ema.update_parameters(model)
    assert_close(ema.module.state_dict(), model.state_dict())


def test_an_average_of_state_dicts_loads():
    model, state = make_stack(), make_stack().state_dict()
    model.load_state_dict({name: 0.9 * t + 0.1 * t for name, t in state.items()})
    assert_close(model.state_dict(), state)


@every_layer
@pytest.mark.parametrize("way", ["assign", "reset"])
def test_a_model_built_on_the_meta_device_comes_to_life(router, experts, way):
    real, x = make_stack(router, experts), torch.randn(9, DIM)
    with torch.device("meta"):
        model = make_stack(router, experts)
    assert all(t.is_meta for t in model.state_dict().values())
    if way == "assign":
        model.load_state_dict(real.state_dict(), assign=True)
    else:
        model.to_empty(device=torch.get_default_device())
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        model.load_state_dict(dict(real.named_parameters()), strict=False)
    assert_same(model.state_dict(), real.state_dict())
    assert_same(model(x), real(x))


@every_layer
def test_resuming_continues_bit_for_bit(router, experts):
    data, first, file = torch.randn(12, 32, DIM) + 2, setup(router, experts), io.BytesIO()
    for index, x in enumerate(data):
        if index == 6:
            torch.save([part.state_dict() for part in first], file)
        train_step(*first, x)
    second = setup(router, experts)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    for x in data[6:]:
        train_step(*second, x)
    assert_same(snapshot(second[0]), snapshot(first[0]))


@every_layer
def test_two_models_in_one_process_do_not_disturb_each_other(router, experts):
    results, data = [], torch.randn(4, 32, DIM)
    for company in False, True:
        torch.manual_seed(0)
        (model, *training), (other, other_controller, _) = (
            setup(router, experts) for _ in range(2)
        )
        for x in data:
            if company:
                other(x + 5)
            train_step(model, *training, x)
        results.append(snapshot(model))
    assert_same(*results)
    assert other_controller.compute == 0


@every_layer
def test_threads_that_serve_one_model_keep_their_own_masks_and_usage(router, experts):
    model = bind_mask(make_stack(router, experts)).eval()
    requests = [(torch.randn(4, n, DIM), torch.rand(4, n) < 0.6) for n in range(20, 52)]

    def serve(request):
        with torch.inference_mode(), track(model) as usage:
            return model(*request), usage.flops

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(serve, requests)), list(map(serve, requests)))
