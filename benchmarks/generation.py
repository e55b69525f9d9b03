"""Race a published MoE language model against llama.cpp: quality, time and memory.

    python benchmarks/generation.py --data WIKITEXT

`llama_rival.py` says how to build llama.cpp. What takes long is kept in --out.
"""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import datasets
import psutil
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from published import windows
from timing import hardware, interleaved, table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import bidroute
import bidroute.hf

type Part = Literal["quality", "speed", "memory"]

LLAMA = "llama.cpp"
WINDOW, PREFILL, NEW_TOKENS = 512, 256, 32


class Transformers:
    """A model of transformers, with the methods of `llama_rival.Llama`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.model, self.options, self._cache = model, options, None

    def crop(self, length: int) -> None:
        if length:
            self._cache.crop(length - self._cache.get_seq_length())
        else:
            self._cache = None

    def __call__(self, tokens: list[int], kept: int = 1) -> Tensor:
        output = self.model(torch.tensor([tokens]), cache=self._cache, logits_to_keep=kept)
        self._cache = output.cache
        return output.logits[0]


def build(name: str, model: str, out: Path, samples: list[Tensor]) -> Any:
    """The rival of this name."""
    load = partial(AutoModelForCausalLM.from_pretrained, model)
    if name == LLAMA:
        import llama_rival

        if not (path := out / "q8_0.gguf").exists():
            llama_rival.write(load(), path)
        return llama_rival.Llama(path, 2 * WINDOW)
    if name == "speed_up":
        if not (path := out / "speed_up").exists():
            start = time.perf_counter()
            bidroute.speed_up(load(dtype=torch.float32), samples).save_pretrained(path)
            print(f"speed_up took {time.perf_counter() - start:.0f} s")
        return Transformers(bidroute.hf.from_pretrained(path))
    lm, options = load(dtype=torch.float32 if "float32" in name else "auto"), {}
    for step in name.split(", "):
        match step.split():
            case ["float32"]:
                pass
            case ["kernel"]:
                lm.set_experts_implementation("bidroute")
            case ["int8", "experts"]:
                bidroute.quantize_experts(lm)
            case ["torch-int8"]:
                bidroute.set_runtime(lm, step)
            case [count, "experts"]:
                bidroute.calibrate(bidroute.hf.swap_experts(lm), samples[:1])
                bidroute.set_compute(lm, float(count) / lm.config.num_local_experts)
            case ["static", "cache"]:
                options = {"cache_implementation": "static", "disable_compile": True}
            case ["compiled"]:
                lm.forward = torch.compile(lm.forward, dynamic=True)
            case _:
                raise ValueError(f"{step!r} is no step that builds a rival")
    return Transformers(lm, **options)


def perplexity(rival: Any, test: list[list[int]]) -> float:
    losses = []
    for tokens in test:
        rival.crop(0)
        logits = rival(tokens, len(tokens))[:-1].float()
        losses.append(F.cross_entropy(logits, torch.tensor(tokens[1:])))
    return torch.stack(losses).mean().exp().item()


def prefill(rival: Any, tokens: list[int]) -> None:
    rival.crop(0)
    rival(tokens[:PREFILL])


def decode(rival: Any, context: int, tokens: list[int]) -> None:
    rival.crop(context)
    for token in tokens[context : context + NEW_TOKENS]:
        rival([token])


def generate(rival: Any, tokens: list[int]) -> None:
    """Write greedily after one token, as a user would."""
    if isinstance(rival, Transformers):
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        ids = torch.tensor([tokens[:1]])
        rival.model.generate(ids, attention_mask=torch.ones_like(ids), **counts, **rival.options)
        return
    rival.crop(0)
    token = tokens[0]
    for _ in range(NEW_TOKENS):
        token = int(rival([token]).numpy().argmax())


def times(rivals: dict[str, Any], test: list[list[int]], seconds: float) -> dict[str, Any]:
    """For each kind of work, each rival's milliseconds: for a prefill, or else for a token."""

    def race(work: Callable[..., None], *args: Any, count: int = NEW_TOKENS) -> dict[str, float]:
        calls = {name: partial(work, rival, *args) for name, rival in rivals.items()}
        draw = partial(next, (tokens for tokens in cycle(test) for _ in calls))
        found = interleaved(calls, draw, seconds=seconds, warm_up=1)
        return {name: ms / count for name, ms in found.items()}

    found = {f"prefill of {PREFILL}": race(prefill, count=1)}
    for context in PREFILL, 16:
        found[f"a token after {context}"] = race(decode, context)
    return found | {"a token of generate": race(generate)}


@torch.no_grad()
def megabytes(make: Callable[[], Any], tokens: list[int]) -> dict[str, float]:
    """What a new process holds once the rival has run, beyond what its imports took."""
    before = psutil.Process().memory_info()
    rival = make()
    prefill(rival, tokens)
    decode(rival, PREFILL, tokens)
    after = psutil.Process().memory_info()
    mapped = (after.shared - before.shared) / 1e6
    return {"own MB": (after.rss - before.rss) / 1e6 - mapped, "mapped MB": mapped}


def main(
    data: str,
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    rivals: tuple[str, ...] = (LLAMA, "speed_up", "torch-int8", "int8 experts"),
    parts: tuple[Part, ...] = ("quality", "speed", "memory"),
    out: Path = Path("runs/generation"),
    test_windows: int = 12,
    seconds: float = 15,
) -> None:
    """Print a row for each rival.

    Args:
        data: A hub id or a folder, with the splits validation and test and the column text.
        rivals: "llama.cpp", "speed_up", or steps joined by ", ": "float32", "kernel",
            "int8 experts", "torch-int8", "7 experts" on average, "static cache" and "compiled".
        test_windows: Of 512 tokens from the test split, for perplexity.
        seconds: The least time to spend on each kind of work.
    """
    torch.manual_seed(0)
    out.mkdir(parents=True, exist_ok=True)
    splits = datasets.load_dataset(data)
    cut = partial(windows, tokenizer=AutoTokenizer.from_pretrained(model))
    samples = cut(splits["validation"]["text"], count=48, length=PREFILL)
    test = [
        each[0].tolist() for each in cut(splits["test"]["text"], count=test_windows, length=WINDOW)
    ]
    makers = {name: partial(build, name, model, out, samples) for name in rivals}
    rows: dict[str, dict[str, Any]] = {name: {"": name} for name in rivals}
    built = {name: make() for name, make in makers.items()} if {*parts} - {"memory"} else {}
    with torch.no_grad():
        for name, rival in built.items() if "quality" in parts else ():
            rows[name]["perplexity"] = f"{perplexity(rival, test):.3f}"
        for work, found in times(built, test, seconds).items() if "speed" in parts else ():
            for name, ms in found.items():
                rows[name][f"{work}, ms"] = ms
    built.clear()
    for name, make in makers.items() if "memory" in parts else ():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            rows[name] |= pool.submit(megabytes, make, test[0]).result()
    print(f"{hardware()}\n\n{table(list(rows.values()))}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
