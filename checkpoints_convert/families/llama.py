"""Llama 2 and 3. To GGUF, Mistral and Mixtral are Llamas too."""

from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family, changed
from checkpoints_convert.families.mistral import MIXTRAL_NAMES
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import ModelConfig


def _read(settings: Settings) -> ModelConfig:
    config = changed(hf.llama(settings), mixer=hf.biases(settings), mlp={"bias": settings.flag("mlp_bias", False)})
    return hf.without_window(settings, config)


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    config = gguf.llama(settings, pool)
    if not settings.get("expert_count"):
        return config
    return changed(config, mlp=gguf.experts(settings, config.intermediate_size, normalizes=True)).named(MIXTRAL_NAMES)


FAMILIES = (Family("llama", "LlamaForCausalLM", _read, {"max_position_embeddings": 2048}),)
ARCHITECTURES = (Architecture("llama", _read_gguf, gguf.EXPERT_KEYS, order=gguf.halves_from_pairs),)
