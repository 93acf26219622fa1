"""The files of one GGUF model, read into a `Checkpoint`."""

import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np

from checkpoints_convert.checkpoint import Checkpoint, StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import ARCHITECTURES, completed, read_gguf_config
from checkpoints_convert.families.common.family import Architecture, Order
from checkpoints_convert.files.gguf_container import Header, map_tensors, read_header
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.files.weight_file import WeightFile
from checkpoints_convert.formats.common import row_ranges
from checkpoints_convert.formats.common.generation import read_gguf_generation
from checkpoints_convert.formats.gguf.block_types import BLOCK_TYPES
from checkpoints_convert.formats.gguf.tensors import stored_tensor, with_columns
from checkpoints_convert.spec import ModelConfig, MtpConfig, Tensor, tensors
from checkpoints_convert.tokenizers.vocabulary import end_token_ids

MATRIX_TYPES = (*FLOAT_TYPES, *BLOCK_TYPES)


def read_checkpoint(parts: list[WeightFile]) -> Checkpoint:
    # The first part is parsed last, so that it is the header still at hand for the tokenizer.
    headers = [read_header(file) for file in reversed(parts)][::-1]
    for number, header in enumerate(headers):
        _check_part(header, number, len(parts))
    metadata = completed(headers[0].metadata)
    pool = TensorPool(str(parts[0].path), (tensor for part in map(map_tensors, parts, headers) for tensor in part))
    config = read_gguf_config(metadata, pool)
    stored = dict(entry for tensor in tensors(config) for entry in _take(pool, tensor, config))
    pool.skip(ARCHITECTURES[config.model_type].skipped)
    pool.check_all_used()
    has_head = f"blk.{len(config.layers)}.nextn.eh_proj.weight" in pool
    return Checkpoint(
        config,
        stored,
        generation=read_gguf_generation(metadata, end_token_ids(metadata)),
        open_head=functools.partial(_own_head, pool, config) if has_head else None,
    )


def _own_head(pool: TensorPool, model: ModelConfig) -> Checkpoint:
    """The block after the model's, read as if it had a file of its own."""
    prefix = f"blk.{len(model.layers)}."

    def alone(name: str) -> RawTensor:
        own = name.removeprefix(prefix).replace("shared_head_norm", "output_norm")
        return dataclasses.replace(
            pool.peek(name), name=own.removeprefix("nextn.") if own.startswith("nextn.") else f"blk.0.{own}"
        )

    own_pool = TensorPool(f"{pool.label}, in {prefix}", (alone(name) for name in pool.names if name.startswith(prefix)))
    config = MtpConfig.of(model)
    return Checkpoint(config, dict(entry for tensor in tensors(config) for entry in _take(own_pool, tensor, config)))


def _check_part(header: Header, number: int, count: int) -> None:
    metadata = header.metadata
    found = metadata.get("split.no") or 0, metadata.get("split.count") or 1
    if found != (number, count):
        raise CheckpointError(
            f"{metadata.file} has split.no {found[0]} and split.count {found[1]}, but its name makes it part "
            f"{number + 1} of {count}; the parts of a split model must keep names like model-00001-of-00002.gguf"
        )


def _take(pool: TensorPool, tensor: Tensor, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    architecture, path, count = ARCHITECTURES[config.model_type], tensor.path, tensor.experts
    moved = None if tensor.layer is None else architecture.order(tensor, config.layers[tensor.layer].mixer)
    row_order, column_order = (None, moved) if tensor.cut.axis == "columns" else (moved, None)
    stem, stored_rows, order = _location(pool, tensor, architecture, row_order)
    if tensor.kind in ("norm", "parameter"):
        raw, decode = pool.take(stem + tensor.suffix, tensor.shape), architecture.decoders.get(tensor.role)
        yield tensor.name, stored_tensor(raw if decode is None else decode(raw), order, None)
        return
    rows, columns = tensor.shape[0] // count, tensor.shape[1]
    if tensor.kind == "experts" and f"{stem.removesuffix('_exps')}.0.weight" in pool:  # the first Mixtral files
        names = [f"{stem.removesuffix('_exps')}.{index}.weight" for index in range(count)]
        experts = {name: stored_tensor(pool.take(name, (rows, columns), MATRIX_TYPES), None, None) for name in names}
        yield f"{path}.weight", row_ranges.stack(experts)
        return

    shape = (count, stored_rows, columns)
    if tensor.role in ("latent.k_up", "latent.v_up"):  # a matrix for each head
        shape = (tensor.cut.pieces or 1, stored_rows // (tensor.cut.pieces or 1), columns)
    stored = {"weight": pool.take(f"{stem}.weight", shape, MATRIX_TYPES)}
    if tensor.biased or (tensor.kind == "linear" and f"{stem}.bias" in pool):
        stored["bias"] = pool.take(f"{stem}.bias", (count, stored_rows))
    for leaf, raw in stored.items():
        multiplier = _take_multiplier(pool, stem, count, architecture) if raw.dtype == "NVFP4" else None
        flat = dataclasses.replace(raw, shape=(count * stored_rows, columns)[: len(raw.shape) - 1])
        taken = stored_tensor(flat, order, multiplier)
        yield f"{path}.{leaf}", with_columns(taken, column_order) if leaf == "weight" else taken


def _location(pool: TensorPool, tensor: Tensor, architecture: Architecture, order: Order) -> tuple[str, int, Order]:
    """The file's tensor that holds this one, the rows that it has for each expert, and which of all to take."""
    rows = tensor.shape[0] // tensor.experts
    if fused := tensor.fused:
        stem = architecture.stem(tensor._replace(role=fused.role))
        if stem and f"{stem}.weight" in pool:
            within = fused.start + (np.arange(rows) if order is None else order)
            return stem, fused.total, (np.arange(tensor.experts)[:, None] * fused.total + within).ravel()
    stem = architecture.stem(tensor)
    assert stem is not None, f"{architecture.name} has no name for {tensor.role}"
    return stem, rows, order


def _take_multiplier(pool: TensorPool, stem: str, count: int, architecture: Architecture) -> RawTensor | None:
    """NVFP4's scale for a whole matrix or expert. Inputs are not rounded in GGUF models, so theirs is skipped."""
    pool.skip(re.escape(f"{stem}.input_scale"))
    has_role = f"{stem.rpartition('.')[2]}.scale" in architecture.names.values()  # in which the model applies it
    return pool.take(f"{stem}.scale", (count, 1)) if f"{stem}.scale" in pool and not has_role else None
