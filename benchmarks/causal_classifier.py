"""Fine-tune a language model on SST-2, to have a causal classifier for routing.py.

python benchmarks/causal_classifier.py --data FOLDER --out runs/causal
python benchmarks/routing.py --task sentiment --model runs/causal --data FOLDER
"""

from pathlib import Path

import torch
import transformers as tf
from jsonargparse import auto_cli
from text_tasks import batched, load, longest_first, sentences

BATCH = 16


def main(
    data: str,
    model: str = "distilbert/distilgpt2",
    samples: int = 3000,
    out: Path = Path("runs/causal"),
) -> None:
    """Train for one epoch, on the last sentences. routing.py gives `speed_up` the first.

    Args:
        data: As for the task sentiment.
        model: A causal language model's name on the hub, or a folder.
        samples: How many sentences to train on.
        out: The folder for the classifier and its tokenizer.
    """
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=2, pad_token_id=tokenizer.pad_token_id, use_cache=False
    ).train()
    classifier.get_input_embeddings().requires_grad_(False)
    rows = sentences(load(data, "test")[0])[-samples:]
    rows = longest_first(tokenizer, rows, "train", "sentence")
    batches = batched(tokenizer, [row["sentence"] for row in rows], BATCH)
    labels = torch.tensor([row["label"] for row in rows]).split(BATCH)
    optimizer = torch.optim.AdamW(classifier.parameters(), 1e-4, fused=True)
    schedule = tf.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for index in torch.randperm(len(batches)):
        classifier(**batches[index], labels=labels[index]).loss.backward()
        torch.nn.utils.clip_grad_norm_(classifier.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    classifier.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
