"""Qwen2, Qwen2.5 and Qwen3."""

import dataclasses
from collections.abc import Callable

from checkpoints_convert.families.common import gguf, hf, rope
from checkpoints_convert.families.common.family import Architecture, Family, changed
from checkpoints_convert.files.settings import Settings, is_integer
from checkpoints_convert.spec import ModelConfig

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "dual_chunk_attention_config": None}


def qwen(settings: Settings, slides: Callable[[int, int], bool], **attention: bool) -> ModelConfig:
    """Qwen lists a window whether or not it is on. `slides` takes a layer and `max_window_layers`."""
    config = changed(hf.llama(settings), mixer=attention)
    is_on = settings.flag("use_sliding_window", False)
    if not is_on and "sliding_attention" in settings.texts("layer_types", []):
        raise settings.invalid("layer_types", "without sliding_attention unless use_sliding_window is true")
    limit = settings.checked("max_window_layers", is_integer, "an integer", 28) if is_on else 0
    config = hf.with_window(settings, config, lambda layer: is_on and slides(layer, limit))
    chunks = settings.section("dual_chunk_attention_config")
    return _within_one_chunk(config, chunks) if chunks else config


def _within_one_chunk(config: ModelConfig, chunks: Settings) -> ModelConfig:
    """The context over which dual chunk attention is ordinary attention. Beyond it, positions are reused."""
    chunks.refuse_changed({"sparse_attention_enabled": False})
    size, local = chunks.count("chunk_size"), chunks.count("local_size")
    if local >= size:
        raise chunks.invalid("local_size", f"less than chunk_size, {size}")
    limit = min(size, 2 * (size - local), chunks.count("original_max_position_embeddings", size))
    context = min(config.max_position_embeddings, limit)
    extended = rope.extension(min(config.longest_context, limit), context)
    return dataclasses.replace(config, max_position_embeddings=context, extended_context=extended)


def _qwen2(settings: Settings) -> ModelConfig:
    return qwen(settings, lambda layer, limit: layer >= limit, qkv_bias=True)


def _qwen3(settings: Settings) -> ModelConfig:
    return qwen(settings, lambda layer, limit: layer >= limit, qk_norm=True, **hf.biases(settings))


FAMILIES = (
    Family("qwen2", "Qwen2ForCausalLM", _qwen2, DEFAULTS),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3, {**DEFAULTS, "head_dim": 128}),
)
ARCHITECTURES = (
    Architecture("qwen2", lambda settings, pool: changed(gguf.llama(settings, pool), mixer={"qkv_bias": True})),
    Architecture("qwen3", lambda settings, pool: changed(gguf.llama(settings, pool), mixer={"qk_norm": True})),
)
