"""Pretrained models for photos, speech and reranking, with data and measures of quality."""

import wave
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import jiwer
import numpy as np
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import bidroute
import bidroute.hf
from bidroute.search import measures

Batch = dict[str, Tensor]
Run = Callable[[nn.Module, Batch], Any]


@dataclass
class Task:
    model: nn.Module
    training: list[Batch]
    judged: dict[str, list[Batch]]
    answer: Run
    score: Callable[[list[Any], list[Any]], dict[str, float]]  # of ours and the stock answers
    timed: dict[str, tuple[Run, list[Batch]]]
    speed_up: Callable[..., object]  # as a user would call it: (model, at batch 1?, **options)
    shown: Any = None  # what the first sample of the first judged batch stands for
    kind: str = "auto"  # as in `speed_up`
    forward: Run = lambda model, batch: model(**batch)  # whose output `speed_up` judges
    unsorted: bool = False  # Each batch arrives by itself, so only its own samples can be sorted.
    completed: Callable[[Batch], Batch] = dict  # adds what else a forward pass needs

    @cached_property
    def fitting(self) -> list[Batch]:
        return [self.completed(batch) for batch in self.training]

    @property
    def test(self) -> list[Batch]:
        return next(iter(self.judged.values()))


def pieces(batch: Batch, size: int) -> list[Batch]:
    """Smaller batches, with no more padding than they need."""
    starts = range(0, len(next(iter(batch.values()))), size)
    parts = [{name: t[at : at + size] for name, t in batch.items()} for at in starts]
    if "attention_mask" not in batch:
        return parts
    ends = [int(part["attention_mask"].sum(1).max()) for part in parts]
    return [
        {name: t[:, :end].contiguous() for name, t in part.items()}
        for part, end in zip(parts, ends, strict=True)
    ]


def sorted_pieces(batch: Batch, size: int) -> list[Batch]:
    """`pieces` of a batch of texts, from the shortest to the longest."""
    order = batch["attention_mask"].sum(1).argsort()
    return pieces({name: t[order] for name, t in batch.items()}, size)


def singles(batches: list[Batch]) -> list[Batch]:
    return [sample for batch in batches for sample in pieces(batch, 1)]


def logits(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**batch)
    return output if isinstance(output, Tensor) else output["logits"]


def halves(rows: Any, split: str) -> tuple[Any, Any]:
    """Rows to fit on and to judge on. The splits train and pool judge on the end of train.

    Any seed of torch's but 0 shuffles the rows to fit on.
    """
    train = rows["train"]
    if split == "test":
        order = torch.randperm(len(train)).tolist() if torch.initial_seed() else range(len(train))
        return [train[index] for index in order], rows["test"]
    cut = len(train) * 3 // 4 if split == "train" else len(train) // 3
    return train[:cut], train[cut:]


def photos(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the columns image and label, an ImageNet index."""
    model = (
        timm_vit(name)
        if name.startswith("timm/")
        else tf.ViTForImageClassification.from_pretrained(name)
    )
    size = model.config.image_size
    fitting, judged = halves({k: list(v) for k, v in datasets.load_dataset(data).items()}, split)
    labels = torch.tensor([row["label"] for row in judged[:samples]])

    def batches(rows: list[Any], count: int) -> list[Batch]:
        pixels = torch.from_numpy(np.stack([row["image"].convert("RGB") for row in rows]))
        edge = (pixels.shape[1] - size) // 2
        pixels = pixels[:, edge : edge + size, edge : edge + size].permute(0, 3, 1, 2)
        return [{"pixel_values": part.contiguous() / 127.5 - 1} for part in pixels.split(count)]

    def score(ours: list[Tensor], stock: list[Tensor]) -> dict[str, float]:
        q, p = (torch.cat(each).log_softmax(-1) for each in (ours, stock))
        kl, right = (p.exp() * (p - q)).sum(-1), q.argmax(-1) == labels
        return {
            "accuracy": 100 * right.float().mean().item(),
            "KL": kl.mean().item(),
            "median KL": kl.median().item(),
        }

    def speed_up(model: nn.Module, alone: bool, **options: Any) -> None:
        bidroute.speed_up(model, batches(fitting, 1 if alone else 8), **options)

    eights = batches(judged[:samples], 8)
    timed = {"batch 8": (logits, eights), "batch 1": (logits, batches(judged[:64], 1))}
    shown = eights[0]["pixel_values"][0]
    sets = {"photos": eights}
    return Task(model, batches(fitting, 4), sets, logits, score, timed, speed_up, shown)


def timm_vit(name: str) -> nn.Module:
    """The weights of one of timm's ViTs in transformers' class, which needs no torchvision."""
    renames = {
        "cls_token": "vit.embeddings.cls_token",
        "pos_embed": "vit.embeddings.position_embeddings",
        "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
        "blocks": "vit.encoder.layer",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
        "head": "classifier",
    }
    weights = {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        for theirs, ours in renames.items():
            key = key.replace(theirs, ours)
        if "attn.qkv" in key:
            for part, third in zip(["query", "key", "value"], tensor.chunk(3), strict=True):
                weights[key.replace("attn.qkv", f"attention.attention.{part}")] = third.clone()
        else:
            weights[f"vit.layer{key}" if key.startswith("norm.") else key] = tensor
    dim = weights["classifier.weight"].shape[1]
    sizes = {"hidden_size": dim, "intermediate_size": 4 * dim, "num_attention_heads": dim // 64}
    with TemporaryDirectory() as folder:
        tf.ViTConfig(**sizes, num_labels=1000, layer_norm_eps=1e-6).save_pretrained(folder)
        save_file(weights, Path(folder) / "model.safetensors")
        return tf.ViTForImageClassification.from_pretrained(folder)


def speech(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the folders train and test, of 16-bit English WAV files at 16 kHz."""
    model, processor = (
        tf.WhisperForConditionalGeneration.from_pretrained(name),
        tf.AutoProcessor.from_pretrained(name),
    )
    window = processor.feature_extractor.n_samples

    def read(path: Path) -> np.ndarray:
        with wave.open(str(path)) as file:
            return np.frombuffer(file.readframes(-1), np.int16) / 32768

    def hear(clips: list[np.ndarray]) -> list[Batch]:
        return [dict(processor(clip, sampling_rate=16000, return_tensors="pt")) for clip in clips]

    def full(clips: list[np.ndarray]) -> list[np.ndarray]:
        joined = np.concatenate(clips)
        return [
            joined[at : at + window] for at in range(0, max(len(joined) - window, 0) + 1, window)
        ]

    def transcribe(model: nn.Module, batch: Batch) -> Tensor:
        options = {"language": "en", "return_dict_in_generate": True}
        return model.generate(batch["input_features"], **options).sequences

    def score(ours: list[Tensor], stock: list[Tensor]) -> dict[str, float]:
        texts = (
            [processor.decode(ids[0], skip_special_tokens=True) for ids in each]
            for each in (stock, ours)
        )
        theirs, mine = (
            jiwer.RemovePunctuation()([text.lower() for text in each]) for each in texts
        )
        return {
            "words kept, %": 100 - 100 * jiwer.wer(theirs, mine),
            "words": len(" ".join(theirs).split()),
        }

    clips = {
        part: [read(p) for p in sorted(Path(data, part).glob("*.wav"))]
        for part in ("train", "test")
    }
    fitting, judged = halves(clips, split)
    audio = fitting + full(fitting)

    def speed_up(model: nn.Module, _alone: bool, **options: Any) -> None:
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipeline = tf.pipeline("automatic-speech-recognition", model, **parts)
        greedy = {"generate_kwargs": {"language": "en", "num_beams": 1}}
        bidroute.hf.speed_up(pipeline, audio, call_options=greedy, **options)

    def completed(batch: Batch) -> Batch:
        return batch | {"decoder_input_ids": transcribe(model, batch)[:, :-1]}

    sets = {"clips": hear(judged[:samples]), "30 s of speech": hear(full(judged[:samples]))}
    timed: dict[str, tuple[Run, list[Batch]]] = {}
    for title, batches in sets.items():
        timed[f"transcribing, {title}"] = transcribe, batches
        timed[f"encoder, {title}"] = lambda m, b: m.model.encoder(b["input_features"]), batches
    shown = sets["clips"][0]["input_features"][0]
    parts = sets, transcribe, score, timed, speed_up, shown
    return Task(model, hear(audio), *parts, completed=completed)


def reranking(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the columns question and context. A batch is a question and its 32 candidates."""
    model, tokenizer = (
        tf.AutoModelForSequenceClassification.from_pretrained(name),
        tf.AutoTokenizer.from_pretrained(name),
    )
    fitting, judged = halves({k: list(v) for k, v in datasets.load_dataset(data).items()}, split)

    def batches(rows: list[Any], questions: int, candidates: int) -> list[Batch]:
        """Each question's own paragraph, then those that share the most rare words with it."""
        contexts = list(dict.fromkeys(row["context"] for row in rows))
        words = [set(tokenizer.tokenize(context)) for context in contexts]
        found = []
        for row in rows[:: max(len(rows) // questions, 1)][:questions]:
            asked = set(tokenizer.tokenize(row["question"]))
            rarity = {word: 1 / max(sum(word in each for each in words), 1) for word in asked}
            overlap = {
                c: sum(rarity[w] for w in sorted(asked & each))
                for c, each in zip(contexts, words, strict=True)
            }
            best = sorted(contexts, key=lambda c: (c != row["context"], -overlap[c]))[:candidates]
            options = {"padding": True, "truncation": True, "return_tensors": "pt"}
            found.append(dict(tokenizer([row["question"]] * len(best), best, **options)))
        return found

    def score(ours: list[Tensor], stock: list[Tensor]) -> dict[str, float]:
        ranks = torch.stack([(each >= each[0]).sum() for each in ours])
        pairs = torch.cat([torch.cat(ours), torch.cat(stock)], 1).T
        # How much of the stock model's order is kept, by its best ten for each question.
        queries = torch.cat([torch.full((len(each),), at) for at, each in enumerate(ours)])
        lost, had = measures.ranking(torch.cat(stock), torch.cat(ours), queries)
        return {
            "mean reciprocal rank": (1 / ranks).mean().item(),
            "NDCG@10 beside stock": 1 - (lost.sum() / had.sum()).item(),
            "correlation": pairs.corrcoef()[0, 1].item(),
        }

    test = batches(judged, samples, 32)
    alone = [{k: v[:1, : b["attention_mask"][0].sum()] for k, v in b.items()} for b in test]
    timed = {"batch 32": (logits, test), "batch 1": (logits, alone)}
    shown = tokenizer.convert_ids_to_tokens(test[0]["input_ids"][0])

    def speed_up(model: nn.Module, alone: bool, sort_into: int = 0, **options: Any) -> None:
        """With `sort_into`, each question's candidates come by length, so many at a time."""
        given = batches(fitting, 100, 32)
        given = [p for b in given for p in sorted_pieces(b, sort_into)] if sort_into else given
        bidroute.speed_up(model, singles(given) if alone else given, **options)

    small = batches(fitting, len(fitting), 4)
    return Task(
        model, small, {"questions": test}, logits, score, timed, speed_up, shown, unsorted=True
    )


TASKS = {"photos": photos, "speech": speech, "reranking": reranking}
