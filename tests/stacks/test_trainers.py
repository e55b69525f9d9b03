"""transformers' Trainer, Lightning and PEFT, each against a plain loop."""

import lightning
import peft
import pytest
import torch
import transformers
from builders import DIM, assert_same, every_layer, make_layer, make_stack, snapshot
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

from bidroute import LagrangianComputeController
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


def hf_trainer(folder, router="bidding", experts="stacked", **options):
    arguments = transformers.TrainingArguments(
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
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(language_model(router, experts), arguments, train_dataset=data)
    add_controller(trainer, **budget(router))
    return trainer


@every_layer
@pytest.mark.parametrize("counts_items", [True, False])
def test_the_trainer_matches_a_plain_loop(tmp_path, router, experts, counts_items):
    trainer = hf_trainer(tmp_path, router, experts, gradient_checkpointing=counts_items)
    trainer.model_accepts_loss_kwargs = counts_items
    trainer.train()
    state, controller = plain_loop(router, experts)
    assert_close(snapshot(trainer.model), state)
    logged = trainer.state.log_history[STEPS - 1]
    assert logged["compute"] == pytest.approx(controller.compute)
    assert logged["lambda_compute"] == pytest.approx(controller.lambda_compute, rel=1e-4)


def test_the_trainer_resumes_bit_for_bit(tmp_path):
    first, second = hf_trainer(tmp_path), hf_trainer(tmp_path)
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(second.model), snapshot(first.model))
    with pytest.raises(ValueError, match="already"):
        add_controller(second)


def test_the_trainer_on_two_ranks_matches_a_plain_loop(tmp_path, torchrun):
    torchrun(__file__, tmp_path)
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
    assert trainer.callback_metrics["lambda_compute"] == pytest.approx(
        controller.lambda_compute, rel=1e-4
    )


def test_lightning_scales_the_penalty_with_the_loss():
    class ScaledOnly(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)

    plugin = ScaledOnly("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    assert_close(lightning_fit(TOKENS, plugins=[plugin])[0], plain_loop()[0])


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


if __name__ == "__main__":
    import sys

    trainer = hf_trainer(
        sys.argv[1], batch=BATCH // 2, ddp_backend="gloo", ddp_find_unused_parameters=False
    )
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(snapshot(trainer.model), f"{sys.argv[1]}/state.pt")
    torch.distributed.destroy_process_group()
