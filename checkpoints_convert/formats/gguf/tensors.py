"""One GGUF tensor, read into a host array or a canonical `QuantizedArray`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.families.common.family import Order
from checkpoints_convert.files.scales import check_finite
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.gguf.block_types import BLOCK_TYPES
from checkpoints_convert.formats.gguf.blocks import Parts
from pallas_kernels import Grid, QuantizedArray, Scheme


def stored_tensor(tensor: RawTensor, row_order: Order, multiplier: RawTensor | None) -> StoredTensor:
    rows = tensor.shape[0] if row_order is None else len(row_order)

    def outline() -> np.ndarray | QuantizedArray:
        if tensor.dtype in FLOAT_TYPES:
            return np.broadcast_to(np.zeros((), tensor.dtype), (rows, *tensor.shape[1:]))
        values, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
        blocks, one = tensor.shape[1] // values, BLOCK_TYPES[tensor.dtype].split(np.zeros((1, nbytes), np.uint8))
        parts = jax.tree.map(
            lambda part: np.broadcast_to(np.zeros(blocks * part.size, part.dtype), (rows, blocks * part.size)), one
        )
        return _assembled(tensor, parts, multiplier.outline() if multiplier else None)

    read = functools.partial(read_tensor, tensor, row_order, multiplier)
    return StoredTensor(tensor.dtype, read, nbytes=outline().nbytes, outline=outline)


def with_columns(stored: StoredTensor, order: Order) -> StoredTensor:
    """Column `j` of the result is the file's column `order[j]`. Blocks cannot be cut, so packed ones stay in place."""
    if order is None or (outline := stored.outline) is None:
        return stored
    places = np.argsort(order).astype(np.int32)

    def listed(w: Any) -> Any:
        return dataclasses.replace(w, column_order=places) if isinstance(w, QuantizedArray) else w

    def read() -> np.ndarray | QuantizedArray:
        return listed(w) if isinstance(w := stored.read(), QuantizedArray) else w.take(order, axis=1)

    nbytes = stored.nbytes and listed(outline()).nbytes
    return dataclasses.replace(stored, read=read, nbytes=nbytes, outline=lambda: listed(outline()))


def read_tensor(
    tensor: RawTensor, row_order: Order = None, multiplier: RawTensor | None = None
) -> np.ndarray | QuantizedArray:
    """Row `i` of the result is the file's row `row_order[i]`. `multiplier` scales the matrix, or each expert."""
    if tensor.dtype in FLOAT_TYPES:
        return tensor.array() if row_order is None else tensor.array()[row_order]
    parts = _split_rows(tensor, row_order)
    for factors in filter(None, (parts.scale, parts.offset)):
        check_finite(factors[0], tensor)  # the finer factors are integers
    return _assembled(tensor, parts, check_finite(multiplier.array(), multiplier) if multiplier else None)


def _assembled(tensor: RawTensor, parts: Parts, multiplier: np.ndarray | None) -> QuantizedArray:
    block_type, rows, columns = BLOCK_TYPES[tensor.dtype], len(parts.planes[0]), tensor.shape[1]
    scale, offset = (tuple(Grid(f, (1, columns // f.shape[1])) for f in part) for part in (parts.scale, parts.offset))
    if multiplier is not None:
        scale = (Grid(multiplier, (rows // multiplier.shape[0], columns)), *scale)
    scheme = Scheme(block_type.bits, block_type.type, "group", group_size=scale[-1].block[1], symmetric=not offset)
    planes = tuple(plane.view(np.uint32) for plane in parts.planes)
    return QuantizedArray((rows, columns), scheme, block_type.encoding, planes, scale, offset=offset)


def _split_rows(tensor: RawTensor, row_order: Order) -> Parts:
    """The parts of every block, with one row for each row of the matrix."""
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    assert tensor.data is not None
    stored = tensor.data.reshape(tensor.shape[0], -1)

    def split(chunk: slice) -> Parts:
        rows = stored[chunk if row_order is None else row_order[chunk]]
        parts = BLOCK_TYPES[tensor.dtype].split(rows.reshape(-1, block_bytes))
        return jax.tree.map(lambda part: part.reshape(len(rows), -1), parts)

    return by_rows(split, len(stored if row_order is None else row_order), stored.shape[1])
