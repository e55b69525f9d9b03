"""The time to a language model's first token, and the quality of the text after it."""

from typing import Any

import datasets
import torch
import torch.nn.functional as F
import transformers as tf
from tasks import Batch, Task, halves
from text_tasks import load
from torch import Tensor, nn

import bidroute

PROMPT, FOLLOWING = 512, 32  # tokens


def first_token(model: nn.Module, batch: Batch) -> Any:
    """The first step of `generate`. A lone token needs no cache."""
    prompt = {name: t for name, t in batch.items() if name != "following"}
    return model(**prompt, logits_to_keep=1, use_cache=batch["following"].shape[1] > 1)


def continued(model: nn.Module, batch: Batch) -> Batch:
    """The logits for each token that follows the prompt."""
    first = first_token(model, batch)
    if batch["following"].shape[1] == 1:
        return {"logits": first.logits[:, 0]}
    rest = model(input_ids=batch["following"][:, :-1], cache=first.cache)
    return {"logits": torch.cat([first.logits, rest.logits], 1)}


def task(model: nn.Module, fitting: list[Batch], test: list[Batch]) -> Task:
    def answer(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        logs = continued(model, batch)["logits"].flatten(0, -2).log_softmax(-1)
        return F.nll_loss(logs, batch["following"][0], reduction="none"), logs.half()

    def score(ours: list[Any], stock: list[Any]) -> dict[str, float]:
        (surprises, q), (_, p) = (
            [torch.cat(each).float() for each in zip(*side, strict=True)] for side in (ours, stock)
        )
        kl = (p.exp() * (p - q)).sum(1).mean().item()
        same = (p.argmax(1) == q.argmax(1)).float().mean().item()
        return {"1 ÷ perplexity": surprises.mean().neg().exp().item(), "KL": kl, "same best": same}

    def speed_up(model: nn.Module, _alone: bool, **options: Any) -> None:
        kind = "classes" if test[0]["following"].shape[1] == 1 else "text"
        calls = {"forward": continued, "serve": first_token, "kind": kind}
        bidroute.speed_up(model, fitting, **calls, **options)

    timed = {"first token": (first_token, test)}
    return Task(model, fitting, {"text": test}, answer, score, timed, speed_up, forward=continued)


def prompts(name: str, data: str, split: str, samples: int, following: int = FOLLOWING) -> Task:
    """`data` has the column text. A sample is 512 tokens, and the 32 that really follow."""
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = tf.AutoTokenizer.from_pretrained(name)

    def windows(rows: list[Any], count: int) -> list[Batch]:
        ids = tokenizer("".join(row["text"] for row in rows), verbose=False).input_ids
        every = torch.tensor(ids).unfold(0, PROMPT + following, PROMPT + following)
        some = every[:: max(len(every) // count, 1)][:count, None]
        return [{"input_ids": w[:, :PROMPT], "following": w[:, PROMPT:]} for w in some]

    fitting, judged = load(data, split)
    return task(model, windows(fitting, 100), windows(judged, samples))


def next_token(name: str, data: str, split: str, samples: int) -> Task:
    """`prompts`, where only the choice of the first token counts, as in a classifier."""
    return prompts(name, data, split, samples, following=1)


def captions(name: str, data: str, split: str, samples: int) -> Task:
    """`data` has the column image. Each is one tile, and the stock model's words follow it."""
    model = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this photograph."}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def described(row: Any) -> Batch:
        batch = dict(processor(text=text, images=row["image"].convert("RGB"), return_tensors="pt"))
        del batch["attention_mask"]
        ids = model.generate(**batch, max_new_tokens=FOLLOWING // 2, do_sample=False)
        return batch | {"following": ids[:, batch["input_ids"].shape[1] :]}

    fitting, judged = halves({k: list(v) for k, v in datasets.load_dataset(data).items()}, split)
    return task(model, *([*map(described, rows)] for rows in (fitting[:36], judged[:samples])))


PROMPT_TASKS = {each.__name__: each for each in (prompts, next_token, captions)}
