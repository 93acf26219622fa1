"""OPT, with learned positions, layer norms and no gate."""

from checkpoints_convert.families.common import hf
from checkpoints_convert.families.common.family import Family
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.spec import Attention, Dense, LayerSpec, ModelConfig, Norms

_NAMES = {
    **{
        role: f"model.decoder.{role}"
        for role in ("layers", "embed_tokens", "embed_positions", "project_in", "project_out")
    },
    "final_norm": "model.decoder.final_layer_norm",
    "mixer_norm": "self_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "o": "self_attn.out_proj",
    "up": "fc1",
    "down": "fc2",
}


def _read(settings: Settings) -> ModelConfig:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    before, bias = settings.flag("do_layer_norm_before", True), settings.flag("enable_bias", True)
    embedding_width = settings.count("word_embed_proj_dim", width)
    settings.refuse_changed({"layer_norm_elementwise_affine": True})
    if width % heads:
        raise settings.invalid("num_attention_heads", f"a divisor of hidden_size, {width}")
    layer = LayerSpec(
        Attention(heads, heads, width // heads, qkv_bias=bias, out_bias=bias),
        Dense(
            settings.count("ffn_dim"), hf.activation(settings, "activation_function", "relu"), gated=False, bias=bias
        ),
        Norms(1e-5, centred=True, before=before),
    )
    config = hf.decoder(
        settings,
        layer,
        final_norm=before and not settings.flag("_remove_final_layer_norm", False),
        word_embed_proj_dim=None if embedding_width == width else embedding_width,
        position_offset=2,
    )
    return hf.without_window(settings, config).named(_NAMES)


_DEFAULTS = {"max_position_embeddings": 2048, "tie_word_embeddings": True}
FAMILIES = (Family("opt", "OPTForCausalLM", _read, _DEFAULTS, prefixes=(("model.decoder.", "decoder."),)),)
ARCHITECTURES = ()
