import copy
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from architectures import DENSE, text
from builders import gradients
from safetensors.torch import load_file
from sparse_models import tiny
from torch.testing import assert_close

import bidroute.hf
from bidroute import LagrangianComputeController, budget, calibrate, set_compute, track
from bidroute.hf import swap_experts

SAVED = Path(__file__).parents[2] / "saved"
pytestmark = pytest.mark.filterwarnings("ignore:bidroute has no kernel")


def with_a_dial(kind="mixtral", **options):
    model = swap_experts(tiny(kind, num_hidden_layers=2, **options).eval())
    calibrate(model, [text(), text()])
    return model


@pytest.mark.parametrize("kind", ["mixtral", "aria_text", "nemotron_h"])
def test_our_kernels_alone_give_transformers_its_own_loss_and_gradients(kind):
    model, tokens, results = tiny(kind), text()["input_ids"], []
    for implementation in "eager", "bidroute":
        model.set_experts_implementation(implementation)
        model.zero_grad()
        with torch.profiler.profile() as profile:
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        results.append((loss, gradients(model)))
    assert any(event.name == "bidroute::feed_forward" for event in profile.events())
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("limit", [7.0, 1e6])
def test_a_clamp_at_any_magnitude_keeps_our_kernels_away(limit):
    model = tiny("deepseek_v4", swiglu_limit=limit)
    with pytest.warns(UserWarning, match="no kernel for DeepseekV4Experts.*clamps"):
        swap_experts(model)
    model.set_experts_implementation("bidroute")
    with pytest.raises(ValueError, match="Choose another experts_implementation"):
        model(**text())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_losers_never_reach_transformers_own_kernels(implementation):
    model, tokens, rows = with_a_dial(), text()["input_ids"], []
    set_compute(model, 0.3)

    def run():
        model.zero_grad()
        out = model(tokens, labels=tokens)
        out.loss.backward()
        return out.logits, gradients(model)

    expected = run()
    model.set_experts_implementation(implementation)
    activation = model.model.layers[0].mlp.experts.act_fn
    activation.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    with track(model) as usage:
        assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert sum(rows) == next(iter(usage.layers.values())).loads.sum()


def test_the_routers_noise_stays():
    stock, tokens = tiny("mixtral", router_jitter_noise=0.1).train(), text()["input_ids"]

    def logits(model, seed):
        torch.manual_seed(seed)
        return model(tokens).logits

    model = swap_experts(copy.deepcopy(stock))
    assert_close(logits(model, 0), logits(stock, 0), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits(model, 0), logits(model, 1), atol=1e-2)


def test_a_whole_number_of_experts_is_a_lower_k_half_renormalised():
    model, batch = with_a_dial(), text()
    lowered = tiny("mixtral", num_hidden_layers=2).eval()
    lowered.load_state_dict(model.state_dict(), strict=False)

    def lower(_, args):
        x, index, weights = args
        return x, index[:, :2], weights[:, :2] / weights[:, :2].sum(-1, True).sqrt()

    for layer in lowered.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lower)
    set_compute(model, 2 / 8)
    assert_close(model(**batch).logits, lowered(**batch).logits, atol=1e-4, rtol=1e-4)


def test_each_sample_gets_its_own_budget_also_while_decoding():
    model, tokens = with_a_dial(), text()["input_ids"][:2]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with budget(model, torch.tensor([0.125, 0.5])):
        both = model.generate(tokens, **options)
    for row, compute in enumerate([0.125, 0.5]):
        set_compute(model, compute)
        assert torch.equal(model.generate(tokens, **options)[row], both[row])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_controller_holds_the_budget_and_reaches_the_router(reentrant):
    model = swap_experts(tiny("mixtral", num_hidden_layers=2)).train()
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    controller = LagrangianComputeController(model, 0.3)
    for _ in range(8):
        (0 * model(**text()).logits.sum() + controller.penalty()).backward()
        controller.step()
    assert controller.compute == pytest.approx(0.3, rel=0.05)
    assert model.model.layers[1].mlp.gate.weight.grad.any()


@pytest.mark.parametrize("swap_first", [False, True])
def test_lora_on_the_experts_gets_its_own_gradients(swap_first):
    stock, tokens, found = tiny("qwen3_moe", num_hidden_layers=1), text()["input_ids"], []
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    for swap in lambda model: model, swap_experts:
        torch.manual_seed(0)
        model = copy.deepcopy(stock)
        model = peft.get_peft_model(swap(model) if swap_first else model, config)
        (model if swap_first else swap(model))(tokens, labels=tokens).loss.backward()
        found.append([p.grad for p in model.parameters() if p.requires_grad])
    assert_close(*found)


@pytest.mark.own_device
def test_an_offloaded_model_gets_a_dial(tmp_path):
    stock, batch = tiny("qwen3_moe", num_hidden_layers=2).eval(), text()
    stock.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    offloaded = type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    for model in stock, offloaded:
        calibrate(swap_experts(model), [batch])
        set_compute(model, 0.3)
    assert_close(offloaded(**batch).logits, stock(**batch).logits)


@pytest.mark.exhaustive
def test_it_compiles_as_one_graph():
    model, tokens = with_a_dial(), text()["input_ids"]
    set_compute(model, 0.3)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_dial_of_its_own(clone):
    model = swap_experts(tiny("mixtral", num_hidden_layers=1).eval())
    twin, batch = clone(model), text()
    calibrate(twin, [batch])
    set_compute(twin, 0.125)
    with track(model) as ours, track(twin) as theirs:
        model(**batch), twin(**batch)
    assert (ours.compute, theirs.compute) == (0.5, 0.125)


def test_restore_needs_no_import_of_the_extra(tmp_path):
    model = swap_experts(tiny("mixtral", num_hidden_layers=1))
    torch.save((tiny("mixtral", num_hidden_layers=1), model.state_dict()), tmp_path / "saved.pt")
    script = (
        "import sys, torch, bidroute\n"
        "print(bidroute.restore(*torch.load(sys.argv[1], weights_only=False)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "saved.pt"]
    assert "PricedGate" in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_model_that_the_first_release_swapped_still_opens():
    model = bidroute.hf.from_pretrained(SAVED / "format-1-swapped")
    case = load_file(SAVED / "format-1-swapped-outputs.safetensors")
    batch = {name: case[name] for name in ("input_ids", "attention_mask")}
    real = batch["attention_mask"].bool()
    assert_close(model(**batch).logits[real], case["as_saved"][real], atol=1e-4, rtol=1e-4)
    set_compute(model, 0.5)
    assert_close(model(**batch).logits[real], case["at_0.5"][real], atol=1e-4, rtol=1e-4)


def test_a_refused_model_is_left_as_it_was():
    model = tiny("mixtral")
    model.model.layers[-1].mlp.experts._is_expert_parallel = True
    before = list(model.state_dict()), model.get_experts_implementation()
    with pytest.raises(ValueError, match="without expert parallelism"):
        swap_experts(model)
    assert (list(model.state_dict()), model.get_experts_implementation()) == before
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_mistakes_are_named_with_their_remedy():
    with pytest.raises(ValueError, match=r"bidroute\.convert"):
        swap_experts(DENSE["llama"][0]())
    model = swap_experts(tiny("mixtral"))
    with pytest.raises(ValueError, match="has its dial already"):
        swap_experts(model)
    model.model.layers[0].mlp.gate.top_k = 2
    with pytest.raises(ValueError, match="Set k before swap_experts"):
        model(**text())
