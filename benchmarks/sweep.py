"""Converts every architecture of transformers at a tiny size, and looks for silent differences.

python benchmarks/sweep.py [ARCHITECTURE ...] [--route tokens]

Each is converted on a batch with no padding. With none, and with padding on either side, it must
then give the stock model's outputs at compute 1. At a low budget, skipping padding must change no
answer, with a cache too. Saved, it must load as it was, and with the stock loader as the original.
"""

import argparse
import copy
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from tiny_models import ARCHITECTURES, LENGTH, Batch, build
from torch import Tensor, nn

import bidroute
from bidroute._utils.wrappers import arguments_of
from bidroute.layers import TokenAuction
from bidroute.routers import Auction
from bidroute.routes import NothingToConvert

LOW_BUDGET = 0.3
TOLERANCE = 1e-3


class Result(NamedTuple):
    outcome: str  # "same", "different", "refused" by convert with an error, or "not built"
    detail: str


def examine(architecture: str, **options: Any) -> Result:
    """Build an architecture, convert it with these `options`, and check the result."""
    torch.manual_seed(0)
    try:
        stock, batch = build(architecture)
    except Exception as error:
        return Result("not built", _line(error))
    model = copy.deepcopy(stock)
    options |= {"target_compute": 0.5, "steps": 2, "num_experts": 6}
    if options.get("route") == "tokens":
        options["target_compute"] = 0.7  # A prompt's last tokens stay, and these have only 12.
        if _fills_a_cache(stock, batch):
            batch = batch | {"use_cache": False}
        if "logits_to_keep" in arguments_of(stock.forward):
            batch = batch | {"logits_to_keep": 1}
    try:
        _convert(model, batch, options)
    except Exception as error:
        return Result("refused", _line(error))
    try:
        failed = [name for name, holds in _checks(stock, model, batch) if not holds]
    except Exception as error:
        return Result("different", _line(error))
    masks = [m.context.bound_mask for m in model.modules() if isinstance(m, bidroute.RoutedLayer)]
    sides = ", ".join(sorted({mask.side for mask in masks if mask})) or "no"
    if failed:
        return Result("different", ", ".join(failed))
    return Result("same", f"{len(masks)} layers skip {sides} padding")


@torch.no_grad()
def _fills_a_cache(model: nn.Module, batch: Batch) -> bool:
    return getattr(model(**batch), "cache", None) is not None


def _convert(model: nn.Module, batch: Batch, options: dict[str, Any]) -> None:
    """A causal model that returns every token is converted for its last, as its refusal advises."""
    try:
        bidroute.convert(model, [batch], **options)
    except NothingToConvert as error:
        if "picks the last token" not in str(error):
            raise
        bidroute.convert(model, [batch], forward=lambda m, b: m(**b)[0][:, -1], **options)


@torch.no_grad()
def _checks(stock: nn.Module, model: nn.Module, batch: Batch) -> Iterator[tuple[str, bool]]:
    batches = {"no padding": batch}
    for side in ("right", "left") if "attention_mask" in batch else ():
        if _runs(stock, padded := _padded(stock, batch, side)):
            batches[f"{side} padding"] = padded

    bidroute.set_compute(model, 1)
    for name, each in batches.items():
        yield f"compute 1 with {name}", _same(_answers(model, each), _answers(stock, each))

    # Two blocks whose tokens bid cannot go as low as experts.
    floors = (m.dial[0, 0].item() for m in model.modules() if isinstance(m, Auction))
    bidroute.set_compute(model, max(LOW_BUDGET, 1.2 * max(floors)))
    unmasked = bidroute.unbind_mask(copy.deepcopy(model))
    for name, each in batches.items():
        yield f"low budget with {name}", _same(_answers(model, each), _answers(unmasked, each))
    right = batches.get("right padding")
    if right and _runs(stock, _alone(right)[1]) and _fares_alike_alone(stock, right):
        yield "a sample alone", _fares_alike_alone(model, right)
    if (left := batches.get("left padding")) and _in_pieces(stock, left):
        yield "a prompt in pieces", _same(_in_pieces(model, left), _in_pieces(unmasked, left))

    if "logits_to_keep" in batch and _is_causal(model):
        every = batch | {"logits_to_keep": 0}
        yield "every position", _same(_answers(model, every), _answers(stock, every))

    last = batches.get("right padding", batch)
    with tempfile.TemporaryDirectory() as folder:
        if _reloads(stock, last, f"{folder}/stock"):
            model.save_pretrained(folder)
            routed, dense = bidroute.hf.from_pretrained(folder), type(stock).from_pretrained(folder)
            yield "our loader", _same(_answers(routed, last), _answers(model, last))
            yield "the stock loader", _same(_answers(dense, last), _answers(stock, last))


def _is_causal(model: nn.Module) -> bool:
    """Whether all its tokens that bid are in causal stacks."""
    return all(m.block.convention.causal for m in model.modules() if isinstance(m, TokenAuction))


def _padded(model: nn.Module, batch: Batch, side: str) -> Batch:
    """`batch` with another amount of padding in each row, and in a decoder's rows another again."""
    padded, pad_id = dict(batch), getattr(model.config.get_text_config(), "pad_token_id", None)
    for prefix, lengths in ("", [7, 12, 3, 10, 5, 11]), ("decoder_", [11, 4, 12, 6, 9, 3]):
        if (mask := batch.get(f"{prefix}attention_mask")) is not None:
            real = torch.arange(LENGTH) < torch.tensor(lengths[: len(mask)])[:, None]
            real = real if side == "right" else real.flip(1)
            padded[f"{prefix}attention_mask"] = real.long()
            padded[f"{prefix}input_ids"] = batch[f"{prefix}input_ids"].where(real, pad_id or 0)
    return padded


def _answers(model: nn.Module, batch: Batch) -> list[Tensor]:
    """The model's outputs, less their entries for padding."""
    torch.manual_seed(0)
    answers = []
    for name, output in model(**batch).items():
        if isinstance(output, Tensor) and output.is_floating_point():
            mask = None if "encoder" in name else batch.get("decoder_attention_mask")
            mask = batch.get("attention_mask") if mask is None else mask
            per_token = mask is not None and output.shape[:2] == mask.shape
            answers.append(output[mask.bool()] if per_token else output)
    return answers


def _alone(batch: Batch) -> tuple[Batch, Batch]:
    """The first sample, with its padding and without."""
    first = {name: t[:1] if isinstance(t, Tensor) else t for name, t in batch.items()}
    end = int(first["attention_mask"].sum())
    return first, first | {name: first[name][:, :end] for name in ("input_ids", "attention_mask")}


def _fares_alike_alone(model: nn.Module, batch: Batch) -> bool:
    """Whether the first sample gets the same answers without its padding."""
    padded, alone = _alone(batch)
    return _same(_answers(model, alone), _answers(model, padded))


def _in_pieces(model: nn.Module, batch: Batch) -> list[Tensor]:
    """The logits of a prompt's second half, after its first is in the cache. Or nothing."""
    ids, mask, half = batch["input_ids"], batch["attention_mask"], LENGTH // 2
    try:
        first = model(input_ids=ids[:, :half], attention_mask=mask[:, :half], use_cache=True)
        second = model(input_ids=ids[:, half:], attention_mask=mask, cache=first["cache"])
        return [second.logits[mask[:, half:].bool()]]
    except Exception:
        return []


def _runs(model: nn.Module, batch: Batch) -> bool:
    try:
        return all(answer.isfinite().all() for answer in _answers(model, batch))
    except Exception:
        return False


def _reloads(stock: nn.Module, batch: Batch, folder: str) -> bool:
    """Whether transformers itself gives this model back."""
    try:
        stock.save_pretrained(folder)
        return _same(_answers(type(stock).from_pretrained(folder), batch), _answers(stock, batch))
    except Exception:
        return False


def _same(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return [t.shape for t in ours] == [t.shape for t in theirs] and all(
        (a - b).where(b.isfinite(), 0).norm() <= TOLERANCE * b.nan_to_num(0, 0, 0).norm()
        for a, b in zip(ours, theirs, strict=True)
    )


def _line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text.partition(' left ')[2] or text}"[:300]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--route", help="passed to convert")
    arguments = parser.parse_args()
    options = {"route": arguments.route} if arguments.route else {}
    os.environ["TQDM_DISABLE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for architecture in arguments.architectures:
        result = examine(architecture, **options)
        counts[result.outcome] += 1
        print(f"{architecture}: {result.outcome} ({result.detail})", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(counts["different"] > 0)


if __name__ == "__main__":
    main()
