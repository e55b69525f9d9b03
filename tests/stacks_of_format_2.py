"""Writes files whose experts had stacks of their own, for `test_formats`. Format 2 ran it:

python tests/stacks_of_format_2.py tests/saved/format-2-stacks
"""

import copy
import sys
from pathlib import Path

import peft
import torch
import transformers as tf
from fixtures import SIZE, TOKENS, X, llama, mlp
from safetensors.torch import save_file

import bidroute as br


def converted(model, batch, num_experts):
    return br.convert(model.eval(), [batch], target_compute=0.5, steps=2, num_experts=num_experts)


def wide():
    """7 experts of 32 units were made of its 200, which left 24 places spare."""
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE | {"intermediate_size": 200}, vocab_size=20))


def step(model, optimizer):
    model(X).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def write(folder):
    folder.mkdir()
    expected = {}
    (model := converted(wide(), TOKENS, 6)).save_pretrained(folder / "wide")
    expected["wide"] = model(TOKENS.flip(1)).logits

    (base := converted(llama(), TOKENS, 5)).save_pretrained(folder / "base")
    targets = {"target_modules": [], "target_parameters": ["experts.up", "experts.down"]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    model.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    expected["adapter"] = model(TOKENS.flip(1)).logits

    model = converted(mlp(), X, 5)
    step(model, optimizer := torch.optim.Adam(model.parameters(), 0.01))
    torch.save(copy.deepcopy([model.state_dict(), optimizer.state_dict()]), folder / "run.pt")
    step(model, optimizer)
    expected["run"] = model(X)
    save_file({key: t.detach() for key, t in expected.items()}, folder / "expected.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    write(Path(sys.argv[1]))
