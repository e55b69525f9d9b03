"""Pairs a pretrained model with its data and its measure of quality, for convert_pretrained.py."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import image_data
import torch
import torch.nn.functional as F
import transformers
from hardware import DEVICE, autocast
from torch import Tensor, nn

Batch = dict[str, Tensor]
Source = Callable[[str, str, int], tuple[list[Batch], Tensor | None]]


@dataclass
class Task:
    model: nn.Module
    measure: str  # accuracy, cosine or perplexity
    read: Source  # (data, "train" or "test", samples) gives batches, and labels if there are any
    tokenizer: Any = None

    @property
    def loss(self) -> str:
        return "mse" if self.measure == "cosine" or self.tokenizer is None else "kl"

    def fitting(self, data: str) -> list[Batch]:
        return self.read(data, "train", 3072 if self.tokenizer is None else 16384)[0]

    def imitated(self, model: nn.Module, batch: Batch) -> Tensor:
        """What conversion keeps close. For images, the head's input says more than ten logits."""
        if self.tokenizer is not None:
            return self.forward(model, batch)
        inputs = []
        with model.classifier.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
            model(**batch)
        return inputs[0]

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Logits, or for embeddings the mean over real tokens."""
        output = model(**batch)
        if self.measure != "cosine":
            return output.logits
        return F.normalize((output[0] * batch["attention_mask"][..., None]).sum(1).float())

    @torch.no_grad()
    def outputs(self, model: nn.Module, batches: list[Batch]) -> Tensor:
        if self.measure == "perplexity":  # in float32: some models' is meaningless in bfloat16
            return torch.stack([model(**b, labels=b["input_ids"]).loss for b in batches])
        with autocast():
            return torch.cat([self.forward(model, batch) for batch in batches]).float()

    def quality(self, outputs: Tensor, original: Tensor, labels: Tensor | None) -> float:
        """With no labels, accuracy is agreement with the original."""
        if self.measure == "accuracy":
            truth = original.argmax(-1) if labels is None else labels.to(DEVICE)
            return (outputs.argmax(-1) == truth).float().mean().item()
        if self.measure == "cosine":
            return F.cosine_similarity(outputs, original).mean().item()
        return outputs.mean().exp().item()


def load(name: str, data: str) -> Task:
    """Choose the task from the model's architecture."""
    kind = (transformers.AutoConfig.from_pretrained(name).architectures or [""])[0]
    if kind.endswith("ForImageClassification"):
        return image_task(name, data)
    loader, measure = transformers.AutoModel, "cosine"
    if kind.endswith("ForSequenceClassification"):
        loader, measure = transformers.AutoModelForSequenceClassification, "accuracy"
    elif kind.endswith(("ForCausalLM", "LMHeadModel")):
        loader, measure = transformers.AutoModelForCausalLM, "perplexity"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(source: str, split: str, samples: int) -> tuple[list[Batch], Tensor | None]:
        texts, labels = read_texts(source, split)
        if measure == "perplexity":
            tokens = torch.tensor(
                tokenizer("\n".join(texts), verbose=False).input_ids, device=DEVICE
            )
            windows = tokens.unfold(0, 256, 256)
            order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
            return [{"input_ids": part} for part in windows[order[:samples]].split(2)], None
        texts = [text for text in texts if text or labels is not None][:samples]
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        batches = [tokenizer(texts[i : i + 32], **options) for i in range(0, len(texts), 32)]
        return [dict(b.to(DEVICE)) for b in batches], labels if labels is None else labels[:samples]

    return Task(
        loader.from_pretrained(name, dtype=torch.float32).to(DEVICE), measure, read, tokenizer
    )


def read_texts(source: str, split: str) -> tuple[list[str], Tensor | None]:
    """The lines of a text file, whose last tenth is the test; or a data set's text and labels."""
    if Path(source).is_file():
        lines = Path(source).read_text(encoding="utf-8-sig").splitlines()
        cut = len(lines) * 9 // 10
        return lines[:cut] if split == "train" else lines[cut:], None
    splits = datasets.load_dataset(source)
    rows = splits["validation" if split == "test" and "validation" in splits else split]
    column = next(name for name, value in rows[0].items() if isinstance(value, str))
    rows = rows[:]
    return rows[column], torch.tensor(rows["label"]) if "label" in rows else None


def image_task(name: str, data: str) -> Task:
    """An image model with a new linear head, fitted to `data`. Pixels go from -1 to 1, as ViT's."""
    model = transformers.AutoModelForImageClassification.from_pretrained(name).to(DEVICE)
    load_images = functools.cache(image_data.load)

    def read(source: str, split: str, samples: int) -> tuple[list[Batch], Tensor | None]:
        images, labels = (t[:samples] for t in getattr(load_images(source), split))
        pixels = (images.to(DEVICE) / 127.5 - 1).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        pixels = F.interpolate(pixels, model.config.image_size, mode="bilinear")
        batches = [{"pixel_values": part} for part in pixels.split(4 if split == "train" else 8)]
        return batches, labels if source == data else None

    task, model.classifier = Task(model, "accuracy", read), nn.Identity()
    batches, labels = read(data, "validation", 600)
    features, classes = task.outputs(model, batches), load_images(data).classes
    head = nn.Linear(features.shape[1], len(classes), device=DEVICE)
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=1.0)
    for _ in range(300):
        F.cross_entropy(head(features), labels.to(DEVICE), label_smoothing=0.05).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.classifier, model.config.id2label = head, dict(enumerate(classes))
    model.config.label2id = {label: index for index, label in enumerate(classes)}
    return task
