"""A file for each family of models: its keys in `config.json` and GGUF, its tensors' names, and its quirks."""

from checkpoints_convert.families import (
    deepseek,
    gemma,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    mistral3,
    opt,
    phi,
    qwen,
    qwen3_5,
    qwen_moe,
)
from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import ModelConfig

_FILES = (llama, mistral, mistral3, qwen, qwen_moe, qwen3_5, gemma, gemma3, gemma4, gpt_oss, deepseek, phi, opt)
FAMILIES: dict[str, Family] = {each.model_type: each for file in _FILES for each in file.FAMILIES}
ARCHITECTURES: dict[str, Architecture] = {each.name: each for file in _FILES for each in file.ARCHITECTURES}


def read_hf_config(settings: Settings) -> ModelConfig:
    family = FAMILIES[settings.choice("model_type", tuple(FAMILIES))]
    own, *classes = (
        name.lower().replace("_", "") for name in (family.torch_class, *settings.texts("architectures", []))
    )
    if classes and own not in classes:
        raise settings.unsupported("architectures", f"of this family, qjax runs only {family.torch_class}")
    with settings.blamed():
        return hf.read_as(family, settings)


def read_gguf_config(metadata: Settings, pool: TensorPool) -> ModelConfig:
    metadata.choice("general.type", ("model",), "model")
    architecture = ARCHITECTURES[metadata.choice("general.architecture", tuple(ARCHITECTURES))]
    with metadata.blamed():
        return gguf.read_as(architecture, metadata, pool)


def completed(metadata: Settings) -> Settings:
    """A GGUF file's metadata as llama.cpp's converter would have written it."""
    architecture = ARCHITECTURES.get(str(metadata.get("general.architecture")))
    return metadata if architecture is None else architecture.completed(metadata)
