import copy
import functools
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from builders import (
    DIM,
    Stack,
    assert_same,
    every_layer,
    make_layer,
    make_stack,
    snapshot,
    train_step,
)
from torch.distributed import fsdp
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from bidroute import (
    BiddingRouter,
    FeedForwardExperts,
    LagrangianComputeController,
    bind_mask,
    track,
)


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
    assert twin.layers[0].context.account is None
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "mix",
    [
        lambda t: sum([t] * 7) / 7,
        lambda t: torch.stack([t] * 3).mean(0),
        lambda t: functools.reduce(lambda ema, _: 0.99 * ema + 0.01 * t, range(300), t),
    ],
)
def test_a_state_dict_survives_averaging_in_any_precision(dtype, mix):
    state = Stack(make_layer(costs=[1e6, 2e6, 3e6, 4e6])).state_dict()
    model = Stack(make_layer())
    model.load_state_dict({name: mix(t.to(dtype)) for name, t in state.items()}, assign=True)
    assert model.layers[0].costs.tolist() == [1e6, 2e6, 3e6, 4e6]
    assert model.layers[0].auction.price.dtype == torch.float32


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make_layer(BiddingRouter(DIM, 4, max_experts=2)), "max_experts was 4 and is 2"),
        (lambda: make_layer("dense"), "router.kind"),
        (
            lambda: make_layer(
                experts=FeedForwardExperts(DIM, 8, 4, activation="geglu", bias=True)
            ),
            "activation",
        ),
    ],
)
def test_a_layer_with_other_settings_refuses_a_state(other, message):
    layer = other()
    before = snapshot(layer)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(make_layer().state_dict(), strict=False)
    assert_same(snapshot(layer), before)


@pytest.mark.own_device
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("router", ["bidding", "topk"])
def test_fsdp1_may_cast_parameters_but_not_buffers(router):
    def run(**dtypes):
        precision = fsdp.MixedPrecision(torch.bfloat16, **dtypes)
        model = fsdp.FullyShardedDataParallel(
            make_stack(router), mixed_precision=precision, device_id=torch.device("cpu")
        )
        return model(torch.randn(9, DIM))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert run().dtype == torch.bfloat16
        with pytest.raises(TypeError, match="buffer_dtype"):
            run(buffer_dtype=torch.bfloat16)
    finally:
        dist.destroy_process_group()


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
