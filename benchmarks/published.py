"""Compare the dial of a published MoE language model with lowering its k, in perplexity.

python benchmarks/published.py --model ibm-granite/granite-3.1-1b-a400m-instruct --experts [6,4]
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import datasets
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from timing import hardware, table
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import bidroute.hf
from bidroute._utils.wrappers import wrap_forward
from bidroute.experts.int8 import on_the_interface
from bidroute.routes.gates.interface import run_winners

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from hardware import DEVICE, DTYPE


@contextmanager
def lower_k(model: nn.Module, k: int, spare_first: bool) -> Iterator[None]:
    """Run the k experts of most weight, for batches of one window, at their best scale.

    That is the square root of full renormalisation, where the router normalises.
    """
    power = 0.5 if getattr(model.config, "norm_topk_prob", True) else 0

    def around(
        experts: nn.Module, forward: Callable[..., Tensor], x: Tensor, index: Tensor, gate: Tensor
    ) -> Tensor:
        won = gate.argsort(dim=-1, descending=True, stable=True).argsort(-1) < k
        won[0] |= spare_first
        kept = gate.float() * won
        kept *= (gate.float().sum(-1, True) / kept.sum(-1, True)) ** power
        return run_winners(experts, forward, x, index, kept.to(gate.dtype), won)

    with ExitStack() as undo:
        for experts in filter(on_the_interface, model.modules()):
            wrap_forward(experts, partial(around, experts), undo)
        yield


def windows(text: list[str], tokenizer: AutoTokenizer, count: int, length: int) -> list[Tensor]:
    """`count` batches of one window each, spread evenly over the text."""
    tokens = torch.tensor(tokenizer("\n".join(text), verbose=False)["input_ids"], device=DEVICE)
    starts = torch.linspace(0, len(tokens) - length, count).long()
    return [tokens[None, start : start + length] for start in starts]


@torch.no_grad()
def perplexity(model: nn.Module, batches: list[Tensor]) -> float:
    losses = [F.cross_entropy(model(b).logits[0, :-1].float(), b[0, 1:]) for b in batches]
    return torch.stack(losses).mean().exp().item()


def main(
    model: str,
    data: str = "Salesforce/wikitext",
    subset: str | None = "wikitext-2-v1",
    experts: tuple[int, ...] = (6, 4),
    length: int = 512,
    fit_windows: int = 8,
    test_windows: int = 12,
    dtype: str = str(DTYPE).removeprefix("torch."),
) -> list[dict[str, str]]:
    """Print a row for each way to run fewer experts.

    Args:
        model: A hub id or a folder.
        data: A hub id or a folder, with the splits validation and test and the column text.
        subset: The data's configuration on the hub.
        experts: The mean numbers of experts a token to try.
        length: Tokens in a window.
        fit_windows: Windows of the validation split to fit and calibrate on.
        test_windows: Windows of the test split to measure on.
        dtype: Of the model's weights. By default bfloat16, where the hardware has it.
    """
    torch.manual_seed(0)
    splits = datasets.load_dataset(data, None if Path(data).exists() else subset)
    cut = partial(windows, tokenizer=AutoTokenizer.from_pretrained(model), length=length)
    fit = cut(splits["validation"]["text"], count=fit_windows)
    test = cut(splits["test"]["text"], count=test_windows)
    lm = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)
    count = len(next(filter(on_the_interface, lm.modules())).down_proj)
    stock, rows = perplexity(lm, test), []

    def report(method: str, spent: float, found: float) -> None:
        figures = {"experts": spent, "perplexity": found, "rise": found - stock}
        rows.append({"method": method} | {name: f"{x:.2f}" for name, x in figures.items()})
        print(rows[-1], flush=True)

    def report_dial(method: str) -> None:
        for k in experts:
            with bidroute.budget(lm, k / count), bidroute.track(lm) as usage:
                found = perplexity(lm, test)
            report(method, usage.compute * count, found)

    for k in experts:
        for method, spare in {"lower k": False, "lower k, first token spared": True}.items():
            with lower_k(lm, k, spare):
                report(method, k, perplexity(lm, test))
    bidroute.hf.swap_experts(lm)
    bidroute.calibrate(lm, fit[:1])
    report_dial("calibrate")
    bidroute.hf.fit_gates(lm, fit, target_compute=min(experts) / count, max_batches=len(fit))
    report_dial("fit_gates")
    print(f"{hardware()}\nStock perplexity {stock:.2f}\n{table(rows)}")
    return rows


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
