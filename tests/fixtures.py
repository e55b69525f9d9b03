"""Writes what `test_formats` opens. Each release that changes the format runs it once:

python tests/fixtures.py tests/saved/format-N-all
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import lightning
import torch
import transformers as tf
from torch import nn

import bidroute as br
from bidroute import supermask
from bidroute.lightning import ComputeBudget

DIM = 8
X = torch.randn(64, DIM, generator=torch.Generator().manual_seed(0), device="cpu")
TOKENS = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0), device="cpu")
SIZE = {"hidden_size": DIM, "intermediate_size": 10, "num_attention_heads": 1}
SIZE |= {"num_hidden_layers": 1, "initializer_range": 0.3}


class BySign(nn.Module):
    dim = DIM

    def forward(self, x):
        won = x[:, :3] > 0
        return br.Routing(won.float(), won, won.float())


def mlp(hidden=10):
    return nn.Sequential(nn.Linear(DIM, hidden), nn.GELU(), nn.Linear(hidden, DIM))


ROUTERS = {
    "softmax": lambda: br.BiddingRouter(DIM, 3),
    "value": lambda: br.BiddingRouter(DIM, 3, bids="value", hidden_dim=4, max_experts=2),
    "topk": lambda: br.TopKRouter(DIM, 3, 2),
    "dense": lambda: br.DenseRouter(DIM, 3),
    "own": BySign,
}
EXPERTS = {
    "stacked": lambda: br.FeedForwardExperts(DIM, 2, 3),
    "modules": lambda: [nn.Linear(DIM, DIM), mlp(2), mlp(3)],
}
LAYERS = [(router, experts, None) for router in ROUTERS for experts in EXPERTS]
LAYERS += [("softmax", experts, (100, 200, 600)) for experts in EXPERTS]


def layer(router="softmax", experts="stacked", costs=None):
    return nn.Sequential(br.MixtureOfExperts(EXPERTS[experts](), ROUTERS[router](), costs=costs))


def mask_experts():
    experts = supermask.mask_experts(nn.Linear(DIM, DIM), 3)
    return br.MixtureOfExperts(experts, br.BiddingRouter(DIM, 3))


def converted(model, batch):
    return br.convert(model.eval(), [batch], target_compute=0.5, steps=2, num_experts=4)


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE, vocab_size=20))


def by_hand():
    model = llama()
    model.model.layers[0].mlp = layer()[0]
    br.calibrate(model.eval(), [TOKENS])
    return model


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**SIZE, image_size=4, patch_size=2))


IMAGES = X[:48].view(8, 3, 4, 4)
FOLDERS = {
    "llama": (lambda: converted(llama(), TOKENS), TOKENS),
    "vit": (lambda: converted(vit(), IMAGES), IMAGES),
    "by-hand": (by_hand, TOKENS),
}


def steer(model, controller, steps):
    for _ in range(steps):
        (model.train()(X + 1).sum() + controller.penalty()).backward()
        controller.step()


def trainer(folder):
    arguments = tf.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        max_steps=3,
        save_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        train_sampling_strategy="sequential",
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    made = tf.Trainer(converted(llama(), TOKENS), arguments, train_dataset=data)
    br.hf.add_controller(made, 0.5, lambda_lr=0)
    return made


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = layer()

    def training_step(self, x):
        return self.model(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(epochs, resume=None):
    made = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[ComputeBudget(0.5, lambda_lr=0)],
        logger=False,
        enable_checkpointing=False,
    )
    made.fit(Lit(), torch.utils.data.DataLoader(X, 32), ckpt_path=resume)
    return made


@torch.no_grad()
def outputs(model, x):
    """As it stands, and at another budget if it has a dial."""
    found = [model.eval()(x)]
    if any(key.endswith("calibrated") and t > 0 for key, t in model.state_dict().items()):
        br.set_compute(model, 0.45)
        found.append(model(x))
    return [getattr(out, "logits", out) for out in found]


def write(folder):
    folder.mkdir()
    states, expected = {}, {}
    models = {str(case): layer(*case) for case in LAYERS}
    for case, model in zip(LAYERS, models.values(), strict=True):
        priced = case[0] in ("softmax", "value")
        controller = br.LagrangianComputeController(model, 0.5 if priced else None)
        steer(model, controller, 3)
        states[f"controller {case}"] = controller.state_dict()
        if priced:
            br.calibrate(model.eval(), [X])
    models |= {"converted": converted(mlp(), X), "masked": mlp()}
    initial = copy.deepcopy(models["masked"].state_dict())
    supermask.apply(models["masked"], supermask.select(models["masked"], initial, 0.5), initial)
    for name, model in models.items():
        states[name], expected[name] = copy.deepcopy(model.state_dict()), outputs(model, X)

    supermask.save(model := mask_experts(), folder / "mask-experts.pt")
    expected["mask-experts"] = outputs(model, X)
    for name, (build, x) in FOLDERS.items():
        (model := build()).save_pretrained(folder / name)
        expected[name] = outputs(model, x)
    with tempfile.TemporaryDirectory() as scratch:
        (made := trainer(scratch)).train()
        unneeded = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
        shutil.copytree(f"{scratch}/checkpoint-2", folder / "trainer", ignore=unneeded)
        expected["trainer"] = outputs(made.model, TOKENS)
    fit(1).save_checkpoint(folder / "lightning.ckpt")
    expected["lightning"] = outputs(fit(2, folder / "lightning.ckpt").lightning_module.model, X)
    torch.save({"states": states, "outputs": expected}, folder / "cases.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    write(Path(sys.argv[1]))
