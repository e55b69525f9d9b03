"""What the two commands do."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import bidroute
import bidroute.hf
from bidroute import Comparison
from bidroute._utils.progress import say
from bidroute.hf.tasks import PLAIN, RERANKING, build, input_of, note, noted, task_of
from bidroute_cli import samples
from bidroute_cli.card import PLOT, card
from bidroute_cli.folder import REPORT
from bidroute_cli.tables import Columns


class Use(NamedTuple):
    """How the model will be called."""

    task: str | None
    labels: list[str]
    batch_size: int
    max_new_tokens: int


def speed_up(
    model: str,
    data: str,
    columns: Columns,
    use: Use,
    max_loss: float,
    time_limit: float,
    folder: Path,
    output: Path,
) -> Comparison:
    """Fill `folder`, which will become `output`, unless the model stays as it is."""
    task = use.task or task_of(model, zero_shot=bool(use.labels))
    if task.startswith("zero-shot") != bool(use.labels):
        raise ValueError(
            f"The task is {task}. Zero-shot tasks need --label, and no other takes it."
        )
    use = use._replace(task=task)
    given = _samples(model, data, columns, use)
    x = build(model, task)
    how = _how(x, model, use)
    bidroute.hf.speed_up(x, given, max_loss, time_limit=time_limit, **how)
    report = bidroute.report(x)
    if report.chosen is report.rows[0]:
        return report

    for part in filter(None, (x, how["processor"])):
        part.save_pretrained(str(folder))
    note(folder, task, use=use._asdict(), max_loss=max_loss)
    (folder / REPORT).write_text(json.dumps(report.to_dict(), indent=2), "utf-8")
    report.plot().savefig(folder / PLOT)
    what = f"a {type(x).__name__}"
    text = card(model, output.resolve().name, what, report, max_loss, use.batch_size)
    (folder / "README.md").write_text(text, "utf-8")
    for weights in folder.rglob("*.safetensors"):  # Only their owner could read them.
        shutil.copymode(folder / REPORT, weights)
    say(f"To use the saved model: bidroute.hf.load({str(output)!r})", insist=True)
    return report


def compare(folder: Path, data: str, columns: Columns) -> tuple[Comparison, bool]:
    """The table for the saved setting, and whether that stays within its limit."""
    notes = noted(folder)
    use = Use(**notes["use"])
    given = _samples(str(folder), data, columns, use)
    x = bidroute.hf.load(folder)
    chosen = bidroute.report(x).chosen
    assert chosen is not None
    budgets = [chosen.compute] if chosen.routes and chosen.compute is not None else None
    table = bidroute.hf.compare(x, given, budgets, **_how(x, str(folder), use))
    if not (good := table.rows[-1].loss <= notes["max_loss"]):
        say(f"On these samples it loses more than {notes['max_loss']:.2%}.", insist=True)
    return table, good


def _samples(model: str, data: str, columns: Columns, use: Use) -> list[Any]:
    kind, rate = input_of(model, str(use.task)), 16000
    if kind == "audio":
        rate = transformers.AutoFeatureExtractor.from_pretrained(model).sampling_rate
    given = samples.read(data, "pair" if use.task == RERANKING else kind, columns, rate)
    if not given:
        raise ValueError(f"{data} has no samples. It needs a few hundred.")
    say(f"Task: {use.task}. {len(given)} samples, the first being {samples.describe(given[0])}")
    if not isinstance(given[0], tuple) or use.task in (RERANKING, PLAIN):
        return given
    if use.task != "text-classification":
        raise ValueError(f"The task {use.task} takes no pairs. Name one column.")
    return [{"text": first, "text_pair": second} for first, second in given]


def _how(x: Any, model: str, use: Use) -> dict[str, Any]:
    """The keywords of `bidroute.hf.speed_up` for this use."""
    options: dict[str, Any] = {"batch_size": use.batch_size}
    if use.labels:
        options["candidate_labels"] = use.labels
    if use.task == "text-generation" or (use.task == PLAIN and x.can_generate()):
        options["max_new_tokens"] = use.max_new_tokens
    if use.task in ("text-classification", "text-generation"):
        options["truncation"] = True
    processor = transformers.AutoProcessor.from_pretrained(model) if use.task == PLAIN else None
    return {"processor": processor, "call_options": options}
