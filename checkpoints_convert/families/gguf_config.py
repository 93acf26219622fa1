"""GGUF metadata, read into a `ModelConfig` or refused."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import rope
from checkpoints_convert.files.scales import read_divisor
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.modules import check_experts, check_heads, layers_where, window_fields
from checkpoints_convert.spec import ModelConfig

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


class Architecture(NamedTuple):
    """`read` gives the fields in which it differs from Llama, from the `keys` that only it has."""

    read: Callable[[Settings, TensorPool], dict[str, Any]]
    keys: tuple[str, ...] = ()


def read_config(metadata: Settings, pool: TensorPool) -> ModelConfig:
    metadata.choice("general.type", ("model",), "model")
    name = metadata.choice("general.architecture", tuple(ARCHITECTURES))
    settings, architecture = _keys_under(metadata, f"{name}."), ARCHITECTURES[name]
    heads, head_dim = settings.count("attention.head_count"), _head_dim(settings)
    _refuse_variations(settings, architecture, head_dim)
    embedding = pool.peek("token_embd.weight")
    if not embedding.shape[0]:
        raise CheckpointError(f"{embedding} has no rows")
    differences = architecture.read(settings, pool)
    if "rope_frequencies" not in differences:
        differences |= _whole_head_rope(settings, pool)
    config = ModelConfig(
        model_type=name,
        vocab_size=embedding.shape[0],
        hidden_size=settings.count("embedding_length"),
        intermediate_size=settings.count("feed_forward_length"),
        num_hidden_layers=settings.count("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=settings.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        max_position_embeddings=settings.count("context_length"),
        tie_word_embeddings="output.weight" not in pool,
        norm_eps=settings.positive("attention.layer_norm_rms_epsilon"),
        **differences,
    )
    has_idle_window = settings.get(WINDOW) and config.sliding_window is None and PATTERN not in architecture.keys
    if has_idle_window and settings.count(WINDOW) < config.max_position_embeddings:
        raise settings.unsupported(WINDOW, f"{name} models have no sliding window")
    return config


def _llama(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    """Mistral and Mixtral too."""
    if not settings.get("expert_count"):
        return {}
    return _experts(settings, settings.count("feed_forward_length")) | {"norm_topk_prob": True}


def _qwen2_moe(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    shared = settings.count("expert_shared_feed_forward_length", settings.count("feed_forward_length"))
    return _qwen_experts(settings) | {"shared_expert_intermediate_size": shared}


def _qwen3_moe(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    return _qwen_experts(settings) | {"qk_norm": True, "norm_topk_prob": settings.flag("norm_top_k_prob", True)}


def _gemma(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    """Its norms are stored with the 1 already added."""
    return {"hidden_act": "gelu_tanh", "embedding_scale": settings.count("embedding_length") ** 0.5}


def _gemma2(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    settings = settings.over({WINDOW: 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
    cap = {"attention_soft_cap": settings.positive("attn_logit_softcapping")}
    return _later_gemma(settings, pool, period=2, layers_of_27b=46) | cap


def _gemma3(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    """The default base is that of llama.cpp's converter and of Ollama. The stated context has the scaling in it."""
    local = rope.base_frequencies(_head_dim(settings), settings.positive("rope.freq_base_swa", 10000.0))
    full = _whole_head_rope(settings.over({"rope.freq_base": 1e6}), pool)
    own = {"qk_norm": True, "window_rope_frequencies": tuple(local.tolist()), "extended_context": None}
    return _later_gemma(settings, pool, period=6, layers_of_27b=62) | full | own


def _phi3(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    head_dim = _head_dim(settings)
    rotated = settings.count("rope.dimension_count", head_dim)
    if rotated % 2 or rotated > head_dim:
        raise settings.invalid("rope.dimension_count", f"an even number, at most the head size of {head_dim}")
    return _rope(settings, pool, rotated) | _window(settings, lambda layer: True)


_EXPERT_KEYS = ("expert_count", "expert_used_count")
_QWEN_EXPERT_KEYS = (*_EXPERT_KEYS, "expert_feed_forward_length")

ARCHITECTURES = {
    "llama": Architecture(_llama, _EXPERT_KEYS),
    "qwen2": Architecture(lambda settings, pool: {}),
    "qwen2moe": Architecture(_qwen2_moe, (*_QWEN_EXPERT_KEYS, "expert_shared_feed_forward_length")),
    "qwen3": Architecture(lambda settings, pool: {"qk_norm": True}),
    "qwen3moe": Architecture(_qwen3_moe, (*_QWEN_EXPERT_KEYS, "norm_top_k_prob")),
    "gemma": Architecture(_gemma),
    "gemma2": Architecture(_gemma2, (PATTERN, "attn_logit_softcapping", "final_logit_softcapping")),
    "gemma3": Architecture(_gemma3, (PATTERN, "final_logit_softcapping", "rope.freq_base_swa")),
    "phi3": Architecture(_phi3),
}


def _keys_under(metadata: Settings, prefix: str) -> Settings:
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Settings(values, metadata.file, prefix)


def _head_dim(settings: Settings) -> int:
    heads = settings.count("attention.head_count")
    head_dim = settings.count("attention.key_length", settings.count("embedding_length") // heads)
    check_heads(heads, settings.count("attention.head_count_kv", heads), head_dim, settings.file)
    return head_dim


def _refuse_variations(settings: Settings, architecture: Architecture, head_dim: int) -> None:
    unknown = [key for key in settings.values if key not in UNDERSTOOD_KEYS and key not in architecture.keys]
    settings.refuse_changed({key: None for key in unknown if settings.get(key)})
    settings.choice("attention.causal", (True,), True)
    settings.refuse_changed({"attention.value_length": head_dim, "attention.head_dim": head_dim})


def _experts(settings: Settings, size: int) -> dict[str, Any]:
    count, chosen = settings.count("expert_count"), settings.count("expert_used_count")
    check_experts(count, chosen, settings.file)
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": size}


def _qwen_experts(settings: Settings) -> dict[str, Any]:
    usual = settings.count("feed_forward_length") // settings.count("expert_used_count")
    return _experts(settings, settings.count("expert_feed_forward_length", usual))


def _later_gemma(settings: Settings, pool: TensorPool, *, period: int, layers_of_27b: int) -> dict[str, Any]:
    """No key says that the 27B models scale their scores differently. llama.cpp knows them by their depth."""
    layers, pattern = settings.count("block_count"), settings.get(PATTERN)
    if not isinstance(pattern, list):
        period = settings.count(PATTERN, period)
    elif len(pattern) != layers:
        raise settings.invalid(PATTERN, "a period, or a list with an entry for each layer")
    width_per_head = settings.count("embedding_length") // settings.count("attention.head_count")
    return {
        **_gemma(settings, pool),
        **_window(settings, lambda layer: pattern[layer] if isinstance(pattern, list) else (layer + 1) % period != 0),
        "output_norms": True,
        "attention_scale": (max(width_per_head, 1) if layers == layers_of_27b else _head_dim(settings)) ** -0.5,
        "logit_soft_cap": _unless_zero(settings, "final_logit_softcapping"),
    }


def _window(settings: Settings, slides: Callable[[int], bool]) -> dict[str, Any]:
    size = settings.count(WINDOW) if settings.get(WINDOW) else None
    return window_fields(size, layers_where(settings, "block_count", slides))


def _unless_zero(settings: Settings, key: str) -> float | None:
    return settings.positive(key) if settings.get(key) else None


def _whole_head_rope(settings: Settings, pool: TensorPool) -> dict[str, Any]:
    head_dim = _head_dim(settings)
    return _rope(settings, pool, settings.choice("rope.dimension_count", (head_dim,), head_dim))


def _yarn_magnitude(settings: Settings, factor: float) -> float:
    """The converter writes one key for `attention_factor`, a magnitude, and for `attn_factor`, which multiplies one."""
    key, usual = "rope.scaling.yarn_attn_factor", rope.yarn_magnitude(factor)
    settings.refuse_changed({"rope.scaling.yarn_ext_factor": 1})
    if math.isclose(given := settings.positive(key, 1.0), usual, rel_tol=1e-3):
        return given
    if given > 1:
        raise settings.unsupported(key, "the file does not say whether that replaces YaRN's magnitude or multiplies it")
    return usual * given


def _rope(settings: Settings, pool: TensorPool, size: int) -> dict[str, Any]:
    theta, magnitude = settings.positive("rope.freq_base", 10000.0), settings.positive("rope.scaling.attn_factor", 1.0)
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = _unless_zero(settings, "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear")
    context = settings.count("context_length")
    length = _unless_zero(settings, "rope.scaling.original_context_length") or context
    frequencies = rope.base_frequencies(size, theta)
    if factor and kind == "yarn":
        if theta <= 1:
            raise settings.invalid("rope.freq_base", "above 1 for YaRN")
        magnitude *= _yarn_magnitude(settings, factor)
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
        return rope.fields(slowed("rope_freqs"), magnitude)
    if kind == "longrope" or "rope_factors_long.weight" in pool:
        long, short = slowed("rope_factors_long"), slowed("rope_factors_short")
        return rope.fields(long, magnitude, short=short, short_context=int(length))
    reach = (length if kind == "yarn" else context) * factor if factor and kind != "none" else context
    return rope.fields(frequencies, magnitude) | rope.extension(reach, context)
