"""Tiny random copies of transformers' MoE language models."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers as tf
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_SIZES = {
    1: "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups",
    2: "num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads linear_num_heads o_groups swa_num_attention_heads swa_num_key_value_heads "
    "zero_expert_num num_layers",
    4: "num_hidden_layers num_experts_per_tok moe_topk moe_k top_k_experts mamba_n_heads "
    "mamba_num_heads mamba_d_state ssm_state_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim "
    "qk_nope_head_dim mamba_chunk_size chunk_size",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim swa_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim global_head_dim "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size "
    "shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size hidden_size_per_layer_input router_hidden_size",
    32: "hidden_size",
    64: "vocab_size unpadded_vocab_size vocab_size_per_layer_input max_position_embeddings",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# What some architectures need besides.
SPECIAL = {
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    "zaya": {"num_experts_per_tok": 1},
}
# These don't shrink by the sizes above.
LEFT_OUT = {"dots3_note_text", "gemma4"}


def on_the_interface():
    """The model types of the causal language models that use the experts interface."""
    folder = Path(tf.__file__).parent / "models"

    def uses_it(kind):
        files = (folder / model_type_to_module_name(kind)).glob("modeling_*.py")
        return any(re.search("^@use_experts_impl", f.read_text("utf-8"), re.M) for f in files)

    classes = {}
    for kind in filter(uses_it, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        classes[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]] = kind
    return sorted(set(classes.values()) - LEFT_OUT)


def tiny(kind, **options):
    model = getattr(tf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    fields = {field.name for field in dataclasses.fields(model.config_class)}
    sizes = {name: size for name, size in SMALL.items() if name in fields}
    model = model(model.config_class(**sizes | SPECIAL.get(kind, {}) | options))
    for name, parameter in model.named_parameters():
        if re.search("experts|router|gate", name) and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model
