"""Llama's `config.json`, and the keys that several families add to it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from checkpoints_convert.families.common.family import Family, changed, repeated
from checkpoints_convert.families.common.hf_rope import read_rope
from checkpoints_convert.families.common.rope import Scaled
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES
from checkpoints_convert.spec import Activation, Attention, Dense, Experts, LayerSpec, ModelConfig, Norms

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Keys by which some models compute something else, each with the value that changes nothing. A family that has a
# default for one of them reads it.
NEUTRAL_VALUES: dict[str, Any] = {
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "num_experts": 0,
    "num_local_experts": 0,
    "partial_rotary_factor": 1,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


def read_as(family: Family, settings: Settings) -> ModelConfig:
    settings.refuse_changed({key: value for key, value in NEUTRAL_VALUES.items() if key not in family.defaults})
    return family.read(settings.over(family.defaults))


def read_inner(families: Sequence[Family], settings: Settings) -> ModelConfig:
    """The text model of a multimodal one, which keeps the outer `model_type`. The first family is the default."""
    text, by_type = settings.section("text_config"), {family.model_type: family for family in families}
    family = by_type[text.choice("model_type", tuple(by_type), families[0].model_type)]
    outer = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings")
    return read_as(family, text.updated({key: settings.get(key) for key in outer if key in settings}))


def llama(settings: Settings, rope: Scaled | None = None, act: Activation | None = None) -> ModelConfig:
    """A family that spells its rotary settings or its activation otherwise gives them."""
    mixer = attention(settings)
    rope = rope or read_rope(settings, mixer.head_size)
    layer = LayerSpec(
        dataclasses.replace(mixer, rope=rope.rope),
        Dense(settings.count("intermediate_size"), act or activation(settings)),
        Norms(settings.positive("rms_norm_eps", 1e-6)),
    )
    return decoder(settings, layer, extended_context=rope.extended_context)


def decoder(settings: Settings, layer: LayerSpec, **fields: Any) -> ModelConfig:
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return ModelConfig(
        model_type=settings.text("model_type"),
        vocab_size=settings.count("vocab_size"),
        hidden_size=settings.count("hidden_size"),
        layers=repeated(layer, settings, "num_hidden_layers"),
        max_position_embeddings=settings.count("max_position_embeddings"),
        tie_word_embeddings=settings.flag("tie_word_embeddings", False),
        dtype=dtype if dtype in FLOAT_TYPES else None,
        **fields,
    )


def attention(settings: Settings) -> Attention:
    heads = settings.count("num_attention_heads")
    head_size = settings.count("head_dim", settings.count("hidden_size") // heads)
    return Attention(heads, settings.count("num_key_value_heads", heads), head_size)


def biases(settings: Settings) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "out_bias"), settings.flag("attention_bias", False))


def activation(settings: Settings, key: str = "hidden_act", default: str = "silu") -> Activation:
    return ACTIVATIONS[settings.choice(key, tuple(ACTIVATIONS), default)]


def experts(settings: Settings, size_key: str, **fields: Any) -> Experts:
    count = settings.count("num_local_experts" if "num_local_experts" in settings else "num_experts")
    return Experts(
        count, settings.count("num_experts_per_tok"), settings.count(size_key), activation(settings), **fields
    )


def layer_types(settings: Settings, config: ModelConfig, known: tuple[str, ...]) -> list[str]:
    """Empty if the config does not list them."""
    kinds = settings.texts("layer_types", [])
    if set(kinds) - set(known):
        raise settings.unsupported("layer_types", f"qjax runs only {' and '.join(known)}")
    if "layer_types" in settings and len(kinds) != len(config.layers):
        raise settings.invalid("layer_types", "a list with an entry for each layer")
    return kinds


def with_window(settings: Settings, config: ModelConfig, slides: Callable[[int], bool]) -> ModelConfig:
    """`slides` is the family's rule, which `layer_types` overrides."""
    kinds = layer_types(settings, config, ("full_attention", "sliding_attention"))
    layers = [kind == "sliding_attention" for kind in kinds] or list(map(slides, range(len(config.layers))))
    window = settings.count("sliding_window", None) if any(layers) else None
    return changed(config, lambda layer: layers[layer], mixer={"window": window})


def without_window(settings: Settings, config: ModelConfig) -> ModelConfig:
    """Programs disagree on what a window means in a family that has none."""
    reason = f"{config.model_type} models have no sliding window"
    if set(settings.texts("layer_types", [])) - {"full_attention"}:
        raise settings.unsupported("layer_types", reason)
    context = config.max_position_embeddings
    if "layer_types" not in settings and settings.count("sliding_window", context) < context:
        raise settings.unsupported("sliding_window", reason)
    return config
