"""The model's config, module names and cache scales, to and from the manifest."""

import dataclasses
from typing import Any

import numpy as np

from checkpoints_convert.checkpoint import KVScales, ModulePaths
from checkpoints_convert.files.settings import Settings, is_integer, is_number
from checkpoints_convert.modules import check_experts, check_heads
from checkpoints_convert.spec import ModelConfig

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
FLAGS = ("tie_word_embeddings", "pre_norm", "final_norm", "qk_norm", "gated_mlp")
MODULES = (
    "layers",
    "embed_tokens",
    "embed_positions",
    "project_in",
    "project_out",
    "final_norm",
    "lm_head",
    "attention_norm",
    "q_norm",
    "k_norm",
    "attention_out",
    "mlp_norm",
    "mlp_out",
)

# What came after version 1. A field is written only if it differs from its default.
LATER_FLAGS = ("norm_adds_one", "output_norms", "norm_topk_prob")
LATER_NUMBERS = ("rope_magnitude", "attention_scale", "attention_soft_cap", "logit_soft_cap", "embedding_scale")
LATER_COUNTS = (
    "short_rope_context",
    "extended_context",
    "sliding_window",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
LATER_FREQUENCIES = ("short_rope_frequencies", "long_rope_frequencies", "window_rope_frequencies")
LATER_LAYER_LISTS = ("windowed_layers", "dense_layers")
LATER_FIELDS = (*LATER_FLAGS, *LATER_NUMBERS, *LATER_COUNTS, *LATER_FREQUENCIES, *LATER_LAYER_LISTS)
LATER_MODULES = ("attention_out_norm", "mlp_out_norm", "router", "experts_out", "shared_out", "shared_gate")
LATER_MODULE_PAIRS = ("experts_in", "shared_in")
# Fields that mean nothing without each other.
COMPANIONS = (
    ("short_rope_frequencies", "long_rope_frequencies", "short_rope_context"),
    ("sliding_window", "windowed_layers"),
    ("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
)


def _later_fields(config: ModelConfig) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {name: getattr(config, name) for name in LATER_FIELDS if getattr(config, name) != defaults[name]}


def write_config(config: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": config.model_type,
        "dtype": config.dtype,
        **{name: getattr(config, name) for name in (*SIZES, *FLAGS)},
        "word_embed_proj_dim": config.word_embed_proj_dim,
        "norm": config.norm,
        "norm_eps": config.norm_eps,
        "hidden_act": config.hidden_act,
        "rope_frequencies": config.rope_frequencies,
        "position_offset": config.position_offset,
        **_later_fields(config),
    }


def read_config(entry: Settings, version: int) -> ModelConfig:
    fields: dict[str, Any] = {name: entry.count(name) for name in SIZES} | {name: entry.flag(name) for name in FLAGS}
    if version < 3 and "short_rope_frequencies" in entry:
        entry = entry.over({"long_rope_frequencies": entry.get("rope_frequencies")})
    check_heads(fields["num_attention_heads"], fields["num_key_value_heads"], fields["head_dim"], entry.file)
    pairs = fields["head_dim"] // 2
    if version > 1 and isinstance(listed := entry.get("rope_frequencies"), list):
        pairs = max(1, min(pairs, len(listed)))
    frequencies = entry.checked("rope_frequencies", lambda value: _are_numbers(value, pairs), f"{pairs} numbers", None)
    return ModelConfig(
        **_read_later_fields(entry, fields["num_hidden_layers"], pairs),
        model_type=entry.text("model_type"),
        dtype=entry.text("dtype", None),
        **fields,
        word_embed_proj_dim=entry.count("word_embed_proj_dim", None),
        norm=entry.choice("norm", ("rms", "layer")),
        norm_eps=entry.positive("norm_eps"),
        hidden_act=entry.choice("hidden_act", ("silu", "relu", "gelu", "gelu_tanh")),
        rope_frequencies=None if frequencies is None else tuple(frequencies),
        position_offset=entry.checked("position_offset", _is_index, "an integer, 0 or more"),
    )


def _read_later_fields(entry: Settings, layers: int, pairs: int) -> dict[str, Any]:
    def are_layers(value: Any) -> bool:
        return isinstance(value, list) and all(_is_index(layer) and layer < layers for layer in value)

    def frequencies(name: str) -> tuple[float, ...]:
        return tuple(entry.checked(name, lambda value: _are_numbers(value, pairs), f"{pairs} numbers"))

    readers: dict[tuple[str, ...], Any] = {
        LATER_FLAGS: entry.flag,
        LATER_NUMBERS: entry.positive,
        LATER_COUNTS: entry.count,
        LATER_FREQUENCIES: frequencies,
        LATER_LAYER_LISTS: lambda name: tuple(entry.checked(name, are_layers, "a list of layer numbers")),
    }
    wanted = {name for names in COMPANIONS if any(name in entry for name in names) for name in names}
    fields = {name: read(name) for names, read in readers.items() for name in names if name in entry or name in wanted}
    if "num_experts" in fields:
        check_experts(fields["num_experts"], fields["num_experts_per_tok"], entry.file)
    return fields


def write_paths(paths: ModulePaths) -> dict[str, Any]:
    return {name: getattr(paths, name) for name in (*MODULES, "qkv", "mlp_in", *LATER_MODULES, *LATER_MODULE_PAIRS)}


def read_paths(entry: Settings, config: ModelConfig, version: int) -> ModulePaths:
    def several(key: str, count: int) -> tuple[str, ...]:
        if len(names := entry.texts(key)) != count:
            raise entry.invalid(key, f"a list of {count} names")
        return tuple(names)

    names: dict[str, Any] = {name: entry.text(name) for name in MODULES}
    if version > 1:
        names |= {name: entry.text(name) for name in LATER_MODULES}
        names |= {name: several(name, 2) for name in LATER_MODULE_PAIRS}
    return ModulePaths(**names, qkv=several("qkv", 3), mlp_in=several("mlp_in", 2 if config.gated_mlp else 1))


def write_kv_scales(scales: KVScales | None) -> dict[str, Any] | None:
    return None if scales is None else {"k": scales.k.tolist(), "v": scales.v.tolist()}


def read_kv_scales(entry: Settings, config: ModelConfig) -> KVScales | None:
    layers, heads = config.num_hidden_layers, config.num_key_value_heads

    def accepts(rows: Any) -> bool:
        is_table = isinstance(rows, list) and len(rows) == layers and all(_are_numbers(row, heads) for row in rows)
        return is_table and min(map(min, rows)) > 0

    def table(key: str) -> np.ndarray:
        return np.array(entry.checked(key, accepts, f"{layers} lists of {heads} positive numbers"), np.float32)

    return KVScales(table("k"), table("v")) if entry else None


def _is_index(value: Any) -> bool:
    return is_integer(value) and value >= 0


def _are_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(map(is_number, value))
