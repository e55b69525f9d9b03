"""The runtime "torch-int8" beside torchao's int8, eager and compiled, on a BERT of random weights.

python benchmarks/int8_rivals.py
"""

import copy
from functools import partial

import torch
import transformers as tf
from jsonargparse import auto_cli
from timing import hardware, interleaved, table
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

import bidroute


def main(
    dim: int = 768,
    blocks: int = 2,
    shapes: tuple[tuple[int, int], ...] = ((1, 24), (8, 128)),
    compiled: bool = True,
    seconds: float = 8,
) -> None:
    """Print each one's milliseconds.

    Args:
        shapes: The samples and the tokens of each batch.
    """
    sizes = {"hidden_size": dim, "intermediate_size": 4 * dim, "num_attention_heads": dim // 64}
    stock = tf.BertModel(tf.BertConfig(**sizes, num_hidden_layers=blocks, vocab_size=100)).eval()
    quantize_(theirs := copy.deepcopy(stock), Int8DynamicActivationInt8WeightConfig())
    rivals = {"float32": stock, "torchao": theirs}
    if compiled:
        rivals["torchao, compiled"] = torch.compile(
            theirs, dynamic=False, options={"freezing": True}
        )
    rivals["torch-int8"] = bidroute.set_runtime(copy.deepcopy(stock), "torch-int8")
    rows = []
    with torch.no_grad():
        for shape in shapes:
            draw = partial(torch.randint, 100, shape)
            for model in rivals.values():
                model(draw())
            times = interleaved(rivals, draw, seconds=seconds, warm_up=1, rounds=3)
            rows.append({"batch": "{} × {} tokens".format(*shape), **times})
    print(hardware(), table(rows), sep="\n")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
