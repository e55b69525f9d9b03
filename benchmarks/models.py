"""Time a published MoE model on our kernels.

python benchmarks/models.py published ibm-granite/granite-3.1-1b-a400m-instruct wiki.txt
python benchmarks/models.py int8_quality ibm-granite/granite-3.1-1b-a400m-instruct wiki.txt
"""

import copy
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from jsonargparse import auto_cli
from published import DEVICE, perplexity, windows
from timing import hardware, interleaved, table
from torch import Tensor

import bidroute
import bidroute.hf
from bidroute._utils.probes import copy_sharing

# Decoding starts after a prompt of this many tokens.
PROMPT = 16
PEERS = "eager", "grouped_mm", "batched_mm"


@torch.inference_mode()
def published(
    name: str,
    text: Path,
    dtype: str = "float32",
    prefill: int = 256,
    seconds: float = 10,
    int8: bool = False,
) -> None:
    """Time one of transformers' MoE models on our experts and on each of its own.

    Args:
        text: A file to take the tokens from.
        prefill: The tokens in one pass of prefill, or 0 to time only decoding.
        seconds: The least time to spend on each row.
        int8: Whether to also time int8 experts, alone and under the gates of `swap_experts`.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(
        text.read_text("utf-8")[:100_000], return_tensors="pt", verbose=False
    ).input_ids

    quantized = {}
    if int8:
        quantized["int8"] = bidroute.quantize_experts(copy_sharing(model))
        quantized["int8 with gates"] = bidroute.hf.swap_experts(copy_sharing(quantized["int8"]))

    def run(experts: str, cache: transformers.Cache | None, ids: Tensor) -> Any:
        if experts in quantized:
            return quantized[experts](ids, cache=cache, logits_to_keep=1)
        model.config._experts_implementation = experts  # The public setter is too slow to time.
        return model(ids, cache=cache, logits_to_keep=1)

    def row(case: str, length: int, caches: dict[str, Any]) -> dict[str, Any]:
        calls = {experts: partial(run, experts, cache) for experts, cache in caches.items()}
        stream = (ids for ids in cycle(tokens.unfold(1, length, length).unbind(1)) for _ in calls)
        times = interleaved(calls, partial(next, stream), seconds=seconds, warm_up=1)
        peer = min(ms for experts, ms in times.items() if experts in PEERS)
        gains = {f"fastest other ÷ {n}": peer / ms for n, ms in times.items() if n not in PEERS}
        return {"case": case, **times, **gains}

    model.set_experts_implementation("bidroute")
    names = "bidroute", *quantized, *PEERS
    cache = run("bidroute", None, tokens[:, : PROMPT - 1]).cache
    prompted = {n: run(n, copy.deepcopy(cache), tokens[:, PROMPT - 1 : PROMPT]) for n in names}
    expected = prompted["eager"].logits.float()
    for experts, output in prompted.items():
        tolerance = 1e-3 if dtype == "float32" and experts not in quantized else 0.2
        if (output.logits - expected).norm() > tolerance * expected.norm():
            raise RuntimeError(f"The experts on {experts!r} disagree with transformers' own")
    rows = []
    if prefill:
        # batched_mm copies an expert's weights for every winner, which prefill has no room for.
        caches = dict.fromkeys(n for n in names if n != "batched_mm")
        rows.append(row(f"prefill of {prefill} tokens", prefill, caches))
    rows.append(row("decoding one token", 1, {n: o.cache for n, o in prompted.items()}))
    print(f"{hardware()}, {dtype}. Times are ms.\n\n{table(rows)}")


def int8_quality(name: str, text: Path, count: int = 10, length: int = 512) -> None:
    """Compare the perplexity of one of transformers' MoE models in float32 and with int8 experts.

    Args:
        text: A file to take the tokens from.
        count: Windows, spread evenly over the text.
        length: Tokens in a window.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    test = windows([text.read_text("utf-8")], tokenizer, count, length)

    def row(experts: str) -> dict[str, Any]:
        megabytes = sum(t.nbytes for t in chain(model.parameters(), model.buffers())) / 1e6
        return {"experts": experts, "perplexity": f"{perplexity(model, test):.3f}", "MB": megabytes}

    stock = row("float32")
    bidroute.quantize_experts(model)
    print(table([stock, row("int8")]))


if __name__ == "__main__":
    auto_cli([published, int8_quality])
