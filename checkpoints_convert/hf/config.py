"""`config.json`, read into a `ModelConfig` or refused."""

from typing import Any, NamedTuple

from checkpoints_convert import rope
from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.modules import check_heads
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import FLOAT_TYPES

ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Keys by which relatives of these families compute something else, each with the value that changes nothing.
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

OPT_PATHS = ModulePaths(
    layers="model.decoder.layers",
    embed_tokens="model.decoder.embed_tokens",
    embed_positions="model.decoder.embed_positions",
    project_in="model.decoder.project_in",
    project_out="model.decoder.project_out",
    final_norm="model.decoder.final_layer_norm",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
)


class Architecture(NamedTuple):
    """`biased` names the linear layers, relative to a decoder layer, whose bias must be stored."""

    config: ModelConfig
    paths: ModulePaths
    biased: tuple[str, ...]


def read_architecture(settings: Settings) -> Architecture:
    model_type = settings.choice("model_type", tuple(FAMILIES))
    classes = [name.lower() for name in settings.texts("architectures", [])]
    if classes and f"{model_type}forcausallm" not in classes:
        raise settings.unsupported("architectures", f"qjax runs only the plain causal language model of {model_type}")
    _refuse_changed(settings, NEUTRAL_VALUES)
    architecture = FAMILIES[model_type](settings)
    _refuse_sliding_window(settings, architecture.config)
    return architecture


def _llama(settings: Settings) -> Architecture:
    paths = ModulePaths()
    mlp = (*paths.mlp_in, paths.mlp_out) if settings.flag("mlp_bias", False) else ()
    return Architecture(_rotary_config(settings, context=2048), paths, _attention_biases(settings) + mlp)


def _qwen2(settings: Settings) -> Architecture:
    return Architecture(_rotary_config(settings, context=32768), ModulePaths(), ModulePaths().qkv)


def _qwen3(settings: Settings) -> Architecture:
    config = _rotary_config(settings, context=32768, head_dim=128, qk_norm=True)
    return Architecture(config, ModulePaths(), _attention_biases(settings))


def _opt(settings: Settings) -> Architecture:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    pre_norm, embedding_width = (
        settings.flag("do_layer_norm_before", True),
        settings.count("word_embed_proj_dim", width),
    )
    _refuse_changed(settings, {"layer_norm_elementwise_affine": True})
    if width % heads:
        raise settings.invalid("num_attention_heads", f"a divisor of hidden_size, {width}")
    config = ModelConfig(
        **_shared_fields(settings),
        intermediate_size=settings.count("ffn_dim"),
        num_key_value_heads=heads,
        head_dim=width // heads,
        max_position_embeddings=settings.count("max_position_embeddings", 2048),
        tie_word_embeddings=settings.flag("tie_word_embeddings", True),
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
    return Architecture(config, OPT_PATHS, linears if settings.flag("enable_bias", True) else ())


FAMILIES = {"llama": _llama, "qwen2": _qwen2, "qwen3": _qwen3, "opt": _opt}


def _shared_fields(settings: Settings) -> dict[str, Any]:
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return {
        "model_type": settings.text("model_type"),
        "dtype": dtype if dtype in FLOAT_TYPES else None,
        **{key: settings.count(key) for key in sizes},
    }


def _rotary_config(
    settings: Settings, *, context: int, head_dim: int | None = None, qk_norm: bool = False
) -> ModelConfig:
    """Llama and its like. `context` and `head_dim` are the family's defaults for absent keys."""
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", head_dim or settings.count("hidden_size") // heads)
    check_heads(heads, kv_heads, head_dim, settings.file)
    return ModelConfig(
        **_shared_fields(settings),
        intermediate_size=settings.count("intermediate_size"),
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=settings.count("max_position_embeddings", context),
        tie_word_embeddings=settings.flag("tie_word_embeddings", False),
        norm_eps=settings.positive("rms_norm_eps", 1e-6),
        qk_norm=qk_norm,
        hidden_act=ACTIVATIONS[settings.choice("hidden_act", tuple(ACTIVATIONS), "silu")],
        rope_frequencies=tuple(_rope_frequencies(settings, head_dim).tolist()),
    )


def _rope_frequencies(settings: Settings, head_dim: int) -> rope.Frequencies:
    # transformers 5 keeps everything in rope_parameters. As there, a rope_scaling added by hand wins.
    parameters = settings.section("rope_parameters")
    scaling = settings.section("rope_scaling") or parameters
    _refuse_changed(scaling, {"partial_rotary_factor": 1, "mrope_section": None, "full_attention": None})
    theta_holder = next((holder for holder in (scaling, parameters) if "rope_theta" in holder), settings)
    frequencies = rope.base_frequencies(head_dim, theta_holder.positive("rope_theta", 10000.0))
    key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.choice(key, ("default", "linear", "llama3"), "default")
    if kind == "linear":
        return frequencies / scaling.positive("factor")
    if kind == "llama3":
        low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if high < low:
            raise scaling.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
        length = scaling.count("original_max_position_embeddings")
        return rope.llama3_scaled(
            frequencies, factor=scaling.positive("factor"), low_turns=low, high_turns=high, original_length=length
        )
    if key not in scaling and "factor" in scaling:
        raise scaling.invalid("rope_type", "given when there is a factor")
    return frequencies


def _attention_biases(settings: Settings) -> tuple[str, ...]:
    paths = ModulePaths()
    return (*paths.qkv, paths.attention_out) if settings.flag("attention_bias", False) else ()


def _refuse_changed(settings: Settings, neutral_values: dict[str, Any]) -> None:
    for key, neutral in neutral_values.items():
        if settings.get(key) not in (None, neutral):
            raise settings.unsupported(key, "this changes the model's arithmetic in a way that qjax does not implement")


def _refuse_sliding_window(settings: Settings, config: ModelConfig) -> None:
    if "layer_types" in settings:
        if set(settings.texts("layer_types")) - {"full_attention"}:
            raise settings.unsupported("layer_types", "qjax runs only full attention, with no sliding window")
        return
    window = settings.count("sliding_window", None)
    if config.model_type.startswith("qwen"):
        # Qwen lists a window whether or not it is on, and has one by default.
        window = window if "sliding_window" in settings.values else 4096
        full_layers = settings.checked("max_window_layers", lambda value: isinstance(value, int), "an integer", 28)
        if not settings.flag("use_sliding_window", False) or full_layers >= config.num_hidden_layers:
            return
    if window is not None and window < config.max_position_embeddings:
        raise settings.unsupported("sliding_window", "qjax runs only full attention, with no sliding window")
