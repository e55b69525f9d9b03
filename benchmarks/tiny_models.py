"""Builds any architecture of transformers at a tiny size, with a batch that it runs on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto as auto

from bidroute._utils.wrappers import arguments_of

Batch = dict[str, Tensor]

ROWS, LENGTH, VOCABULARY = 6, 12, 128
MOST_WEIGHTS = 8_000_000
ARCHITECTURES = sorted(auto.MODEL_MAPPING_NAMES.keys() | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# The most that a config's entry may be, by a pattern for its name. The first match counts.
CAPS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|dff": 48,
    r"d_inner|n_inner|dim_feedforward|feed_forward_size|(encoder_|decoder_)?linear_units": 48,
    r"qk_(rope|nope)_head_dim": 8,
    r"(.*_)?(head_dim|head_size)|d_kv|d_head|kv_channels|.*lora_rank": 16,
    r"rotary_dim": 8,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|projection_dim)": 32,
    r"d_model|n_embd|dim|emb_dim|d_embed|word_embed_proj_dim|lru_width": 32,
    r"(.*_)?(heads|n_head)|num_head": 2,
    r"(.*_)?(num_hidden_layers|layers|n_layer)|depth|num_blocks": 2,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"num_frames": 4,
    r"depths": 1,
    r"conv_dim|hidden_sizes|embed_dims": 32,
}
# Entries that some configs leave empty, though their models need them.
NEEDED = r"head_dim|num_key_value_heads|vocab_size|num_experts_per_tok|n_routed_experts"
# Sizes can depend on each other, so each try sets some other caps first. None keeps an entry.
TRIES: list[dict[str, int | None]] = [
    {},
    {r".*(layers|layer_types|depth).*": None},
    {"hidden_size": 256, "head_dim": 128},
    {r"(?!.*(layers|vocab)).*": None},
]


def build(architecture: str) -> tuple[nn.Module, Batch]:
    """A random model in eval mode, and a batch with no padding. It raises if it finds none."""
    usual = transformers.AutoConfig.for_model(architecture)
    kind = _model_class(usual)
    problems = []
    for first in TRIES:
        try:
            caps = [*first.items(), *CAPS.items()]
            with torch.device("meta"):
                outline = kind(type(usual)(**_shrunk(usual, caps)))
            if sum(t.numel() for t in (*outline.parameters(), *outline.buffers())) > MOST_WEIGHTS:
                raise ValueError("too large")
            model = kind(type(usual)(**_shrunk(usual, caps))).eval()
            with torch.no_grad():
                for weight in model.parameters():  # so that no branch is too faint to matter
                    if weight.is_floating_point():
                        weight += 0.1 * torch.randn_like(weight)
                for module in model.modules():  # Some loaders zero this row, as training leaves it.
                    if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                        module.weight[module.padding_idx] = 0
                return model, _working_batch(model)
        except Exception as error:
            problems.append(error)
    raise problems[0]


def _model_class(config: Any) -> Any:
    """The language model if the architecture only decodes, and else the one with no head."""
    kind, bare = type(config), auto.MODEL_MAPPING
    causal = auto.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    encodes = kind in auto.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder
    if causal and (kind not in bare or (causal.config_class is kind and not encodes)):
        return causal
    return bare[kind][0] if isinstance(bare[kind], tuple) else bare[kind]


def _shrunk(config: Any, caps: list[tuple[str, int | None]]) -> dict[str, Any]:
    """The arguments of a small config like this one."""
    entries = config.to_dict()
    depth = entries.get("num_hidden_layers", entries.get("num_layers"))
    cut = next(cap for pattern, cap in caps if re.fullmatch(pattern, "num_hidden_layers"))
    taken = arguments_of(type(config))
    options: dict[str, Any] = {}
    for name, value in entries.items():
        cap = next((cap for pattern, cap in caps if re.fullmatch(pattern, name)), None)
        part = vars(config).get(name)
        if isinstance(part, transformers.PreTrainedConfig):
            options[name] = _shrunk(part, caps) | {"model_type": part.model_type}
        elif name not in taken:
            continue
        elif type(value) is int and re.search("token_(id|index)|_index$", name):
            special = 1 + sum(map(ord, name)) % 61
            options[name] = value if value < 64 else 64 + special
        elif cap and (type(value) is int or (value is None and re.fullmatch(NEEDED, name))):
            options[name] = cap if value is None else min(value, cap)
        elif name == "image_size" and type(value) is type(entries.get("patch_size")) is int:
            options[name] = value if "depths" in entries else min(value, 4 * entries["patch_size"])
        elif isinstance(value, list | tuple) and cap and all(type(v) is int for v in value):
            options[name] = [min(v, cap) for v in value]
        elif isinstance(value, list) and len(value) == depth and cut and "layer" in name:
            # One entry a layer: keep two that differ.
            options[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
    if "qk_rope_head_dim" in options and "head_dim" in options:
        options["head_dim"] = options["qk_rope_head_dim"]
    return options


def _working_batch(model: nn.Module) -> Batch:
    problems = []
    for batch in _batches(model):
        try:
            if model(**batch)[0].isfinite().all():
                return batch
        except Exception as error:
            problems.append(error)
    raise problems[0] if problems else ValueError("takes no input that we can make up")


def _batches(model: nn.Module) -> Iterator[Batch]:
    """Likely batches, those that reach more of the model first."""
    taken = arguments_of(model.forward)

    def setting(*names: str, default: int) -> int:
        parts = [getattr(model.config, name, None) for name in model.config.sub_configs]
        for config in model.config, *parts:
            for name in names:
                with suppress(AttributeError):
                    if type(value := getattr(config, name)) is int:
                        return value
        return default

    ids = torch.randint(4, min(60, setting("vocab_size", default=60)), (2, ROWS, LENGTH))
    text = {"input_ids": ids[0], "attention_mask": torch.ones_like(ids[0])}
    # As long as the source, so that a mask for one would fit the other.
    target = {"decoder_input_ids": ids[1], "decoder_attention_mask": torch.ones_like(ids[1])}
    side, bins = setting("image_size", default=64), setting("num_mel_bins", default=80)
    image = setting("num_channels", default=3), *[side if side <= 256 else 64] * 2
    frames = setting("num_frames", default=2)
    others = [
        ("pixel_values", (2, *image)),
        ("pixel_values", (2, frames, *image)),
        ("pixel_values_videos", (2, frames, *image)),
        ("input_values", (2, 4000)),
        ("input_values", (2, setting("max_length", default=64), bins)),
        ("input_features", (2, bins, 2 * setting("max_source_positions", default=32))),
        ("input_features", (2, 64, setting("feature_projection_input_dim", default=bins))),
    ]
    for name, shape in others:
        if name in taken:
            rest = {key: value[:2] for key, value in (text | target).items() if key in taken}
            if "input_ids" not in taken:
                rest.pop("attention_mask", None)
            yield {name: torch.randn(shape)} | rest
    if "input_ids" in taken:
        yield text | {key: value for key, value in target.items() if key in taken}
