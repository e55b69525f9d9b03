"""A sped-up text classifier on inputs unlike its samples: another domain, length or set of labels.

python benchmarks/unusual.py --model CLASSIFIER --data SST2 --other WIKITEXT
python benchmarks/unusual.py --model NLI_MODEL --data SST2 --other WIKITEXT --zero_shot true
"""

import copy
import re
from itertools import batched
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers as tf
from jsonargparse import auto_cli
from text_tasks import load
from timing import hardware, table

import bidroute
import bidroute.hf
from bidroute.routes.tokens.layer import TokenAuction

LABELS = {"candidate_labels": ["positive", "negative"]}
NEW_LABELS = {"candidate_labels": ["funny", "boring", "touching", "confusing", "violent"]}


def without_factors(model: Any) -> Any:
    """A copy that finds every sample usual."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, TokenAuction):
            layer.novelty.reset_parameters()
    return model


def main(
    model: str,
    data: str,
    other: str,
    zero_shot: bool = False,
    samples: int = 400,
    compute: float | None = None,
    options: dict[str, Any] | None = None,
    out: Path = Path("runs/unusual"),
) -> None:
    """Print the compute that each kind of input gets, and the share of its answers that change.

    Args:
        data: It has the columns sentence and label.
        other: Another domain. It has the column text.
        compute: A budget, if not the one that `speed_up` chose.
        options: For `speed_up`, which is skipped if `out` holds a model.
    """
    torch.manual_seed(0)
    print(hardware())
    fitting, judged = ([row["sentence"] for row in rows] for rows in load(data, "test"))
    task, call = ("zero-shot-classification", LABELS) if zero_shot else ("text-classification", {})
    pipeline = tf.pipeline(task, model, batch_size=16)
    stock = copy.deepcopy(pipeline.model)
    if not (out / "model").exists():
        whole = [each for each in fitting if re.fullmatch(r"(\S+ ){10,}[.!?] ?", each)]
        bidroute.hf.speed_up(pipeline, whole[:3000], call_options=call, **options or {})
        pipeline.model.save_pretrained(out / "model")
    ours = bidroute.hf.from_pretrained(out / "model")
    if compute is not None:
        bidroute.set_compute(ours, compute)

    prose = " ".join(next(iter(datasets.load_dataset(other).values()))["text"]).split(" . ")
    foreign = [f"{each} ." for each in prose if 10 < len(each.split()) < 40][:samples]
    long = [" ".join(some) for some in batched(judged, 8, strict=False)]
    cases = {"like the samples": (judged[:samples], call)}
    if zero_shot:
        cases["five other labels"] = judged[:samples], NEW_LABELS
    else:
        cases |= {"another domain": (foreign, call), "8 times as long": (long, call)}

    def answers(model: Any, texts: list[str], call: dict[str, Any]) -> list[str]:
        pipeline.model = model
        return [r["labels"][0] if zero_shot else r["label"] for r in pipeline(texts, **call)]

    rows, models = [], {"ours": ours, "without the factors": without_factors(ours)}
    for title, case in cases.items():
        expected = answers(stock, *case)
        for name, each in list(models.items())[: 1 if zero_shot else 2]:
            with bidroute.track(each) as usage:
                found = answers(each, *case)
            changed = 100 * sum(map(str.__ne__, found, expected, strict=True)) / len(found)
            figures = {"compute": usage.compute, "answers changed, %": changed}
            rows.append({"inputs": title, "model": name, "count": len(found), **figures})
    print(table(rows))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
