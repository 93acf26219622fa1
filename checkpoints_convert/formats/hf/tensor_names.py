"""Writers name the same tensors differently. They are renamed to the one spelling of each family."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families.paths import MIXTRAL_PATHS, family_paths
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.spec import ModelConfig

# Multimodal Gemma 3's image encoder, and what brings its output to the text model's width.
VISION_TENSORS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"

# Pairs of our spelling and another writer's, as parts of a path.
_OPT = (("model.decoder.", "decoder."),)
_MULTIMODAL = (
    ("model.", "language_model.model."),
    ("model.", "model.language_model."),
    ("lm_head", "language_model.lm_head"),
)
_MIXTRAL = ((".block_sparse_moe.", ".mlp."), (".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj"))

# transformers 5 can save all of a layer's experts in one tensor, with a scale beside it.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(\.\w+|_\w+|)")


def renamed(tensors: Iterable[RawTensor], config: ModelConfig) -> list[RawTensor]:
    if config.num_experts:
        tensors = (each for tensor in tensors for each in _unstacked(tensor, config.num_experts))
    prefixes, parts = _prefixes(config), _parts(config)

    def rename(name: str) -> str:
        name = next((ours + name[len(other) :] for ours, other in prefixes if name.startswith(other)), name)
        for ours, other in parts:
            name = name.replace(other, ours)
        return name

    return [dataclasses.replace(tensor, name=rename(tensor.name)) for tensor in tensors]


def text_model_path(path: str) -> str:
    """A module's path without the wrapper that a multimodal model puts around it."""
    return next((ours + path[len(other) :] for ours, other in _MULTIMODAL if path.startswith(other)), path)


def other_paths(path: str, config: ModelConfig) -> tuple[str, ...]:
    """What else a quantization config may call this module."""
    others = [other + path[len(ours) :] for ours, other in _prefixes(config) if path.startswith(ours)]
    respelled = path
    for ours, other in _parts(config):
        respelled = respelled.replace(ours, other)
    return tuple(others if respelled == path else [*others, respelled])


def _prefixes(config: ModelConfig) -> tuple[tuple[str, str], ...]:
    return {"opt": _OPT, "gemma3": _MULTIMODAL}.get(config.model_type, ())


def _parts(config: ModelConfig) -> tuple[tuple[str, str], ...]:
    return _MIXTRAL if family_paths(config) == MIXTRAL_PATHS else ()


def _unstacked(tensor: RawTensor, count: int) -> Iterator[RawTensor]:
    match = _STACKED.fullmatch(tensor.name)
    if match is None:
        yield tensor
        return
    if tensor.shape[:1] != (count,):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but the config calls for {count} experts")
    experts, projection, suffix = match.groups()
    leaf = suffix[1:] if suffix.startswith(".") or suffix == "_activation_scale" else f"weight{suffix}"
    for index in range(count):
        yield dataclasses.replace(tensor.entry(index), name=f"{experts}.{index}.{projection}.{leaf}")
