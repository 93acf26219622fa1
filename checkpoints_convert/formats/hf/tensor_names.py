"""Writers name the same tensors differently. They are renamed to the one spelling of each family."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from checkpoints_convert.errors import CheckpointError, UnsupportedError
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.spec import ModelConfig

# transformers 5 can save all of a layer's experts in one tensor, with a scale beside it.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(\.\w+|_\w+|)")


def renamed(tensors: Iterable[RawTensor], config: ModelConfig) -> list[RawTensor]:
    family = FAMILIES[config.model_type]
    if config.num_experts:
        tensors = (each for tensor in tensors for each in _unstacked(tensor, config.num_experts, family.interleaves))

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


def _unstacked(tensor: RawTensor, count: int, interleaved: bool) -> Iterator[RawTensor]:
    match = _STACKED.fullmatch(tensor.name)
    if match is None:
        yield tensor
        return
    if tensor.shape[:1] != (count,):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but the config calls for {count} experts")
    experts, projection, suffix = match.groups()
    leaf = suffix[1:] if suffix.startswith(".") or suffix == "_activation_scale" else f"weight{suffix}"
    if interleaved and suffix not in ("", "_bias", "_blocks", "_scales"):
        raise UnsupportedError(f"{tensor}: of this family's stacked experts, qjax reads only floats and MXFP4")
    for index in range(count):
        parts = _apart(tensor.entry(index), projection, suffix) if interleaved else {projection: tensor.entry(index)}
        for name, part in parts.items():
            yield dataclasses.replace(part, name=f"{experts}.{index}.{name}.{'bias' if suffix == '_bias' else leaf}")


def _apart(expert: RawTensor, projection: str, suffix: str) -> dict[str, RawTensor]:
    """Gates and ups take turns. Floats, which have no suffix, are stored as [in, out]."""
    if not expert.shape:
        raise CheckpointError(f"{expert} has only one number for each expert")
    rows, *rest = expert.shape if suffix else expert.shape[::-1]
    names = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)

    def part(first: int) -> RawTensor:
        def decode() -> np.ndarray:
            return np.ascontiguousarray((expert.array() if suffix else expert.array().T)[first :: len(names)])

        return expert.derive(expert.dtype, (len(range(first, rows, len(names))), *rest), decode)

    return {name: part(first) for first, name in enumerate(names)}
