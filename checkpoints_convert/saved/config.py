"""The model's config, module names, cache scales and generation defaults, to and from the manifest."""

from typing import Any

import numpy as np

from checkpoints_convert.checkpoint import GenerationDefaults, KVScales, ModulePaths
from checkpoints_convert.hf.config import OPT_PATHS
from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.modules import check_heads
from checkpoints_convert.settings import Settings, is_integer, is_number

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
    }


def read_config(entry: Settings) -> ModelConfig:
    fields: dict[str, Any] = {name: entry.count(name) for name in SIZES} | {name: entry.flag(name) for name in FLAGS}
    check_heads(fields["num_attention_heads"], fields["num_key_value_heads"], fields["head_dim"], entry.file)
    pairs = fields["head_dim"] // 2
    frequencies = entry.checked("rope_frequencies", lambda value: _are_numbers(value, pairs), f"{pairs} numbers", None)
    return ModelConfig(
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


def family_paths(config: ModelConfig) -> ModulePaths:
    """The names under which a model of this family was read."""
    return OPT_PATHS if config.model_type == "opt" else ModulePaths()


def write_paths(paths: ModulePaths) -> dict[str, Any]:
    return {**{name: getattr(paths, name) for name in MODULES}, "qkv": paths.qkv, "mlp_in": paths.mlp_in}


def read_paths(entry: Settings, config: ModelConfig) -> ModulePaths:
    def several(key: str, count: int) -> tuple[str, ...]:
        if len(names := entry.texts(key)) != count:
            raise entry.invalid(key, f"a list of {count} names")
        return tuple(names)

    single: dict[str, Any] = {name: entry.text(name) for name in MODULES}
    return ModulePaths(**single, qkv=several("qkv", 3), mlp_in=several("mlp_in", 2 if config.gated_mlp else 1))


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


def write_generation(defaults: GenerationDefaults) -> dict[str, Any]:
    return {
        "eos_token_ids": defaults.eos_token_ids,
        "temperature": defaults.temperature,
        "top_k": defaults.top_k,
        "top_p": defaults.top_p,
        "min_p": defaults.min_p,
        "repetition_penalty": defaults.repetition_penalty,
    }


def read_generation(entry: Settings) -> GenerationDefaults:
    def number(key: str) -> float | None:
        return entry.checked(key, is_number, "a number", None)

    def are_ids(value: Any) -> bool:
        return isinstance(value, list) and all(map(_is_index, value))

    return GenerationDefaults(
        eos_token_ids=tuple(entry.checked("eos_token_ids", are_ids, "a list of token ids")),
        temperature=number("temperature"),
        top_k=entry.checked("top_k", is_integer, "an integer", None),
        top_p=number("top_p"),
        min_p=number("min_p"),
        repetition_penalty=number("repetition_penalty"),
    )


def _is_index(value: Any) -> bool:
    return is_integer(value) and value >= 0


def _are_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(map(is_number, value))
