"""A checkpoint's tensors as the modules of transformers: under its names, fused or an expert at a time."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from checkpoints_convert import spec
from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.spec import ModelConfig, Tensor
from pallas_kernels import InputQuantizer, QuantizedArray, can_concatenate, concatenate_rows, each_expert

Roles = Mapping[tuple[int | None, str], Tensor]
ADVICE = "Pass dequantize=True (--dequantize) to write floats"


class Module(NamedTuple):
    """`tensor` has its path in the written model, and `source` is the form that it was stored in."""

    tensor: Tensor
    source: str
    weight: Any
    bias: np.ndarray | None = None
    inputs: InputQuantizer | None = None


def biased_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    """Some quantizers give every layer a bias of zeros, which needs no place."""
    stored, config = checkpoint.tensors, checkpoint.config
    found = (each for each in (*spec.tensors(config), config.head) if f"{each.path}.bias" in stored)
    return [each for each in found if each.biased or np.asarray(stored[f"{each.path}.bias"].read()).any()]


def holds_only_stacks(config: ModelConfig) -> bool:
    """Whether transformers has no names for this family's single experts."""
    return FAMILIES[config.model_type].interleaves or any(getattr(each.mlp, "own_norms", 0) for each in config.layers)


def modules(checkpoint: Checkpoint, written: ModelConfig, stacks: Callable[[Any], bool]) -> Iterator[Module]:
    """Each is read when its turn comes. Experts whose weights `stacks` accepts stay as transformers holds them."""
    config, family = checkpoint.config, FAMILIES[written.model_type]
    ours = {(each.layer, each.role): each for each in (*spec.tensors(config), config.head)}

    def together(tensor: Tensor) -> object:
        return (
            (tensor.layer, tensor.fused.role) if tensor.fused and (family.fuses or tensor.kind == "experts") else tensor
        )

    for _, tensors in itertools.groupby(spec.tensors(written), together):
        parts = [_read(checkpoint, ours, each, written) for each in tensors]
        if parts[0].tensor.kind != "experts":
            yield parts[0] if len(parts) == 1 else _fused(parts)
        elif all(stacks(part.weight) for part in parts):
            yield from _stacked(parts, family.interleaves)
        else:
            yield from (expert for part in parts for expert in _unstacked(part))


def head_modules(checkpoint: Checkpoint, written: ModelConfig) -> Iterator[Module]:
    """Of its head for drafting, if it has one. transformers runs none, so these experts are never stacked."""
    if checkpoint.open_head is not None:
        if (head := FAMILIES[written.model_type].own_head(written)) is None:
            raise ValueError(f"{written.model_type} has no place for its head for drafting. Load it with draft=None")
        yield from modules(checkpoint.open_head(), head, stacks=lambda experts: False)


def _read(checkpoint: Checkpoint, roles: Roles, tensor: Tensor, written: ModelConfig) -> Module:
    config, stored = checkpoint.config, checkpoint.tensors
    if (ours := roles.get((tensor.layer, tensor.role))) is None:
        return _joined_latent(checkpoint, roles, tensor)
    entry = stored[config.weight_name(ours)]
    weight: Any = entry.read()
    if tensor.kind == "norm" and (shift := config.norms_of(ours).adds_one - written.norms_of(tensor).adds_one):
        weight = weight.astype(np.float32) + shift  # GGUF has the 1 added already
    if tensor.role == "delta.conv":
        weight = weight[:, None]
    bias: Any = stored[f"{ours.path}.bias"].read() if f"{ours.path}.bias" in stored else None
    if tensor.biased and bias is None:  # one key gives several layers theirs
        bias = np.zeros(tensor.shape[0], np.float32)
    inputs = checkpoint.input_schemes.get(ours.path)
    return Module(tensor, entry.source, weight, bias if tensor.biased else None, inputs)


def _joined_latent(checkpoint: Checkpoint, roles: Roles, tensor: Tensor) -> Module:
    """GGUF has what gives each head's keys apart from what gives its values, and transposed."""
    stored = [checkpoint.tensors[roles[tensor.layer, f"latent.{part}_up"].name] for part in "kv"]
    keys, values = (each.read() for each in stored)
    if isinstance(keys, QuantizedArray) or isinstance(values, QuantizedArray):
        raise ValueError(f"{tensor.path} is {stored[0].source}, in two parts whose groups run different ways. {ADVICE}")
    heads, latent = tensor.cut.pieces or 1, tensor.shape[1]
    parts = keys.reshape(heads, latent, -1).swapaxes(1, 2), values.reshape(heads, -1, latent)
    return Module(tensor, stored[0].source, np.concatenate(parts, axis=1).reshape(tensor.shape))


def _fused(parts: list[Module]) -> Module:
    first, weights = parts[0], [part.weight for part in parts]
    tensor = first.tensor._replace(path=first.tensor.fused_path)
    packed = [each for each in weights if isinstance(each, QuantizedArray)]
    rounding = {(jax.tree.structure(part.inputs), *map(float, jax.tree.leaves(part.inputs))) for part in parts}
    if len(rounding) > 1 or (packed and sum(can_concatenate(packed[0], each) for each in packed) < len(parts)):
        raise ValueError(
            f"the parts of {tensor.path} are not quantized alike, and transformers holds them as one. {ADVICE}"
        )
    bias = None if first.bias is None else np.concatenate([np.asarray(part.bias) for part in parts])
    weight = concatenate_rows(packed) if packed else np.concatenate(weights)
    return first._replace(tensor=tensor, weight=weight, bias=bias)


def _stacked(parts: list[Module], interleaves: bool) -> Iterator[Module]:
    """With `interleaves`, gates and ups take turns, and floats are transposed. Packed ones are then MXFP4."""
    first, count = parts[0], parts[0].tensor.experts

    def joined(suffix: str, arrays: Iterable[Any]) -> Module:
        by_expert = [each.reshape(count, -1, *each.shape[1:]) for each in arrays]
        whole = np.stack(by_expert, axis=1 + interleaves).reshape(count, -1, *by_expert[0].shape[2:])
        tensor = first.tensor._replace(path=first.tensor.fused_path, suffix=suffix)
        return Module(tensor, first.source, whole.swapaxes(1, 2) if interleaves and not suffix else whole)

    if isinstance(first.weight, QuantizedArray):
        codes = (np.ascontiguousarray(part.weight.planes[0]).view(np.uint8) for part in parts)
        yield joined("_blocks", (each.reshape(len(each), -1, 16) for each in codes))
        scales = (np.asarray(part.weight.scale[0].values, np.float32) for part in parts)
        yield joined("_scales", (each.astype("float8_e8m0fnu").view(np.uint8) for each in scales))
    else:
        yield joined("", (part.weight for part in parts))
    if first.bias is not None:
        yield joined("_bias", (part.bias for part in parts))


def _unstacked(stack: Module) -> Iterator[Module]:
    count = stack.tensor.experts
    biases = [None] * count if stack.bias is None else each_expert(stack.bias, count)
    for index, (path, weight) in enumerate(zip(stack.tensor.unstacked, each_expert(stack.weight, count), strict=True)):
        inputs = jax.tree.map(operator.itemgetter(index), stack.inputs)
        yield Module(stack.tensor._replace(path=path), stack.source, weight, biases[index], inputs)
