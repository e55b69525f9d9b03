"""Real processes over gloo. A group of four and a group of two run every case between them."""

import parallel_cases as cases
import pytest
import torch
from builders import DIM, assert_same, every_output
from parallel_cases import EXPERTS, PATTERNS, SAVED, SCENARIOS, name_of
from ranks import on_ranks
from torch.testing import assert_close

import bidroute

pytestmark = pytest.mark.own_device
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=name_of)
every_world = pytest.mark.parametrize("world", [2, 4])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for world in 4, 2:  # The two load what the four have saved.
        on_ranks(world, cases.work, world, folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    saved = {w: [torch.load(folder / f"{w}-{rank}.pt") for rank in range(w)] for w in (2, 4)}
    return lambda world, *key: [rank[key] for rank in saved[world]]


def trained(results, scenario):
    copies, sharers = scenario[0]
    return results(copies * sharers, "training", scenario)


@every_scenario
def test_outputs_gradients_norm_and_prices_match_one_process(results, scenario):
    ranks, kind = trained(results, scenario), scenario[2]
    model = bidroute.stack_experts(cases.build(kind))  # as sharding does to a converted one
    expected = cases.train(model, model, cases.adam(model), kind, len(ranks))
    assert all(step["norm"] > cases.MAX_NORM for step in expected)
    assert_close(ranks[0]["history"], expected)
    for rank in ranks[1:]:
        assert_same(rank["history"], ranks[0]["history"])


@every_scenario
def test_a_rank_holds_its_share_of_weights_and_optimizer_state(results, scenario):
    (copies, sharers), way, _ = scenario
    share = 1 / sharers / (copies if way == "fsdp" else 1)
    assert all(rank["shares"] == {share} for rank in trained(results, scenario))


@every_world
@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_winners_give_the_plain_sum_and_its_gradients(results, world, pattern):
    x, won, weights = (t.flatten(0, 1) for t in cases.winners(pattern, world))
    x, experts = x.nan_to_num().requires_grad_(), cases.bare_layer().experts
    out = (every_output(experts, x) * (weights.requires_grad_() * won)[..., None]).sum(1)
    out.sin().sum().backward()
    means = {name: p.grad / world for name, p in experts.named_parameters()}
    for rank in results(world, "counting", pattern):
        assert_close(rank["values"], (out, x.grad, weights.grad, means))


@every_world
@pytest.mark.parametrize("pattern", PATTERNS)
def test_an_item_goes_to_a_rank_once_and_takes_the_documented_bytes(results, world, pattern):
    held, size = EXPERTS // world, torch.float64.itemsize
    visits = cases.winners(pattern, world)[1].unflatten(-1, (world, held)).any(-1).sum(1)
    trips = visits.fill_diagonal_(0).sum().item()
    backward = trips * ((DIM + 5) * size + held * size)
    forward = backward + trips * held + 40 * world * (world - 1)
    counted = [rank["bytes"] for rank in results(world, "counting", pattern)]
    assert [sum(each) for each in zip(*counted, strict=True)] == [forward, backward]


@pytest.mark.parametrize("scenario", SAVED, ids=name_of)
def test_two_ranks_load_the_weights_and_optimizer_state_of_four(results, scenario):
    for loaded in results(2, "resuming", scenario, scenario[1]):
        assert_same(loaded, trained(results, scenario)[0]["state"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("scenario", SAVED, ids=name_of)
def test_one_process_loads_the_weights_and_optimizer_state_of_four(folder, results, scenario):
    loaded = cases.resume(cases.build(seed=1), folder / name_of(scenario))
    assert_same(loaded, trained(results, scenario)[0]["state"])


def test_gathered_weights_restore_as_plain_experts(results):
    weights = trained(results, ((1, 2), "ddp", "converted"))[0]["history"][-1]["weights"]
    model = cases.Stack(cases.mlp(24)).double()
    bidroute.restore(model, weights)
    assert_same(dict(model.state_dict()), weights)


def test_save_pretrained_writes_the_whole_of_upcycled_experts(folder, results):
    loaded = bidroute.hf.from_pretrained(folder / "llama")
    assert_same([dict(loaded.named_parameters())] * 2, results(2, "saving_pretrained"))


@pytest.mark.parametrize("case", cases.FEATURES, ids=lambda case: case.__name__)
def test_other_ways_to_call_the_experts_match_one_process(results, case):
    assert_close(results(2, case.__name__), [case(None, None, None)] * 2)


def test_autocast_sends_bfloat16_and_gives_float32_gradients(results):
    expected = cases.autocast(None, None, None)
    assert expected[0].dtype == torch.bfloat16
    assert_close(results(2, "autocast"), [expected] * 2, atol=0.03, rtol=0.02)


def test_experts_built_on_the_meta_device_start_as_in_one_process(results):
    assert_same(results(4, "from_meta"), [cases.from_meta(None, None, None)] * 4)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("indivisible", "layers.1: 3 experts don't divide over 2 ranks"),
        ("list", "layers.1: they are ExpertList"),
        ("nested", "layers.0.shared: it lies inside another routed layer"),
        ("int8", "they are in int8"),
        ("twice", "layers.1: they are sharded already"),
        ("after fsdp", "before fully_shard"),
        ("after ddp", "before DistributedDataParallel"),
        ("no layers", "has no MixtureOfExperts"),
        ("no mesh", "must be a DeviceMesh"),
        ("three dimensions", "1 or 2 dimensions"),
        ("falling ranks", "rising order"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_model_as_it_was(results, case, words):
    for found in results(2, "refusals"):
        message, unchanged = found[case]
        assert words in message
        assert unchanged


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("other layers", "the same layers in the same order"),
        ("no_grad", "another rank runs something else"),
        ("calibrate", "the same number of batches"),
        ("second derivative", "no second derivative"),
        ("fsdp on one dimension", "have different routers"),
        ("ddp first", "Call shard_experts before DistributedDataParallel"),
        ("copies under ddp", "Give shard_experts the whole mesh"),
    ],
)
def test_a_setup_that_would_hang_or_drift_raises_on_every_rank(results, case, words):
    for found in results(4, "mistakes"):
        assert words in found[case]
