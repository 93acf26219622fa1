"""Llama's GGUF metadata, and the keys that several architectures add to it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families.common import rope
from checkpoints_convert.families.common.family import Architecture, Order, changed, repeated
from checkpoints_convert.families.common.rope import Scaled
from checkpoints_convert.files.scales import read_divisor
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import Attention, Dense, Experts, LayerSpec, ModelConfig, Norms, Tensor

# Keys under an architecture's name nearly all change its arithmetic, so any other that is set is refused.
UNDERSTOOD_KEYS = {
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.head_dim",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vocab_size",
}
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
EXPERT_KEYS = ("expert_count", "expert_used_count")
DRAFTING, LOG_MULTIPLIER = "nextn_predict_layers", "rope.scaling.yarn_log_multiplier"


def read_as(architecture: Architecture, metadata: Settings, pool: TensorPool) -> ModelConfig:
    prefix = f"{architecture.name}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    settings = Settings(values, metadata.file, prefix)
    unknown = [key for key in values if key not in UNDERSTOOD_KEYS and key not in architecture.keys]
    settings.refuse_changed({key: None for key in unknown if settings.get(key)})
    settings.choice("attention.causal", (True,), True)
    config = architecture.read(settings, pool)
    may_slide = PATTERN in architecture.keys or any(mixer.window for mixer in config.attention.values())
    if settings.get(WINDOW) and not may_slide and settings.count(WINDOW) < config.max_position_embeddings:
        raise settings.unsupported(WINDOW, f"{architecture.name} models have no sliding window")
    return config


def llama(settings: Settings, pool: TensorPool, *, partial_rope: bool = False) -> ModelConfig:
    heads, width = settings.count("attention.head_count"), settings.count("embedding_length")
    size = settings.count("attention.key_length", width // heads)
    mixer = Attention(heads, settings.count("attention.head_count_kv", heads), size)
    settings.refuse_changed({"attention.value_length": size, "attention.head_dim": size})
    embedding, key = pool.peek("token_embd.weight"), "rope.dimension_count"
    if not embedding.shape[0]:
        raise CheckpointError(f"{embedding} has no rows")
    rotated = settings.count(key, size) if partial_rope else settings.choice(key, (size,), size)
    if rotated % 2 or rotated > size:
        raise settings.invalid(key, f"an even number, at most the head size of {size}")
    scaled = read_rope(settings, pool, int(rotated))
    layer = LayerSpec(
        dataclasses.replace(mixer, rope=scaled.rope),
        Dense(settings.count("feed_forward_length")),
        Norms(settings.positive("attention.layer_norm_rms_epsilon")),
    )
    return ModelConfig(
        model_type=settings.prefix.removesuffix("."),
        vocab_size=embedding.shape[0],
        hidden_size=width,
        layers=repeated(layer, settings, "block_count"),
        max_position_embeddings=settings.count("context_length"),
        extended_context=scaled.extended_context,
        tie_word_embeddings="output.weight" not in pool,
    )


def experts(settings: Settings, size: int, **fields: Any) -> Experts:
    return Experts(settings.count("expert_count"), settings.count("expert_used_count"), size, **fields)


def with_window(settings: Settings, config: ModelConfig, slides: Callable[[int], bool]) -> ModelConfig:
    return changed(config, slides, mixer={"window": settings.count_or_0(WINDOW) or None})


def without_drafting(settings: Settings, pool: TensorPool, config: ModelConfig) -> ModelConfig:
    """The last blocks may be for drafting tokens. They are no part of the model."""
    blocks = len(config.layers)
    if (count := blocks - settings.count_or_0(DRAFTING)) < 1:
        raise settings.invalid(DRAFTING, f"less than block_count, {blocks}")
    pool.skip(rf"blk\.({'|'.join(map(str, range(count, blocks)))})\..*")
    return dataclasses.replace(config, layers=config.layers[:count])


def halves_from_pairs(tensor: Tensor, mixer: Attention) -> Order:
    """llama.cpp rotates adjacent rows of a head together. Hugging Face pairs a head's first half with its second."""
    if tensor.role not in ("q", "k"):
        return None
    return np.arange(tensor.shape[0]).reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel()


def yarn_magnitude(settings: Settings, strength: float) -> float:
    """1 if there is no YaRN."""
    is_yarn = settings.get("rope.scaling.type") == "yarn"
    return rope.yarn_magnitude(settings.unless_zero("rope.scaling.factor") or 1, strength) if is_yarn else 1.0


def _stated_magnitude(settings: Settings, factor: float) -> float:
    """The converter writes one key for `attention_factor`, a magnitude, and for `attn_factor`, which multiplies one."""
    key, usual = "rope.scaling.yarn_attn_factor", rope.yarn_magnitude(factor)
    settings.refuse_changed({"rope.scaling.yarn_ext_factor": 1})
    if math.isclose(given := settings.positive(key, 1.0), usual, rel_tol=1e-3):
        return given
    if given > 1:
        raise settings.unsupported(key, "the file does not say whether that replaces YaRN's magnitude or multiplies it")
    return usual * given


def read_rope(settings: Settings, pool: TensorPool, size: int) -> Scaled:
    theta, magnitude = settings.positive("rope.freq_base", 10000.0), settings.positive("rope.scaling.attn_factor", 1.0)
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = settings.unless_zero("rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear")
    context = settings.count("context_length")
    length = settings.unless_zero("rope.scaling.original_context_length") or context
    frequencies = rope.base_frequencies(size, theta)
    if factor and kind == "yarn":
        if theta <= 1:
            raise settings.invalid("rope.freq_base", "above 1 for YaRN")
        magnitude *= _stated_magnitude(settings, factor)
        frequencies = rope.yarn_scaled(
            size,
            theta,
            factor=factor,
            original_length=length,
            high_turns=settings.positive("rope.scaling.yarn_beta_fast", 32),
            low_turns=settings.positive("rope.scaling.yarn_beta_slow", 1),
            truncate=settings.flag("rope.scaling.yarn_truncate", True),
        )
    elif factor and kind != "none":
        frequencies = frequencies / factor

    def slowed(name: str) -> rope.Frequencies:
        return frequencies / read_divisor(pool.take(f"{name}.weight", (size // 2,)))

    if "rope_freqs.weight" in pool:  # Llama 3's scaling
        return Scaled(rope.of(slowed("rope_freqs"), magnitude))
    if kind == "longrope" or "rope_factors_long.weight" in pool:
        long, short = slowed("rope_factors_long"), slowed("rope_factors_short")
        return Scaled(rope.of(long, magnitude, short, math.ceil(length)))
    reach = (length if kind == "yarn" else context) * factor if factor and kind != "none" else context
    return Scaled(rope.of(frequencies, magnitude), rope.extension(reach, context))
