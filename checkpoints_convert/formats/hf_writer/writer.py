"""Writing a checkpoint's config, shards and tokenizer."""

import dataclasses
import itertools
import json
import math
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from checkpoints_convert import spec
from checkpoints_convert.checkpoint import Checkpoint, KVScales
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.files.repository import open_folder
from checkpoints_convert.formats.common.generation import write_generation_config
from checkpoints_convert.formats.compressed_tensors.writer import (
    Arrays,
    Keys,
    Layer,
    cache_scheme,
    compressed,
    quantization_config,
    transformers_expands,
)
from checkpoints_convert.formats.hf.kv_scales import KEY_ROLES
from checkpoints_convert.formats.hf.reader import read_checkpoint
from checkpoints_convert.formats.hf_writer.config import describe
from checkpoints_convert.formats.hf_writer.folder import replace_files
from checkpoints_convert.formats.hf_writer.modules import (
    ADVICE,
    Module,
    biased_tensors,
    head_modules,
    holds_only_stacks,
    modules,
)
from checkpoints_convert.formats.saved.arrays import SHARD_BYTES
from checkpoints_convert.spec import ModelConfig
from checkpoints_convert.tokenizers.writer import write_tokenizer
from pallas_kernels import QuantizedArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def write_hf_folder(folder: Path, checkpoint: Checkpoint, tokenizer: "PreTrainedTokenizerBase | None") -> None:
    """Reads the tensors one at a time: once to refuse what the format lacks, and again to write them."""
    try:
        keys, written = describe(_with_a_float_tie(checkpoint), biased_tensors(checkpoint))
        cache = _cache_scales(checkpoint.kv_scales, written)
        quantization, group_sizes = _quantization(checkpoint, written, cache)
    except ValueError as error:
        raise ValueError(f"This model cannot be saved with format='hf': {error}.") from None
    generation = write_generation_config(checkpoint.generation)
    tokens = {key: getattr(tokenizer, key, None) for key in ("bos_token_id", "pad_token_id")}
    # Absent, they would be those of the family's first model. torch refuses a padding token beyond the embeddings.
    tokens = {key: None if token is None or token >= written.vocab_size else token for key, token in tokens.items()}
    keys |= tokens | {"eos_token_id": generation.get("eos_token_id")}
    keys |= dict.fromkeys(("dtype", "torch_dtype"), checkpoint.config.dtype)
    keys |= {"quantization_config": quantization} if quantization else {}
    keys |= {FAMILIES[written.model_type].head_count_key: 1} if checkpoint.open_head else {}

    def stacks(experts: Any) -> bool:
        if isinstance(experts, QuantizedArray):
            return quantization is not None and quantization["quant_method"] == "mxfp4"
        # In a quantized model, transformers would take single float experts for quantized ones.
        return quantization is not None or holds_only_stacks(written)

    def write(draft: Path) -> None:
        _write_json(draft / "config.json", keys)
        _write_json(draft / "generation_config.json", tokens | generation)
        if tokenizer is not None:
            write_tokenizer(tokenizer, draft)
        each = itertools.chain(modules(checkpoint, written, stacks), head_modules(checkpoint, written))
        _write_shards(draft, itertools.chain((_arrays(module, group_sizes) for module in each), [cache]))
        # What could not be loaded must not replace an earlier save.
        if open_head := read_checkpoint(open_folder(draft)).open_head:
            open_head()

    replace_files(folder, write)


def _with_a_float_tie(checkpoint: Checkpoint) -> ModelConfig:
    """transformers cannot tie packed matrices, so the head gets a copy of the codes."""
    config = checkpoint.config
    if config.tie_word_embeddings and isinstance(
        checkpoint.tensors[config.weight_name(config.head)].read(), QuantizedArray
    ):
        return dataclasses.replace(config, tie_word_embeddings=False)
    return config


def _layer(module: Module, group_sizes: Mapping[int, int]) -> Layer:
    weight, is_embedding = module.weight, module.tensor.kind == "embedding"
    try:
        if not isinstance(weight, QuantizedArray):
            raise ValueError("rounded inputs beside float weights")
        divisor = math.gcd(weight.shape[1], group_sizes.get(weight.scheme.group_size or 0, 0))
        return compressed(weight, module.inputs, is_embedding=is_embedding, divisor=divisor)
    except ValueError as error:
        reason = f"{module.tensor.path} is {module.source}, and compressed-tensors has no {error}"
        raise ValueError(f"{reason}. {ADVICE}") from None


def _is_quantized(module: Module) -> bool:
    return isinstance(module.weight, QuantizedArray) or module.inputs is not None


def _quantization(checkpoint: Checkpoint, written: ModelConfig, cache: Arrays) -> tuple[Keys | None, dict[int, int]]:
    """The config, and for each size of group that leaves a partial one in some row, the size that is written.

    All matrices with that size get the new one, since several readers take only one scheme for a model.
    """
    groups: dict[str, Keys] = {}
    floats = dict.fromkeys([written.head.path] * written.tie_word_embeddings)
    smaller: dict[int, int] = {}
    while True:
        assumed = dict(smaller)
        own = modules(checkpoint, written, stacks=lambda experts: False)
        for module in itertools.chain(own, head_modules(checkpoint, written)):
            if _is_quantized(module):
                groups[module.tensor.path] = _layer(module, assumed).group
                if (size := module.weight.scheme.group_size) and module.weight.shape[1] % size:
                    smaller[size] = math.gcd(smaller.get(size, size), module.weight.shape[1])
            elif module.tensor.multiplies:
                floats[module.tensor.path] = None
        if smaller == assumed:
            break
    if not groups and not cache:
        return None, smaller
    experts = {path for each in spec.tensors(written) if each.kind == "experts" for path in each.unstacked}
    forms = [(groups[path]["format"], groups[path]["input_activations"]) for path in groups if path in experts]
    is_mxfp4 = not cache and groups.keys() == experts and all(form == ("mxfp4-pack-quantized", None) for form in forms)
    if is_mxfp4 and FAMILIES[written.model_type].interleaves:  # as gpt-oss is published
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(floats)}, smaller
    if forms and (holds_only_stacks(written) or not transformers_expands([groups.get(path) for path in experts])):
        warnings.warn(
            "transformers 5.27 cannot read experts of this family that are quantized like these, and may run with "
            "wrong weights. For it, save with dequantize=True, or quantize by a scheme that docs/saving.md lists.",
            stacklevel=5,
        )
    embeddings = [each.path for each in spec.tensors(written) if each.kind == "embedding"]
    scheme = cache_scheme(by_head=any(scales.size > 1 for scales in cache.values())) if cache else None
    return quantization_config(groups, floats, embeddings) | {"kv_cache_scheme": scheme}, smaller


def _cache_scales(scales: KVScales | None, written: ModelConfig) -> Arrays:
    """One for each head, unless every layer's heads agree."""
    if scales is None:
        return {}
    heads = {layer: mixer.kv_heads for layer, mixer in written.attention.items()}
    found = {
        f"{each.path.rpartition('.')[0]}.{part}_scale": getattr(scales, part)[each.layer, : heads[each.layer]]
        for each in spec.tensors(written)
        for part in "kv"
        if each.role in KEY_ROLES and each.layer is not None
    }
    by_head = any(len(set(row)) > 1 for row in found.values())
    return {name: row[:, None, None] if by_head else row[:1] for name, row in found.items()}


def _arrays(module: Module, group_sizes: Mapping[int, int]) -> Arrays:
    path = module.tensor.path
    arrays = {} if module.bias is None else {f"{path}.bias": module.bias}
    if not _is_quantized(module):
        return arrays | {module.tensor.name: module.weight}
    return arrays | {f"{path}.{name}": array for name, array in _layer(module, group_sizes).arrays().items()}


def _write_shards(folder: Path, parts: Iterable[Arrays]) -> None:
    """A module's tensors stay in one shard. Shards get their names once it is known how many there are."""
    shards: list[list[str]] = []
    pending: Arrays = {}
    size = total = 0

    def flush() -> None:
        safetensors.numpy.save_file(pending, path := folder / f"shard-{len(shards)}", {"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # the library's files are for their owner alone
        shards.append(list(pending))
        pending.clear()

    for arrays in parts:
        added = sum(array.nbytes for array in arrays.values())
        if pending and size + added > SHARD_BYTES and added:
            flush()
            size = 0
        pending.update({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        size, total = size + added, total + added
    flush()
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for index, file in enumerate(files):
        (folder / f"shard-{index}").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True, allow_nan=False) + "\n", encoding="utf-8")
