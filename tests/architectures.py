"""Tiny random models of the architectures that people convert."""

import torch
import transformers as tf

SIZE = {
    "hidden_size": 16,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZE | {"vocab_size": 30, "initializer_range": 0.2}
IMAGE = SIZE | {"image_size": 8, "patch_size": 4, "initializer_range": 0.2}
T5 = {
    "vocab_size": 30,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 50,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
WHISPER = {
    **{
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 50))
    },
    **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    **{
        "vocab_size": 30,
        "d_model": 16,
        "num_mel_bins": 4,
        "max_source_positions": 6,
        "init_std": 0.2,
    },
}


def text():
    mask = torch.arange(9) < torch.tensor([9, 3, 6, 8] * 4)[:, None]
    return {"input_ids": torch.randint(3, 30, (16, 9)), "attention_mask": mask.long()}


def images():
    return {"pixel_values": torch.randn(16, 3, 8, 8)}


def translation():
    return text() | {"decoder_input_ids": torch.randint(30, (16, 5))}


def speech():
    return {
        "input_features": torch.randn(16, 4, 12),
        "decoder_input_ids": torch.randint(30, (16, 5)),
    }


# Each has two feed-forward layers.
DENSE = {
    "bert": (lambda: tf.BertModel(tf.BertConfig(**TEXT)), text),
    "roberta": (lambda: tf.RobertaForSequenceClassification(tf.RobertaConfig(**TEXT)), text),
    "distilbert": (
        lambda: tf.DistilBertForSequenceClassification(
            tf.DistilBertConfig(
                vocab_size=30, n_layers=2, n_heads=2, dim=16, hidden_dim=50, initializer_range=0.2
            )
        ),
        text,
    ),
    "vit": (lambda: tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)), images),
    "dinov2": (lambda: tf.Dinov2Model(tf.Dinov2Config(**IMAGE)), images),
    "dinov2-swiglu": (
        lambda: tf.Dinov2Model(tf.Dinov2Config(**IMAGE, use_swiglu_ffn=True)),
        images,
    ),
    "clip": (lambda: tf.CLIPVisionModel(tf.CLIPVisionConfig(**IMAGE)), images),
    "gpt2": (
        lambda: tf.GPT2LMHeadModel(
            tf.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, initializer_range=0.2)
        ),
        text,
    ),
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)), text),
    "phi3": (lambda: tf.Phi3ForCausalLM(tf.Phi3Config(**TEXT, pad_token_id=0)), text),
    "t5": (lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)), translation),
    "t5-gated": (
        lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5, feed_forward_proj="gated-gelu")),
        translation,
    ),
    "whisper": (lambda: tf.WhisperForConditionalGeneration(tf.WhisperConfig(**WHISPER)), speech),
}
MOE = TEXT | {"num_experts_per_tok": 4, "num_key_value_heads": 2, "intermediate_size": 12}
SPARSE = {
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**MOE, num_local_experts=8)),
    "qwen3-moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**MOE, num_experts=8, moe_intermediate_size=12, norm_topk_prob=True)
    ),
    "olmoe": lambda: tf.OlmoeForCausalLM(tf.OlmoeConfig(**MOE, num_experts=8)),
}
