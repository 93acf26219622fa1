"""Gemma 3, alone or inside its multimodal model, and as Ollama keeps it."""

import dataclasses

from checkpoints_convert.families.common import gguf, hf, hf_rope, rope
from checkpoints_convert.families.common.family import VISION, Architecture, Family, changed, wrapped
from checkpoints_convert.families.gemma import LATER_DEFAULTS, later_gemma, later_gguf
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import ModelConfig, Rope

_VISION_KEYS = ("gemma3.vision.", "gemma3.mm.")
_RENAMED = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_ONLY_OLLAMAS = (*_VISION_KEYS, *_RENAMED, "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token")
_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
# Ollama keeps its own template in another file. Gemma has no system turn: that text opens the first user's.
_GEMMA_TEMPLATE = r"""{{ bos_token }}
{%- set system = messages[:1] if messages[0].role == 'system' else [] %}
{%- for message in messages[system | length:] %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {{- system[0].content + '\n\n' if system and loop.first else '' }}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


def _text(settings: Settings) -> ModelConfig:
    parameters, size = settings.section("rope_parameters"), hf.attention(settings).head_size
    if parameters.values.keys() - {"full_attention", "sliding_attention"}:
        raise settings.unsupported("rope_parameters", "Gemma 3 needs them under full_attention and sliding_attention")
    full, local = parameters.section("full_attention"), parameters.section("sliding_attention")
    scaling = settings.section("rope_scaling") or full
    for section in (scaling, local):
        section.refuse_changed({"partial_rotary_factor": 1})
    theta = hf_rope.holder("rope_theta", scaling, full, settings).positive("rope_theta", 1e6)
    local_theta = local.positive("rope_theta", settings.positive("rope_local_base_freq", 10000.0))
    local.choice(hf_rope.kind_key(local), ("default", "linear", "llama3"), "default")
    period = settings.count("sliding_window_pattern", 6)
    config = later_gemma(settings, period, hf_rope.scaled(settings, scaling, size, theta), qk_norm=True)
    return _with_local_rope(config, hf_rope.scaled(settings, local, size, local_theta).rope)


def _multimodal(settings: Settings) -> ModelConfig:
    # The model around it would not apply the cap.
    settings.section("text_config").refuse_changed({"final_logit_softcapping": None})
    return hf.read_inner([_TEXT], settings)


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    """The default base is that of llama.cpp's converter and of Ollama."""
    config = later_gguf(settings.over({"rope.freq_base": 1e6}), pool, period=6, layers_of_27b=62, qk_norm=True)
    local = rope.base_frequencies(config.head_dim, settings.positive("rope.freq_base_swa", 10000.0))
    return _with_local_rope(config, rope.of(local))


def _with_local_rope(config: ModelConfig, local: Rope) -> ModelConfig:
    """The windowed layers have their own. The stated context has the others' scaling in it already."""
    mixers = config.attention
    own = changed(config, lambda layer: mixers[layer].window is not None, mixer={"rope": local})
    return dataclasses.replace(own, extended_context=None)


def _adapter_prefix(config: ModelConfig) -> str:
    """GGUF, which has no dtype, calls the text-only 270M and 1B "gemma3" too."""
    return "model.language_model." if config.dtype is not None or len(config.layers) > 26 else "model."


def _without_ollamas_ways(metadata: Settings) -> Settings:
    """Its converter spells some keys differently, and leaves others out."""
    if _EPSILON in metadata and not any(key.startswith(_ONLY_OLLAMAS) for key in metadata.values):
        return metadata
    values = {_RENAMED.get(key, key): each for key, each in metadata.values.items() if not key.startswith(_VISION_KEYS)}
    defaults = {_EPSILON: 1e-6, "tokenizer.ggml.add_space_prefix": False, "tokenizer.chat_template": _GEMMA_TEMPLATE}
    # Like Ollama, know the models by their sizes. The 4B, 12B and 27B lack their scaling, and the 1B has a false cap.
    layers, context = metadata.count("gemma3.block_count"), metadata.count("gemma3.context_length")
    if layers in (34, 48, 62) or context >= 131072:
        defaults["gemma3.rope.scaling.factor"] = 8.0
    if (layers, values.get("gemma3.final_logit_softcapping")) == (26, 30):
        del values["gemma3.final_logit_softcapping"]
    return Settings(defaults | values, metadata.file)


# Published multimodal configs leave out even the sizes that equal these.
_TEXT = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _text,
    {**LATER_DEFAULTS, "max_position_embeddings": 131072, "final_logit_softcapping": None, "vocab_size": 262208}
    | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8},
)
FAMILIES = (
    _TEXT,
    wrapped(_TEXT, "gemma3", "Gemma3ForConditionalGeneration", _multimodal)._replace(
        skipped=VISION, adapter_prefix=_adapter_prefix
    ),
)
_KEYS = (gguf.PATTERN, "final_logit_softcapping", "rope.freq_base_swa")
ARCHITECTURES = (Architecture("gemma3", _read_gguf, _KEYS, skipped=r"(v|mm)\..*", completed=_without_ollamas_ways),)
