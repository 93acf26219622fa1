"""Ministral 3, and the multimodal model around it or around Mistral Small 3."""

import dataclasses
import functools

from checkpoints_convert.families.common import gguf, hf, hf_rope
from checkpoints_convert.families.common.family import VISION, Architecture, Family, changed, wrapped
from checkpoints_convert.families.mistral import MISTRAL
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import ModelConfig, Sharpening

_BETA, _TEMPERATURE = "llama_4_scaling_beta", "attention.temperature_scale"
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384} | {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


def _read(settings: Settings) -> ModelConfig:
    settings = hf_rope.with_default(settings, _YARN)
    config, scaling = MISTRAL.read(hf_rope.without(settings, _BETA)), hf_rope.scaling_of(settings)
    if not scaling.get(_BETA):
        return config
    sharpening = Sharpening(scaling.positive(_BETA), scaling.count("original_max_position_embeddings"))
    return changed(config, mixer={"sharpening": sharpening})


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    config = gguf.llama(settings, pool)
    rope, strength = config.attention[0].rope, settings.unless_zero(_TEMPERATURE)
    assert rope is not None
    below = gguf.yarn_magnitude(settings, settings.unless_zero(gguf.LOG_MULTIPLIER) or 0)
    period = settings.count("rope.scaling.original_context_length", config.max_position_embeddings)
    sharpening = Sharpening(strength, period) if strength else None
    rope = dataclasses.replace(rope, magnitude=rope.magnitude / below)
    return changed(config, mixer={"rope": rope, "sharpening": sharpening})


_TEXT = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    _read,
    {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
)
_WRAPPED = wrapped(
    _TEXT, "mistral3", "Mistral3ForConditionalGeneration", functools.partial(hf.read_inner, [MISTRAL, _TEXT])
)._replace(skipped=VISION)
FAMILIES = (_TEXT._replace(prefixes=_WRAPPED.prefixes), _WRAPPED)
ARCHITECTURES = (
    Architecture("mistral3", _read_gguf, (_TEMPERATURE, gguf.LOG_MULTIPLIER), order=gguf.halves_from_pairs),
)
