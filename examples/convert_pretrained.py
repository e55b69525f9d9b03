"""Speed up a pretrained model on your own samples, then check it on others.

    python examples/convert_pretrained.py --data stanfordnlp/sst2 \
        --model distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

from pathlib import Path
from typing import Any

import sample_data
import transformers
from hardware import DEVICE
from jsonargparse import auto_cli
from jsonargparse.typing import OpenUnitInterval, PositiveFloat, PositiveInt

import bidroute.hf


def load(name: str, kind: str) -> tuple[Any, Any, dict[str, Any]]:
    """What takes raw samples, its processor if it needs one, and the options of its calls."""
    architecture = (transformers.AutoConfig.from_pretrained(name).architectures or ["Model"])[0]
    if kind == "audio":
        task = "automatic-speech-recognition"
        task = "audio-classification" if architecture.endswith("Classification") else task
        return transformers.pipeline(task, name, device=DEVICE), None, {}
    if kind == "text" and architecture.endswith("Model") and "LMHead" not in architecture:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name, device=str(DEVICE)), None, {}
    model = getattr(transformers, architecture).from_pretrained(name, dtype="float32").to(DEVICE)
    if kind == "image":
        return model, transformers.AutoImageProcessor.from_pretrained(name), {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if model.can_generate() and not model.config.is_encoder_decoder:
        tokenizer.padding_side, tokenizer.pad_token = (
            "left",
            tokenizer.pad_token or tokenizer.eos_token,
        )
    return model, tokenizer, {"max_new_tokens": 32} if model.can_generate() else {}


def main(
    model: str,
    data: str,
    columns: list[str] | None = None,
    max_loss: OpenUnitInterval = 0.01,
    batch_size: PositiveInt = 8,
    time_limit: PositiveFloat = 840,
    out: Path = Path("runs/convert"),
) -> None:
    """Speed up a pretrained model.

    Args:
        model: A hub id or folder: a model for text, images or audio.
        data: A folder of images or audio, a CSV, JSON Lines or text file, or a data set's hub id.
        columns: The column that holds the samples, or the two that hold pairs of texts.
        max_loss: The share of the quality that may be lost.
        batch_size: The one that you serve.
        time_limit: Seconds.
        out: The folder for the model, and for its table and plot.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    heard = hasattr(config, "num_mel_bins") or hasattr(config, "conv_stride")
    kind = "audio" if heard else "text" if hasattr(config, "vocab_size") else "image"
    samples = sample_data.read(data, kind, columns)
    x, processor, options = load(model, kind)
    how = {"processor": processor, "call_options": {"batch_size": batch_size, **options}}
    cut = len(samples) // 5

    bidroute.hf.speed_up(x, samples[cut:], max_loss, time_limit=time_limit, **how)

    if bidroute.report(x).chosen.route != "stock":
        x.save_pretrained(str(out / "model"))
        if processor is not None:
            processor.save_pretrained(out / "model")
        table = bidroute.hf.compare(x, samples[:cut], **how)
        (out / "table.txt").write_text(f"{table}\n", encoding="utf-8")
        table.plot().savefig(out / "quality.png")
        print(f"On samples that speed_up has not seen:\n{table}\nThe model and a plot are in {out}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
