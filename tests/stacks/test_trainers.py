"""transformers' Trainer, Lightning and PEFT, each against a plain loop."""

import lightning
import peft
import pytest
import torch
import transformers
from architectures import DENSE, SPARSE, images
from builders import DIM, assert_same, every_layer, make_layer, make_stack, snapshot
from lightning.pytorch.plugins import MixedPrecision
from ranks import script_on_two_ranks
from torch.testing import assert_close

from bidroute import (
    BiddingRouter,
    FeedForwardExperts,
    LagrangianComputeController,
    MixtureOfExperts,
    calibrate,
    convert,
    hf,
    set_compute,
    supermask,
)
from bidroute.hf import add_controller
from bidroute.lightning import ComputeBudget

pytestmark = pytest.mark.own_device
STEPS, PARTS, BATCH = 4, 2, 4
TOKENS = torch.randint(
    20, (STEPS * PARTS * BATCH, 8), generator=torch.Generator().manual_seed(0), device="cpu"
)


def language_model(router="bidding", experts="stacked"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=DIM, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    for block in model.model.layers:
        block.mlp = make_layer(router, experts)
    return model


def budget(router):
    return {"target_compute": 0.4 if router == "bidding" else None, "balance_weight": 1}


def plain_loop(router="bidding", experts="stacked"):
    model = language_model(router, experts)
    controller = LagrangianComputeController(model, **budget(router))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for tokens in TOKENS.chunk(STEPS):
        (model(tokens, labels=tokens).loss + controller.penalty()).backward()
        optimizer.step()
        optimizer.zero_grad()
        controller.step()
    return snapshot(model), controller


def arguments(folder, **options):
    return transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=options.pop("batch", BATCH),
        gradient_accumulation_steps=PARTS,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        report_to=[],
        train_sampling_strategy="sequential",
        **options,
    )


def hf_trainer(folder, router="bidding", experts="stacked", **options):
    model, data = language_model(router, experts), [{"input_ids": t, "labels": t} for t in TOKENS]
    trainer = transformers.Trainer(model, arguments(folder, **options), train_dataset=data)
    add_controller(trainer, **budget(router))
    return trainer


@every_layer
@pytest.mark.parametrize("counts_items", [True, False])
def test_the_trainer_matches_a_plain_loop(tmp_path, router, experts, counts_items):
    trainer = hf_trainer(tmp_path, router, experts, activation_checkpointing=counts_items)
    trainer.model_accepts_loss_kwargs = counts_items
    trainer.train()
    state, controller = plain_loop(router, experts)
    assert_close(snapshot(trainer.model), state)
    logged = trainer.state.log_history[STEPS - 1]
    assert logged["compute"] == pytest.approx(controller.compute)
    metrics = controller.metrics()
    assert {name: logged[name] for name in metrics} == pytest.approx(metrics, rel=1e-4)


def test_the_trainer_resumes_bit_for_bit(tmp_path):
    first, second = hf_trainer(tmp_path), hf_trainer(tmp_path)
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(second.model), snapshot(first.model))
    with pytest.raises(ValueError, match="already"):
        add_controller(second)


def converted(name):
    build, draw = DENSE[name]
    return convert(build().eval(), [draw()], target_compute=0.5, steps=2)


def vit_by_hand():
    model = DENSE["vit"][0]()
    name = next(n for n, m in model.named_modules() if n.endswith(("mlp", "intermediate")))
    experts = FeedForwardExperts(16, 8, 4, out_dim=16 if name.endswith("mlp") else 50)
    model.set_submodule(name, MixtureOfExperts(experts, BiddingRouter(16, 4)))
    return model


def mixtral_by_hand():
    model = SPARSE["mixtral"]()
    model.model.layers[0].mlp = MixtureOfExperts(FeedForwardExperts(16, 8, 4), BiddingRouter(16, 4))
    return model


def with_lora(model, **targets):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **targets))


RESUMED = {
    "llama": lambda: converted("llama"),
    "vit": lambda: converted("vit"),
    "vit by hand": vit_by_hand,
    "mixtral": lambda: hf.swap_experts(SPARSE["mixtral"]()),
    "mixtral by hand": mixtral_by_hand,
    "mixtral with lora": lambda: with_lora(hf.swap_experts(SPARSE["mixtral"]())),
    "lora": lambda: with_lora(converted("llama"), target_parameters=["experts.up"]),
    "lora and router": lambda: with_lora(language_model(), modules_to_save=["router"]),
    "masked": lambda: supermask.learn(DENSE["llama"][0](), layers=["model.layers.0.mlp.up_proj"]),
}


def any_trainer(folder, name, **options):
    torch.manual_seed(0)
    model, data = RESUMED[name](), [{"input_ids": t, "labels": t} for t in TOKENS]
    if name.startswith("vit"):
        data = [{"pixel_values": x, "labels": 1} for _ in "ab" for x in images()["pixel_values"]]
    trainer = transformers.Trainer(
        model, arguments(folder, **options), train_dataset=data, eval_dataset=data[:4]
    )
    if name not in ("masked", "llama"):  # It must work without a controller too.
        add_controller(trainer, 0.3)
    return trainer


@pytest.mark.parametrize("name", RESUMED)
def test_the_trainer_resumes_any_model_bit_for_bit(tmp_path, name):
    first, second = any_trainer(tmp_path, name), any_trainer(tmp_path, name)
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(second.model), snapshot(first.model))


def test_the_trainer_loads_the_best_model_with_its_routing(tmp_path):
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = any_trainer(tmp_path, "vit", eval_strategy="steps", eval_steps=2, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert_same(snapshot(trainer.model), snapshot(hf.from_pretrained(tmp_path / "checkpoint-2")))


def test_the_trainer_on_two_ranks_matches_a_plain_loop(tmp_path):
    script_on_two_ranks(__file__, tmp_path)
    assert_close(torch.load(tmp_path / "state.pt"), plain_loop()[0])


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def lightning_fit(tokens, router="bidding", experts="stacked", resume=None, epochs=1, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=PARTS,
        callbacks=[ComputeBudget(**budget(router))],
        logger=False,
        enable_checkpointing=False,
        **options,
    )
    loader = torch.utils.data.DataLoader(tokens, BATCH)
    trainer.fit(Lit(language_model(router, experts)), loader, ckpt_path=resume)
    return snapshot(trainer.lightning_module.model), trainer


@every_layer
def test_lightning_matches_a_plain_loop(router, experts):
    (state, trainer), (expected, controller) = (
        lightning_fit(TOKENS, router, experts),
        plain_loop(router, experts),
    )
    assert_close(state, expected)
    assert trainer.callback_metrics["compute"] == pytest.approx(controller.compute)
    logged = {
        name.replace("/model.", "/", 1): t.item() for name, t in trainer.callback_metrics.items()
    }
    assert logged == pytest.approx(controller.metrics(), rel=1e-4)


def test_lightning_scales_the_penalty_with_the_loss():
    class ScaledOnly(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)

    plugin = ScaledOnly("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    assert_close(lightning_fit(TOKENS, plugins=[plugin])[0], plain_loop()[0])


def test_lightning_leaves_the_loss_of_manual_optimisation_alone():
    class Manual(Lit):
        def training_step(self, tokens):
            loss = super().training_step(tokens)
            before = loss.item()
            self.manual_backward(loss)
            assert loss.item() == before
            self.optimizers().step()
            self.optimizers().zero_grad()

    module = Manual(language_model())
    module.automatic_optimization = False
    options = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(callbacks=[ComputeBudget(**budget("bidding"))], **options)
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, PARTS * BATCH))
    assert_close(snapshot(module.model), plain_loop()[0])
    assert "backward" not in vars(trainer.strategy)


def test_lightning_resumes_bit_for_bit(tmp_path):
    lightning_fit(TOKENS)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed = lightning_fit(TOKENS, resume=tmp_path / "half.ckpt", epochs=2)[0]
    assert_same(resumed, lightning_fit(TOKENS, epochs=2)[0])


@every_layer
def test_lora_trains_the_experts_and_merges(router, experts):
    targets = {"target_modules": [], "target_parameters": ["experts.up", "experts.down"]}
    if experts == "modules":
        targets = {"target_modules": r".*experts\.\d\.[02]"}
    base, x = make_stack(router, experts), torch.randn(64, DIM)
    before = snapshot(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **targets))
    controller = LagrangianComputeController(model, budget(router)["target_compute"])
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        losses.append(model(x).square().mean())
        (losses[-1] + controller.penalty()).backward()
        optimizer.step()
        optimizer.zero_grad()
        controller.step()
    assert losses[-1] < 0.9 * losses[1]
    tuned, merged = model(x), model.merge_and_unload()
    assert_close(merged(x), tuned, atol=1e-4, rtol=1e-4)
    changed = [name for name, p in merged.named_parameters() if not torch.equal(p, before[name])]
    assert changed
    assert all(".experts." in name for name in changed)


@pytest.mark.parametrize("router", ["bidding", "topk"])
@pytest.mark.parametrize(
    "targets",
    [{}, {"modules_to_save": ["router"]}, {"target_parameters": ["router.weight"]}],
    ids=str,
)
def test_an_adapter_brings_its_router_prices_and_dial(tmp_path, router, targets):
    model = with_lora(language_model(router), **targets)
    controller = LagrangianComputeController(model, **budget(router))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for tokens in TOKENS.chunk(STEPS):
        (model(tokens, labels=tokens).loss + controller.penalty()).backward()
        optimizer.step()
        controller.step()
    trained = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert any(".router." in name for name in trained) == bool(targets)
    model.base_model.model.model.layers[0].mlp.revive(torch.tensor([0.0, 2, 1, 1]))
    assert any(t.any() for key, t in model.state_dict().items() if key.endswith("boost"))
    if router == "bidding":
        assert controller.compute == pytest.approx(0.4, abs=0.1)
        calibrate(model.eval(), [TOKENS])
    model.save_pretrained(tmp_path)

    loaded, plugged = (
        peft.PeftModel.from_pretrained(language_model(router), tmp_path),
        language_model(router),
    )
    plugged.load_adapter(tmp_path)
    assert_same(snapshot(loaded), snapshot(model))
    for each in loaded, plugged:
        assert_same(each.eval()(TOKENS).logits, model.eval()(TOKENS).logits)
    if router == "bidding":
        set_compute(loaded, 0.6)
        set_compute(plugged, 0.6)


if __name__ == "__main__":
    import os
    import sys

    trainer = hf_trainer(
        sys.argv[1], batch=BATCH // 2, ddp_backend="gloo", ddp_find_unused_parameters=False
    )
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(snapshot(trainer.model), f"{sys.argv[1]}/state.pt")
    torch.distributed.barrier()
    # The Trainer keeps gloo's threads alive, and now and then they abort a normal shutdown.
    os._exit(0)
