"""`config.json`, read into a `ModelConfig` or refused."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.families import rope
from checkpoints_convert.families.paths import OPT_PATHS, family_paths
from checkpoints_convert.families.rope_config import read_rope, read_two_ropes
from checkpoints_convert.files.settings import Settings, is_integer
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES
from checkpoints_convert.modules import check_experts, check_heads, layers_where, window_fields
from checkpoints_convert.spec import ModelConfig

ACTIVATIONS: dict[str, Any] = {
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
PATHS = ModulePaths()


class Architecture(NamedTuple):
    """`biased` names the linear layers, relative to a decoder layer, whose bias must be stored."""

    config: ModelConfig
    biased: tuple[str, ...] = ()

    @property
    def paths(self) -> ModulePaths:
        return family_paths(self.config)


class Family(NamedTuple):
    """`defaults` are what its config class in transformers gives to absent keys."""

    torch_class: str
    read: Callable[[Settings], Architecture]
    defaults: Mapping[str, Any]


def read_architecture(settings: Settings) -> Architecture:
    family = FAMILIES[settings.choice("model_type", tuple(FAMILIES))]
    classes = [name.lower() for name in settings.texts("architectures", [])]
    if classes and family.torch_class.lower() not in classes:
        raise settings.unsupported("architectures", f"of this family, qjax runs only {family.torch_class}")
    return _read_as(family, settings)


def _read_as(family: Family, settings: Settings) -> Architecture:
    settings.refuse_changed({key: value for key, value in NEUTRAL_VALUES.items() if key not in family.defaults})
    architecture = family.read(settings.over(family.defaults))
    if chunks := settings.section("dual_chunk_attention_config"):
        return architecture._replace(config=_within_one_chunk(architecture.config, chunks))
    return architecture


def _within_one_chunk(config: ModelConfig, chunks: Settings) -> ModelConfig:
    """The context over which Qwen's dual chunk attention is ordinary attention. Beyond it, positions are reused."""
    chunks.refuse_changed({"sparse_attention_enabled": False})
    size, local = chunks.count("chunk_size"), chunks.count("local_size")
    if local >= size:
        raise chunks.invalid("local_size", f"less than chunk_size, {size}")
    limit = min(size, 2 * (size - local), chunks.count("original_max_position_embeddings", size))
    context = min(config.max_position_embeddings, limit)
    extension = rope.extension(min(config.longest_context, limit), context)
    return dataclasses.replace(config, max_position_embeddings=context, **extension)


def _llama(settings: Settings) -> Architecture:
    mlp = (*PATHS.mlp_in, PATHS.mlp_out) if settings.flag("mlp_bias", False) else ()
    return Architecture(_without_window(settings, _rotary_config(settings)), _attention_biases(settings) + mlp)


def _mistral(settings: Settings) -> Architecture:
    return Architecture(_rotary_config(settings, **_window(settings, lambda layer: True)))


def _mixtral(settings: Settings) -> Architecture:
    experts = _experts(settings, "intermediate_size") | {"norm_topk_prob": True}
    return Architecture(_rotary_config(settings, **_window(settings, lambda layer: True), **experts))


def _phi3(settings: Settings) -> Architecture:
    rotary = read_rope(settings, _head_dim(settings), is_phi=True)
    return Architecture(_rotary_config(settings, **rotary, **_window(settings, lambda layer: True)))


def _qwen2(settings: Settings) -> Architecture:
    window = _qwen_window(settings, lambda layer, limit: layer >= limit)
    return Architecture(_rotary_config(settings, **window), PATHS.qkv)


def _qwen3(settings: Settings) -> Architecture:
    window = _qwen_window(settings, lambda layer, limit: layer >= limit)
    return Architecture(_rotary_config(settings, qk_norm=True, **window), _attention_biases(settings))


def _qwen2_moe(settings: Settings) -> Architecture:
    config = _rotary_config(
        settings,
        **_qwen_window(settings, lambda layer, limit: layer < limit and layer % 2 == 0),
        **_qwen_experts(settings),
        shared_expert_intermediate_size=settings.count("shared_expert_intermediate_size"),
    )
    return Architecture(config, PATHS.qkv if settings.flag("qkv_bias", True) else ())


def _qwen3_moe(settings: Settings) -> Architecture:
    window = _qwen_window(settings, lambda layer, limit: True)
    config = _rotary_config(settings, qk_norm=True, **window, **_qwen_experts(settings))
    return Architecture(config, _attention_biases(settings))


def _gemma(settings: Settings) -> Architecture:
    # The first releases wrote "gelu" for the tanh form, which is the only one that Gemma has.
    for key in ("hidden_act", "hidden_activation"):
        settings.choice(key, ("gelu", "gelu_pytorch_tanh"), "gelu")
    config = _rotary_config(settings, hidden_act="gelu_tanh", **_gemma_fields(settings))
    return Architecture(_without_window(settings, config), _attention_biases(settings))


def _gemma2(settings: Settings) -> Architecture:
    return _later_gemma(settings, 2, attention_soft_cap=settings.positive("attn_logit_softcapping", None))


def _gemma3_text(settings: Settings) -> Architecture:
    period = settings.count("sliding_window_pattern", 6)
    return _later_gemma(settings, period, qk_norm=True, **read_two_ropes(settings, _head_dim(settings)))


def _gemma3(settings: Settings) -> Architecture:
    """The text model inside the multimodal one."""
    text = settings.section("text_config")
    text.choice("model_type", ("gemma3_text",), "gemma3_text")
    text.refuse_changed({"final_logit_softcapping": None})  # the model around it would not apply the cap
    outer = {key: settings.get(key) for key in ("model_type", "dtype", "torch_dtype", "tie_word_embeddings")}
    values = {**text.values, **{key: value for key, value in outer.items() if value is not None}}
    return _read_as(FAMILIES["gemma3_text"], dataclasses.replace(text, values=values))


def _opt(settings: Settings) -> Architecture:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    pre_norm = settings.flag("do_layer_norm_before", True)
    embedding_width = settings.count("word_embed_proj_dim", width)
    settings.refuse_changed({"layer_norm_elementwise_affine": True})
    if width % heads:
        raise settings.invalid("num_attention_heads", f"a divisor of hidden_size, {width}")
    config = ModelConfig(
        **_shared_fields(settings),
        intermediate_size=settings.count("ffn_dim"),
        num_key_value_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_eps=1e-5,
        pre_norm=pre_norm,
        final_norm=pre_norm and not settings.flag("_remove_final_layer_norm", False),
        word_embed_proj_dim=None if embedding_width == width else embedding_width,
        hidden_act=ACTIVATIONS[settings.choice("activation_function", tuple(ACTIVATIONS), "relu")],
        gated_mlp=False,
        position_offset=2,
    )
    linears = (*OPT_PATHS.qkv, OPT_PATHS.attention_out, *OPT_PATHS.mlp_in, OPT_PATHS.mlp_out)
    return Architecture(_without_window(settings, config), linears if settings.flag("enable_bias", True) else ())


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "dual_chunk_attention_config": None}
_QWEN_MOE = {**_QWEN, "num_local_experts": None}
_GEMMA = {"max_position_embeddings": 8192, "head_dim": 256, "tie_word_embeddings": True}
_LATER_GEMMA = {**_GEMMA, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _mistral, {**_MISTRAL, "sliding_window": 4096}),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        {**_MISTRAL, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_local_experts": None, "num_experts_per_tok": 2},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, _QWEN),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _qwen2_moe,
        {**_QWEN_MOE, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    ),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, {**_QWEN, "head_dim": 128}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        {**_QWEN_MOE, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768},
    ),
    "gemma": Family("GemmaForCausalLM", _gemma, {**_GEMMA, "num_key_value_heads": 16}),
    "gemma2": Family(
        "Gemma2ForCausalLM", _gemma2, {**_LATER_GEMMA, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    ),
    # Published multimodal configs leave out even the sizes that equal these.
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3_text,
        {**_LATER_GEMMA, "max_position_embeddings": 131072, "final_logit_softcapping": None, "vocab_size": 262208}
        | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8},
    ),
    "gemma3": Family("Gemma3ForConditionalGeneration", _gemma3, {}),
    "phi3": Family(
        "Phi3ForCausalLM",
        _phi3,
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1},
    ),
    "opt": Family("OPTForCausalLM", _opt, {"max_position_embeddings": 2048, "tie_word_embeddings": True}),
}


def _shared_fields(settings: Settings) -> dict[str, Any]:
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return {
        "model_type": settings.text("model_type"),
        "dtype": dtype if dtype in FLOAT_TYPES else None,
        "tie_word_embeddings": settings.flag("tie_word_embeddings", False),
        **{key: settings.count(key) for key in sizes},
    }


def _head_dim(settings: Settings) -> int:
    heads = settings.count("num_attention_heads")
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    check_heads(heads, settings.count("num_key_value_heads", heads), head_dim, settings.file)
    return head_dim


def _rotary_config(settings: Settings, **differences: Any) -> ModelConfig:
    """Llama, with the fields in which a family differs from it."""
    head_dim = _head_dim(settings)
    if "rope_frequencies" not in differences:
        differences |= read_rope(settings, head_dim)
    if "hidden_act" not in differences:
        differences["hidden_act"] = ACTIVATIONS[settings.choice("hidden_act", tuple(ACTIVATIONS), "silu")]
    return ModelConfig(
        **_shared_fields(settings),
        intermediate_size=settings.count("intermediate_size"),
        num_key_value_heads=settings.count("num_key_value_heads", settings.count("num_attention_heads")),
        head_dim=head_dim,
        norm_eps=settings.positive("rms_norm_eps", 1e-6),
        **differences,
    )


def _gemma_fields(settings: Settings) -> dict[str, Any]:
    return {"norm_adds_one": True, "embedding_scale": settings.count("hidden_size") ** 0.5}


def _later_gemma(settings: Settings, period: int, **differences: Any) -> Architecture:
    """Every `period`-th layer has no window."""
    config = _rotary_config(
        settings,
        hidden_act=ACTIVATIONS[settings.choice("hidden_activation", tuple(ACTIVATIONS), "gelu_pytorch_tanh")],
        output_norms=True,
        attention_scale=settings.positive("query_pre_attn_scalar") ** -0.5,
        logit_soft_cap=settings.positive("final_logit_softcapping", None),
        **_gemma_fields(settings),
        **_window(settings, lambda layer: (layer + 1) % period != 0),
        **differences,
    )
    return Architecture(config, _attention_biases(settings))


def _attention_biases(settings: Settings) -> tuple[str, ...]:
    return (*PATHS.qkv, PATHS.attention_out) if settings.flag("attention_bias", False) else ()


def _window(settings: Settings, slides: Callable[[int], bool]) -> dict[str, Any]:
    """`slides` is the family's rule, which `layer_types` overrides."""
    layers = layers_where(settings, "num_hidden_layers", slides)
    if "layer_types" in settings:
        kinds = settings.texts("layer_types")
        if set(kinds) - {"full_attention", "sliding_attention"}:
            raise settings.unsupported("layer_types", "qjax runs only full_attention and sliding_attention")
        if len(kinds) != settings.count("num_hidden_layers"):
            raise settings.invalid("layer_types", "a list with an entry for each layer")
        layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    return window_fields(settings.count("sliding_window", None) if layers else None, layers)


def _qwen_window(settings: Settings, slides: Callable[[int, int], bool]) -> dict[str, Any]:
    """Qwen lists a window whether or not it is on. `slides` takes a layer and `max_window_layers`."""
    if not settings.flag("use_sliding_window", False):
        if "sliding_attention" in settings.texts("layer_types", []):
            raise settings.invalid("layer_types", "without sliding_attention unless use_sliding_window is true")
        return _window(settings, lambda layer: False)
    limit = settings.checked("max_window_layers", is_integer, "an integer", 28)
    return _window(settings, lambda layer: slides(layer, limit))


def _without_window(settings: Settings, config: ModelConfig) -> ModelConfig:
    """Programs disagree on what a window means in a family that has none."""
    reason = f"{config.model_type} models have no sliding window"
    if set(settings.texts("layer_types", [])) - {"full_attention"}:
        raise settings.unsupported("layer_types", reason)
    context = config.max_position_embeddings
    if "layer_types" not in settings and settings.count("sliding_window", context) < context:
        raise settings.unsupported("sliding_window", reason)
    return config


def _experts(settings: Settings, size_key: str) -> dict[str, Any]:
    count = settings.count("num_local_experts" if "num_local_experts" in settings else "num_experts")
    chosen = settings.count("num_experts_per_tok")
    check_experts(count, chosen, settings.file)
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": settings.count(size_key)}


def _qwen_experts(settings: Settings) -> dict[str, Any]:
    def are_layers(value: Any) -> bool:
        return isinstance(value, list) and all(map(is_integer, value))

    listed = settings.checked("mlp_only_layers", are_layers, "a list of layer numbers", [])
    step = settings.count("decoder_sparse_step", 1)
    dense = layers_where(settings, "num_hidden_layers", lambda layer: layer in listed or (layer + 1) % step != 0)
    normalized = settings.flag("norm_topk_prob", False)
    return _experts(settings, "moe_intermediate_size") | {"dense_layers": dense, "norm_topk_prob": normalized}
