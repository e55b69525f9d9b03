"""Time whole models on our kernels: a published MoE model, or a dense one that is converted.

python benchmarks/models.py published ibm-granite/granite-3.1-1b-a400m-instruct wiki.txt
python benchmarks/models.py converted HuggingFaceTB/SmolLM2-135M-Instruct wiki.txt 0.5
"""

import copy
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from conversion import on_our_kernels, pretrained_tasks, speeds
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torch import Tensor

import bidroute
import bidroute.hf

# Decoding starts after a prompt of this many tokens.
PROMPT = 16


@torch.inference_mode()
def published(
    name: str, text: Path, dtype: str = "float32", prefill: int = 256, seconds: float = 10
) -> None:
    """Time one of transformers' MoE models on our experts and on each of its own.

    Args:
        text: A file to take the tokens from.
        prefill: The tokens in one pass of prefill.
        seconds: The least time to spend on each row.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(
        text.read_text("utf-8")[:100_000], return_tensors="pt", verbose=False
    ).input_ids

    def run(experts: str, cache: transformers.Cache | None, ids: Tensor) -> Any:
        model.config._experts_implementation = experts  # The public setter is too slow to time.
        return model(ids, past_key_values=cache, logits_to_keep=1)

    def row(case: str, length: int, caches: dict[str, Any]) -> dict[str, Any]:
        calls = {experts: partial(run, experts, cache) for experts, cache in caches.items()}
        stream = (ids for ids in cycle(tokens.unfold(1, length, length).unbind(1)) for _ in calls)
        times = interleaved(calls, partial(next, stream), seconds=seconds, warm_up=1)
        peer = min(ms for experts, ms in times.items() if experts != "bidroute")
        return {"case": case, **times, "fastest other ÷ ours": peer / times["bidroute"]}

    model.set_experts_implementation("bidroute")
    names = "bidroute", "eager", "grouped_mm", "batched_mm"
    prompted = {experts: run(experts, None, tokens[:, :PROMPT]) for experts in names}
    logits = torch.cat([output.logits[0].float() for output in prompted.values()])
    if (logits - logits[0]).norm(dim=1).max() > (1e-3 if dtype == "float32" else 0.2) * logits[
        0
    ].norm():
        raise RuntimeError("The implementations of the experts disagree")
    rows = [
        # batched_mm copies an expert's weights for every winner, which prefill has no room for.
        row(f"prefill of {prefill} tokens", prefill, dict.fromkeys(names[:3])),
        row("decoding one token", 1, {n: output.past_key_values for n, output in prompted.items()}),
    ]
    print(f"{hardware()}, {dtype}. Times are ms.\n\n{table(rows)}")


def converted(
    name: str, data: str, compute: float, steps: int = 10, out: Path = Path("runs/models")
) -> None:
    """Time a converted model beside the dense one, stock and with oneDNN in its MLPs.

    Args:
        steps: Of fitting. A few do for timing, though not for quality.
        out: Where the converted model is kept for the next run.
    """
    torch.manual_seed(0)
    task, folder = pretrained_tasks.load(name, data), out / f"{Path(name).name}-{compute}-{steps}"
    test = task.read(data, "test", 16 if task.measure == "perplexity" else 320)[0]
    if not folder.exists():
        options = {"steps": steps, "loss": task.loss, "forward": task.imitated}
        bidroute.convert(
            copy.deepcopy(task.model), test, target_compute=compute, **options
        ).save_pretrained(folder)
    ours = bidroute.hf.from_pretrained(folder)
    with bidroute.track(ours) as usage:
        task.outputs(ours, test[:4])
    rivals = {"stock": task.model, "same kernels": on_our_kernels(task.model, ours), "ours": ours}
    print(f"{hardware()}, compute {usage.compute:.2f}. Times are ms.\n")
    print(table(speeds(task, rivals, test)))


if __name__ == "__main__":
    auto_cli([published, converted])
