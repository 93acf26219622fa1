"""Writers name the same tensors differently. They are renamed to the one spelling of each family."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.spec import ModelConfig

# transformers 5 can save all of a layer's experts in one tensor, with a scale beside it.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(\.\w+|_\w+|)")


def renamed(tensors: Iterable[RawTensor], config: ModelConfig) -> list[RawTensor]:
    if config.num_experts:
        tensors = (each for tensor in tensors for each in _unstacked(tensor, config.num_experts))
    family = FAMILIES[config.model_type]

    def rename(name: str) -> str:
        name = family.with_our_prefix(name)
        for ours, other in family.spellings:
            name = name.replace(other, ours)
        return name

    return [dataclasses.replace(tensor, name=rename(tensor.name)) for tensor in tensors]


def other_paths(path: str, config: ModelConfig) -> tuple[str, ...]:
    """What else a quantization config may call this module."""
    family = FAMILIES[config.model_type]
    others = [other + path[len(ours) :] for ours, other in family.prefixes if path.startswith(ours)]
    respelled = path
    for ours, other in family.spellings:
        respelled = respelled.replace(ours, other)
    return tuple(others if respelled == path else [*others, respelled])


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
