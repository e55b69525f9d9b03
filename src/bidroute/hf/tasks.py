"""Loads a model as what takes its raw samples: a pipeline, or a class of sentence-transformers."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from bidroute.hf.loader import quiet, restore

EMBEDDINGS, RERANKING, PLAIN = "embeddings", "reranking", "model"
_NOTES = "bidroute.json"
_CLASSES = {EMBEDDINGS: "SentenceTransformer", RERANKING: "CrossEncoder"}
_INPUTS = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}
# By a model's input and the end of its class's name.
_PIPELINES = {
    ("text", "ForSequenceClassification"): "text-classification",
    ("text", "ForTokenClassification"): "token-classification",
    ("text", "ForMaskedLM"): "fill-mask",
    ("text", "ForCausalLM"): "text-generation",
    ("text", "LMHeadModel"): "text-generation",
    ("text", "Model"): EMBEDDINGS,
    ("image", "ForImageClassification"): "image-classification",
    ("audio", "Classification"): "audio-classification",
    ("audio", "ForCTC"): "automatic-speech-recognition",
    ("audio", "ForConditionalGeneration"): "automatic-speech-recognition",
}


def load(folder: str | Path, *, device: Any = None) -> Any:
    """Load what the command `bidroute speed-up` wrote, at its fast setting.

    It returns the pipeline, `SentenceTransformer` or `CrossEncoder` that was sped up. For a task
    that has none of those, it returns the transformers model, whose processor is in the folder.

    Args:
        folder: The command's `--output`, or its name on the hub.
        device: Where to put the model. By default, on an accelerator if there is one.
    """
    task = noted(folder)["task"]
    with quiet():
        return restore(build(str(folder), task, device), folder)


def build(name: str, task: str, device: Any = None) -> Any:
    """The stock model for a `task`, in float32, from which every runtime can start."""
    device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    if task in _CLASSES:
        kind = getattr(import_module("sentence_transformers"), _CLASSES[task])
        return kind(name, device=str(device), model_kwargs={"dtype": torch.float32})
    if task == PLAIN:
        return _class_of(name).from_pretrained(name, dtype=torch.float32).to(device)
    if task not in (tasks := transformers.pipelines.get_supported_tasks()):
        raise ValueError(f"The task {task!r} is none of {[*_CLASSES, PLAIN, *tasks]}.")
    x = transformers.pipeline(task, name, device=device, dtype=torch.float32)  # type: ignore[call-overload]
    if task == "text-generation":  # A batch of prompts must end together.
        x.tokenizer.padding_side = "left"
        x.tokenizer.pad_token = x.tokenizer.pad_token or x.tokenizer.eos_token
    return x


def task_of(name: str, zero_shot: bool = False) -> str:
    """What the model of this name or folder is for."""
    config, given = transformers.AutoConfig.from_pretrained(name), input_of(name, "")
    architecture = _class_of(name).__name__
    if zero_shot:
        return (
            "zero-shot-classification" if given == "text" else f"zero-shot-{given}-classification"
        )
    if file := _file(name, "config_sentence_transformers.json"):
        kind = json.loads(Path(file).read_text("utf-8")).get("model_type", _CLASSES[EMBEDDINGS])
        return next((task for task, own in _CLASSES.items() if own == kind), PLAIN)
    if _file(name, "modules.json"):
        return EMBEDDINGS
    fitting = (
        task for (of, end), task in _PIPELINES.items() if of == given and architecture.endswith(end)
    )
    task = next(fitting, PLAIN)
    ranks = task == "text-classification" and config.num_labels == 1
    return RERANKING if ranks and config.problem_type is None else task


def input_of(name: str, task: str) -> str:
    """What a sample is: "text", "image" or "audio"."""
    named = (kind for kind in ("image", "audio") if kind in task)
    return next(named, _INPUTS.get(_class_of(name).main_input_name, "text"))


def note(folder: Path, task: str, **more: Any) -> None:
    """Write what `load` needs, and any `more` that JSON can hold."""
    (folder / _NOTES).write_text(json.dumps({"task": task, **more}, indent=2), "utf-8")


def noted(folder: str | Path) -> dict[str, Any]:
    """The inverse of `note`."""
    if (file := _file(str(folder), _NOTES)) is None:
        raise ValueError(
            f"{folder} has no {_NOTES}, so bidroute speed-up didn't write it. For a model that you "
            "saved yourself, use bidroute.hf.from_pretrained or bidroute.hf.restore."
        )
    notes: dict[str, Any] = json.loads(Path(file).read_text("utf-8"))
    return notes


def _file(name: str, file: str) -> str | None:
    """A file of a folder or of a model on the hub, if it has one."""
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file)).is_file() else None
    try:
        return hf_hub_download(name, file)
    except EntryNotFoundError:
        return None


def _class_of(name: str) -> Any:
    (architecture, *_) = transformers.AutoConfig.from_pretrained(name).architectures or [""]
    if not (kind := getattr(transformers, architecture, None)):
        raise ValueError(
            f"The config of {name} names no class of transformers. Load the model yourself, and "
            "call bidroute.speed_up."
        )
    return kind
