"""llama.cpp on the weights of a Granite MoE model, in Q8_0.

Builds from conda-forge have no AVX, so build the Python package for this processor:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import torch
from einops import rearrange
from torch import Tensor

_Q8 = gguf.GGMLQuantizationType.Q8_0


def write(model: Any, path: Path) -> None:
    """Save a `GraniteMoeForCausalLM` as GGUF, with no tokenizer."""
    config, unfinished = model.config, path.with_suffix(".tmp")
    size = config.hidden_size // config.num_attention_heads
    file = gguf.GGUFWriter(unfinished, "granitemoe")
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "no_vocab",
        "rope_dimension_count": size,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "logit_scale": config.logits_scaling,
        "residual_scale": config.residual_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "attention_scale": config.attention_multiplier,
    }
    for name, value in settings.items():
        getattr(file, f"add_{name}")(value)

    def add(name: str, weight: Tensor, exact: bool = False) -> None:
        numbers = weight.detach().float().contiguous().numpy()
        if exact:
            file.add_tensor(f"{name}.weight", numbers)
        else:
            file.add_tensor(f"{name}.weight", gguf.quants.quantize(numbers, _Q8), raw_dtype=_Q8)

    def paired(weight: Tensor) -> Tensor:
        """llama.cpp rotates neighbouring features, and transformers the halves of a head."""
        return rearrange(weight, "(h two f) d -> (h f two) d", two=2, f=size // 2)

    add("token_embd", model.model.embed_tokens.weight)
    add("output_norm", model.model.norm.weight, exact=True)
    for number, block in enumerate(model.model.layers):
        attention, sparse = block.self_attn, block.block_sparse_moe
        gate, up = sparse.experts.gate_up_proj.chunk(2, 1)
        add(f"blk.{number}.attn_norm", block.input_layernorm.weight, exact=True)
        add(f"blk.{number}.ffn_norm", block.post_attention_layernorm.weight, exact=True)
        add(f"blk.{number}.ffn_gate_inp", sparse.router.weight, exact=True)
        for name, weight in {
            "attn_q": paired(attention.q_proj.weight),
            "attn_k": paired(attention.k_proj.weight),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": sparse.experts.down_proj,
        }.items():
            add(f"blk.{number}.{name}", weight)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    unfinished.replace(path)


@llama.llama_log_callback
def _silence(*_: Any) -> None:
    pass


class Llama:
    """One text at a time, on as many threads as torch has, and otherwise with its defaults."""

    def __init__(self, path: Path, longest: int) -> None:
        llama.llama_log_set(_silence, ctypes.c_void_p())
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = longest
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama.llama_init_from_model(model, options)
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch, self.length = llama.llama_batch_init(longest, 0, 1), 0

    def crop(self, length: int) -> None:
        """Forget all but the first tokens."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, length, -1)
        self.length = length

    def __call__(self, tokens: list[int], kept: int = 1) -> Tensor:
        """Go on with the text. Returns the logits of its last tokens, until the next call."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place] = token, self.length + place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = place >= len(tokens) - kept
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode the batch")
        self.length += len(tokens)
        address = ctypes.addressof(llama.llama_get_logits(self._context).contents)
        memory = (ctypes.c_float * (kept * self._words)).from_address(address)
        return torch.frombuffer(memory, dtype=torch.float32).view(kept, -1)
