"""The kinds of file that format 2 added to those in `fixtures`, and how a user opens each.

It calls only what the docs show, so that any release can run it. One that changes the format does:

PYTHONPATH=examples python tests/kinds_of_files.py tests/saved/format-N-kinds
"""

import copy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from cifar10_model import BidNet
from fixtures import DIM, SIZE, TOKENS, X, converted, layer, llama, mlp, steer
from safetensors.torch import save_file
from torch import nn

import bidroute as br
from bidroute import supermask

_draw = torch.Generator().manual_seed(1)
_MASK = (torch.arange(12) < torch.tensor([12, 5, 9, 7] * 2)[:, None]).long().cpu()
TEXT = {"input_ids": torch.randint(3, 20, (8, 12), generator=_draw, device="cpu") * _MASK}
TEXT |= {"attention_mask": _MASK}
SEQUENCES = torch.randn(8, 12, DIM, generator=_draw, device="cpu")
PICTURES = torch.randn(8, 3, 8, 8, generator=_draw, device="cpu")
PHOTOS = torch.randint(256, (16, 32, 32, 3), generator=_draw, device="cpu", dtype=torch.uint8)
DEEP = SIZE | {"num_hidden_layers": 2}


class Kind(NamedTuple):
    make: Callable  # () -> model
    save: Callable  # (model, path)
    load: Callable  # (path) -> model
    batch: object
    budget: float | None = None  # one to try, if it has a dial


def bert(head=tf.BertForSequenceClassification):
    return head(tf.BertConfig(**DEEP, vocab_size=20, max_position_embeddings=12))


def vit():
    sizes = DEEP | {"intermediate_size": 48, "image_size": 8, "patch_size": 4}
    return tf.ViTModel(tf.ViTConfig(**sizes))


def mixtral():
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 3, "num_key_value_heads": 1}
    return tf.MixtralForCausalLM(tf.MixtralConfig(**SIZE, **sizes, vocab_size=20)).eval()


def encoder():
    block = nn.TransformerEncoderLayer(DIM, 1, 24, batch_first=True)
    return nn.TransformerEncoder(block, 2, enable_nested_tensor=False)


def with_dropout():
    return nn.Sequential(nn.Linear(DIM, 12), nn.GELU(), nn.Dropout(0.2), nn.Linear(12, DIM))


def balanced_by_bias():
    options = {"scores": "sigmoid", "groups": 2, "top_groups": 1, "balance_bias": True}
    router = br.TopKRouter(DIM, 6, 2, **options)
    return nn.Sequential(br.MixtureOfExperts(br.FeedForwardExperts(DIM, 2, 6), router))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        experts, router = br.FeedForwardExperts(DIM, 2, 3), br.BiddingRouter(DIM, 3)
        self.mlp = br.MixtureOfExperts(experts, router, shared=mlp(2))

    def forward(self, x, keep):
        return self.mlp(x)


def routed(build, batch, route, compute=0.75):
    model = br.convert(
        build().eval(), [batch], target_compute=compute, route=route, steps=4, num_experts=4
    )
    layers = {type(module) for module in model.modules() if isinstance(module, br.RoutedLayer)}
    assert len(layers) == 1 + (route == "both")  # "both" may drop its experts.
    return model


def calibrated(model, batch):
    br.calibrate(model.eval(), [batch])
    return model


def steered(model, **options):
    steer(model, br.LagrangianComputeController(model, **options), 3)
    return model


def timed():
    (model := layer(experts="modules"))[0].time_experts(X)
    return calibrated(model, X)


def bidnet():
    return BidNet("fitted", 2, 2, [2, 4], 2)


def fitted_bidnet():
    model = bidnet().eval()
    model.towers.time_experts(model.features(PHOTOS))
    return br.fit_bids(model, [PHOTOS], target_compute=0.5, steps=4, loss="kl")


def upcycled(build, batch, router):
    model = br.upcycle(build().eval(), [batch], num_experts=4, target_compute=0.5, router=router)
    for name, parameter in model.named_parameters():  # As after training, its copies differ.
        if name.endswith((".up", ".down")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def fitted_gates():
    model = br.hf.swap_experts(mixtral())
    return br.hf.fit_gates(model, TOKENS.split(4), target_compute=0.5)


def masked(model, **options):
    initial = copy.deepcopy(model.state_dict())
    return supermask.apply(model, supermask.select(model, initial, 0.5, **options), initial)


def counted_up():
    """A model that is built again without its file, whatever torch's generator does."""
    model = mlp()
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    return model


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base := converted(llama(), TOKENS), config)
    br.calibrate(model.eval(), [TOKENS])
    br.set_compute(base, 0.7)
    return model


def save_adapter(model, path):
    model.save_pretrained(path / "adapter")
    (path / "adapter" / "README.md").unlink()
    copy.deepcopy(model).unload().save_pretrained(path / "base")


def load_adapter(path):
    return peft.PeftModel.from_pretrained(br.hf.from_pretrained(path / "base"), path / "adapter")


def sentence_transformer():
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmno"]
    with tempfile.TemporaryDirectory() as folder:
        bert(tf.BertModel).save_pretrained(folder)
        tf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
        model = SentenceTransformer(folder, device="cpu")
    routed(lambda: model[0].auto_model, TEXT, "tokens")
    return model


def load_sentence_transformer(path):
    from sentence_transformers import SentenceTransformer

    return br.hf.restore(SentenceTransformer(str(path), device="cpu"), path)


def load_distributed(path):
    state = {"model": (model := layer()).state_dict()}
    dcp.load(state, checkpoint_id=path)
    model.load_state_dict(state["model"])
    return model


def state_dict(make, build, batch=X, budget=0.85):
    """`restore` gives the saved model, from a fresh one that `build` makes."""
    return Kind(
        make,
        lambda model, path: torch.save(model.state_dict(), path),
        lambda path: br.restore(build(), torch.load(path, weights_only=True)),
        batch,
        budget,
    )


def folder(make, batch, budget=0.85, variant=None, **options):
    return Kind(
        make,
        lambda model, path: model.save_pretrained(path, variant=variant, **options),
        partial(br.hf.from_pretrained, variant=variant),
        batch,
        budget,
    )


def onnx_file(make, batch, budget=None, **options):
    return Kind(
        make,
        lambda model, path: br.onnx.export(
            model, batch, path, budget_input=bool(budget), **options
        ),
        lambda path: br.onnx.Session(path),
        batch,
        budget,
    )


def learned_masks():
    def load(path):
        model = supermask.learn(mlp())
        model.load_state_dict(torch.load(path, weights_only=True))
        return model

    return state_dict(lambda: supermask.learn(mlp()), None, budget=None)._replace(load=load)


_bound = {"x": SEQUENCES, "keep": _MASK}
KINDS = {
    "balance-bias.pt": state_dict(
        lambda: steered(balanced_by_bias(), bias_lr=0.1), lambda: nn.Sequential(mlp()), budget=None
    ),
    "timed.pt": state_dict(timed, partial(layer, experts="modules")),
    "cifar10-example.pt": state_dict(fitted_bidnet, bidnet, PHOTOS),
    "bound-mask.pt": state_dict(
        lambda: calibrated(br.bind_mask(Padded(), "keep", batch_first=True), _bound), Padded, _bound
    ),
    "dropout.pt": state_dict(lambda: converted(with_dropout(), X), with_dropout),
    "tokens.pt": state_dict(partial(routed, encoder, SEQUENCES, "tokens"), encoder, SEQUENCES),
    "both.pt": state_dict(partial(routed, encoder, SEQUENCES, "both", 0.5), encoder, SEQUENCES),
    "upcycled.pt": state_dict(partial(upcycled, mlp, X, "topk"), mlp, budget=None),
    "int8.pt": state_dict(lambda: br.quantize_experts(converted(mlp(), X)), mlp),
    "learned-masks.pt": learned_masks(),
    "masks-alone.pt": Kind(
        lambda: supermask.learn(counted_up()),
        partial(supermask.save, weights=False),
        lambda path: supermask.load(counted_up(), path),
        X,
    ),
    "distributed": Kind(
        lambda: calibrated(layer(), X),
        lambda model, path: dcp.save({"model": model.state_dict()}, checkpoint_id=path),
        load_distributed,
        X,
        0.85,
    ),
    "bert-experts": folder(partial(routed, bert, TEXT, "experts"), TEXT),
    "bert-tokens": folder(partial(routed, bert, TEXT, "tokens"), TEXT),
    "vit-both": folder(partial(routed, vit, PICTURES, "both", 0.6), PICTURES),
    "shards-of-a-variant": folder(
        lambda: converted(llama(), TOKENS), TOKENS, variant="small", max_shard_size=2000
    ),
    "llama-upcycled": folder(partial(upcycled, llama, TOKENS, "bidding"), TOKENS, None),
    "llama-int8": folder(lambda: br.quantize_experts(converted(llama(), TOKENS)), TOKENS),
    "llama-masked": folder(
        lambda: masked(llama(), layers=["model.layers.0.mlp.up_proj"]), TOKENS, None
    ),
    "mixtral-gates": folder(fitted_gates, TOKENS, 0.6),
    "mixtral-int8": folder(lambda: br.quantize_experts(mixtral()), TOKENS, None),
    "mixtral-gates-int8": folder(lambda: br.quantize_experts(fitted_gates()), TOKENS, 0.6),
    "lora": Kind(adapted, save_adapter, load_adapter, TOKENS, 0.85),
    "sentence-transformer": Kind(
        sentence_transformer,
        lambda model, path: model.save(str(path), create_model_card=False),
        load_sentence_transformer,
        TEXT,
        0.85,
    ),
    "tokens.onnx": onnx_file(partial(routed, bert, TEXT, "tokens"), TEXT, 0.85),
    "int8.onnx": onnx_file(lambda: converted(mlp(), X), X, int8=True),
}


def output_of(model, batch):
    if hasattr(model, "encode"):
        return model(dict(batch))["sentence_embedding"]
    out = model(**batch) if isinstance(batch, dict) else model(batch)
    return out if isinstance(out, torch.Tensor) else out[0]


@torch.no_grad()
def unseen(batch):
    """Another such batch. A price lies on a bid of the first, where rounding picks the winner."""
    if isinstance(batch, dict):
        return {name: t if t is _MASK else unseen(t) for name, t in batch.items()}
    order = torch.randperm(batch.numel(), generator=torch.Generator().manual_seed(2), device="cpu")
    return batch.flatten()[order].view_as(batch)


def behaviour(model, kind):
    """Its output and what that cost, as it stands and at the kind's other budget."""
    batch = unseen(kind.batch)
    if not isinstance(model, nn.Module):
        out = model(batch, kind.budget)
        return {"output": out["logits"] if isinstance(out, dict) else out}
    found = {"output": output_of(model.eval(), batch)}
    if any(isinstance(module, br.RoutedLayer) for module in model.modules()):
        with br.track(model) as usage:
            output_of(model, batch)
        found["cost"] = torch.tensor([usage.compute, usage.flops])
    if kind.budget is not None:
        with br.budget(model, kind.budget):
            found["output at the budget"] = output_of(model, batch)
    return found


def write(root):
    root.mkdir()
    expected = {}
    for name, kind in KINDS.items():
        torch.manual_seed(0)
        kind.save(model := kind.make(), root / name)
        model = kind.load(root / name) if name.endswith(".onnx") else model
        expected |= {f"{name}: {key}": t for key, t in behaviour(model, kind).items()}
    save_file({key: t.contiguous() for key, t in expected.items()}, root / "expected.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
