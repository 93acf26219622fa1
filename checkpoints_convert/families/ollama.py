"""What Ollama's converter spells differently or leaves out, in the keys that llama.cpp's would have written."""

from checkpoints_convert.files.settings import Settings

# Gemma 3's image encoder, and what brings its output to the text model's width.
VISION_TENSORS = r"(v|mm)\..*"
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


def completed(metadata: Settings) -> Settings:
    """The metadata of a file from any other converter stays as it is."""
    if metadata.get("general.architecture") != "gemma3":
        return metadata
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
