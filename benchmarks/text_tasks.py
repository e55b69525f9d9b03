"""Pretrained models for text, with data and measures of quality. See tasks.py."""

import re
from collections import Counter
from typing import Any

import datasets
import torch
import torch.nn.functional as F
import transformers as tf
from tasks import Batch, Task, halves, logits
from torch import Tensor, nn

import bidroute
import bidroute.hf


def load(data: str, split: str) -> tuple[list[Any], list[Any]]:
    """Rows to fit on and to judge on: the first and the last split that has labels."""
    found = datasets.load_dataset(data)
    names = [name for name in ("train", "validation", "test") if name in found]
    names = [name for name in names if found[name][0].get("label") != -1]
    return halves({"train": list(found[names[0]]), "test": list(found[names[-1]])}, split)


def batched(tokenizer: Any, samples: list[Any], size: int) -> list[Batch]:
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    starts = range(0, len(samples), size)
    return [dict(tokenizer(samples[at : at + size], **options)) for at in starts]


def longest_first(tokenizer: Any, rows: list[Any], split: str, *columns: str) -> list[Any]:
    """Rows in the order that needs least padding. A pool stays mixed, to draw batches from."""
    if split == "pool":
        return rows
    return sorted(rows, key=lambda row: -len(tokenizer(*(row[c] for c in columns)).input_ids))


def f1(answers: list[str], rows: list[Any]) -> dict[str, float]:
    """SQuAD's: the overlap of words with the nearest true answer, without articles."""

    def words(text: str) -> Counter[str]:
        return Counter(w for w in re.findall(r"\w+", text.lower()) if w not in ("a", "an", "the"))

    def overlap(a: Counter[str], b: Counter[str]) -> float:
        return 2 * (a & b).total() / max(a.total() + b.total(), 1)

    best = [
        max(overlap(words(answer), words(truth)) for truth in row["answers"]["text"])
        for answer, row in zip(answers, rows, strict=True)
    ]
    return {"F1": 100 * sum(best) / len(best)}


def sentences(rows: list[Any]) -> list[Any]:
    """Most rows of SST-2's training data are mere phrases."""
    return [row for row in rows if re.fullmatch(r"(\S+ ){10,}[.!?] ?", row["sentence"])]


def sentiment(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the columns sentence and label. SST-2's mere phrases are left out."""
    model = tf.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, (fitting, judged) = tf.AutoTokenizer.from_pretrained(name), load(data, split)

    whole = [row["sentence"] for row in sentences(fitting)]
    judged = judged if split == "test" else sentences(judged)
    judged = longest_first(tokenizer, judged[:samples], split, "sentence")
    labels = torch.tensor([row["label"] for row in judged])
    test = batched(tokenizer, [row["sentence"] for row in judged], 32)

    def score(ours: list[Tensor], _: object) -> dict[str, float]:
        return {"accuracy": 100 * (torch.cat(ours).argmax(-1) == labels).float().mean().item()}

    def speed_up(model: nn.Module, alone: bool, **options: Any) -> None:
        size = 1 if alone else 32
        pipeline = tf.pipeline("text-classification", model, tokenizer=tokenizer, batch_size=size)
        bidroute.hf.speed_up(pipeline, whole[:3000], **options)

    small, timed = batched(tokenizer, whole[:3000], 12), {"batch 32": (logits, test)}
    return Task(model, small, {"sentences": test}, logits, score, timed, speed_up)


def zero_shot(name: str, data: str, split: str, samples: int) -> Task:
    """`data` is as in `sentiment`. A model of entailment picks one of two fixed labels."""
    model = tf.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, (fitting, judged) = tf.AutoTokenizer.from_pretrained(name), load(data, split)
    names, entails = ["negative", "positive"], model.config.label2id["entailment"]
    fitting = sentences(fitting)[:3000]
    judged = (judged if split == "test" else sentences(judged))[:samples]
    judged = longest_first(tokenizer, judged, split, "sentence")

    def pairs(rows: list[Any], size: int) -> list[Batch]:
        texts = [(row["sentence"], f"This example is {each}.") for row in rows for each in names]
        return batched(tokenizer, texts, size)

    def accuracy(found: list[Tensor], rows: list[Any]) -> float:
        picked = torch.cat(found)[:, entails].view(-1, len(names)).argmax(1)
        return 100 * (picked == torch.tensor([row["label"] for row in rows])).float().mean().item()

    def speed_up(model: nn.Module, alone: bool, labelled: int = 0, **options: Any) -> None:
        """With `labelled`, its metric is the accuracy on so many sentences of the training data."""
        size = 1 if alone else 32
        if not labelled:
            pipeline = tf.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
            texts, call = [r["sentence"] for r in fitting], {"candidate_labels": names}
            call["batch_size"] = size
            bidroute.hf.speed_up(pipeline, texts, call_options=call, other_labels=[], **options)
            return
        given, rows = (
            longest_first(tokenizer, part, split, "sentence")
            for part in (fitting[:-labelled], fitting[-labelled:])
        )

        def metric(model: nn.Module) -> float:
            return accuracy([logits(model, batch) for batch in pairs(rows, 32)], rows)

        bidroute.speed_up(model, pairs(given, size), metric=metric, **options)

    def score(ours: list[Tensor], _: object) -> dict[str, float]:
        return {"accuracy": accuracy(ours, judged)}

    test = pairs(judged, 32)
    timed = {"batch 32": (logits, test)}
    return Task(model, pairs(fitting, 12), {"sentences": test}, logits, score, timed, speed_up)


def retrieval(name: str, data: str, split: str, samples: int, long: bool = False) -> Task:
    """`data` has the columns question and context. Each question looks for its paragraph."""
    from sentence_transformers import SentenceTransformer

    encoder, (fitting, judged) = SentenceTransformer(name).float(), load(data, split)

    def texts(rows: list[Any]) -> list[str]:
        return list(dict.fromkeys(row[key] for key in ("context", "question") for row in rows))

    order = sorted(texts(judged[:samples]), key=lambda text: -len(encoder.tokenizer.tokenize(text)))
    encoder.tokenizer.model_max_length = encoder.max_seq_length
    test, paragraphs = batched(encoder.tokenizer, order, 32), {row["context"] for row in judged}
    asked, right = (
        [order.index(r[key]) for r in judged[:samples]] for key in ("question", "context")
    )

    def embed(model: nn.Module, batch: Batch) -> Tensor:
        tokens = model(**batch)["last_hidden_state"]
        pooled = encoder[1]({"token_embeddings": tokens, "attention_mask": batch["attention_mask"]})
        return F.normalize(pooled["sentence_embedding"])

    def score(ours: list[Tensor], _: object) -> dict[str, float]:
        vectors = torch.cat(ours)
        cosines = vectors[asked] @ vectors.T
        own = cosines[range(len(asked)), right][:, None]
        ranks = (cosines[:, [text in paragraphs for text in order]] >= own).sum(1)
        return {"mean reciprocal rank": (1 / ranks).mean().item()}

    def speed_up(model: nn.Module, alone: bool, **options: Any) -> None:
        encoder[0].model, call = model, {"batch_size": 1 if alone else 8 if long else 32}
        given = list(dict.fromkeys(row["context"] for row in fitting)) if long else texts(fitting)
        bidroute.hf.speed_up(encoder, given, call_options=call, **options)

    timed = {"batch 32": (embed, test)}
    if long:
        contexts = [text for text in order if text in paragraphs]
        timed = {"batch 8": (embed, batched(encoder.tokenizer, contexts, 8))}
    parts = {"texts": test}, embed, score, timed, speed_up
    small = batched(encoder.tokenizer, texts(fitting)[::2] + texts(fitting)[1::2], 4)
    return Task(encoder[0].model, small, *parts, kind="embeddings", forward=embed)


def paragraphs(name: str, data: str, split: str, samples: int) -> Task:
    """`retrieval`, where only the paragraphs are fitted on and timed."""
    return retrieval(name, data, split, samples, long=True)


def answering(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has SQuAD's columns. The model marks the answer in its paragraph."""
    model = tf.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer, (fitting, judged) = tf.AutoTokenizer.from_pretrained(name), load(data, split)
    judged = longest_first(tokenizer, judged[:samples], split, "question", "context")
    pairs = [[(r["question"], r["context"]) for r in rows] for rows in (fitting, judged)]
    test = batched(tokenizer, pairs[1], 8)

    def answer(model: nn.Module, batch: Batch) -> list[str]:
        output, ids = model(**batch), batch["input_ids"]
        inside = (ids == tokenizer.sep_token_id).cumsum(1) == 1
        starts, ends = (output[f"{e}_logits"].where(inside, -1e4) for e in ("start", "end"))
        allowed = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu().tril(30)
        best = (starts[:, :, None] + ends[:, None]).where(allowed, -1e5).flatten(1).argmax(1)
        spans = (divmod(each, ids.shape[1]) for each in best.tolist())
        return [tokenizer.decode(row[a : b + 1]) for row, (a, b) in zip(ids, spans, strict=True)]

    def score(ours: list[list[str]], _: object) -> dict[str, float]:
        return f1([each for batch in ours for each in batch], judged[:samples])

    def speed_up(model: nn.Module, alone: bool, **options: Any) -> None:
        call = {"batch_size": 1 if alone else 8}
        bidroute.hf.speed_up(model, pairs[0], processor=tokenizer, call_options=call, **options)

    small, timed = batched(tokenizer, pairs[0], 2), {"batch 8": (answer, test)}
    return Task(model, small, {"questions": test}, answer, score, timed, speed_up)


def writing(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has SQuAD's columns. An encoder-decoder writes the answer."""
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer, (fitting, judged) = tf.AutoTokenizer.from_pretrained(name), load(data, split)
    prompts = [
        [f"Question: {row['question']}\nContext: {row['context']}\nAnswer:" for row in rows]
        for rows in (fitting, judged[:samples])
    ]
    test, length = batched(tokenizer, prompts[1], 8), {"max_new_tokens": 20}

    def write(model: nn.Module, batch: Batch) -> list[str]:
        return tokenizer.batch_decode(model.generate(**batch, **length), skip_special_tokens=True)

    def score(ours: list[list[str]], _: object) -> dict[str, float]:
        return f1([each for batch in ours for each in batch], judged[:samples])

    def speed_up(model: nn.Module, alone: bool, **options: Any) -> None:
        call = {"batch_size": 1 if alone else 8, **length}
        bidroute.hf.speed_up(model, prompts[0], processor=tokenizer, call_options=call, **options)

    return Task(model, [], {"questions": test}, write, score, {"batch 8": (write, test)}, speed_up)


def language(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the column text. A sample is a window of 256 tokens."""
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    tokenizer = tf.AutoTokenizer.from_pretrained(name)

    def windows(rows: list[Any], count: int) -> list[Batch]:
        ids = tokenizer("".join(row["text"] for row in rows), verbose=False).input_ids
        every = torch.tensor(ids).unfold(0, 256, 256)
        return [{"input_ids": w[None]} for w in every[:: max(len(every) // count, 1)][:count]]

    fitting, judged = load(data, split)
    test = windows(judged, samples)

    def surprise(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(logits(model, batch)[0, :-1], batch["input_ids"][0, 1:])

    def score(ours: list[Tensor], _: object) -> dict[str, float]:
        perplexity = torch.stack(ours).mean().exp().item()
        return {"1 ÷ perplexity": 1 / perplexity, "perplexity": perplexity}

    def speed_up(model: nn.Module, _alone: bool, **options: Any) -> None:
        bidroute.speed_up(model, windows(fitting, 300), **options)

    timed = {"256 tokens": (logits, test)}
    return Task(model, windows(fitting, 100), {"text": test}, surprise, score, timed, speed_up)


TEXT_TASKS = {
    each.__name__: each
    for each in (sentiment, zero_shot, retrieval, paragraphs, answering, writing, language)
}
