"""One GGUF tensor, read into a host array or a canonical `QuantizedArray`."""

import functools
import math

import jax
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from jaxtyping import Int

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.gguf.block_types import BLOCK_TYPES
from checkpoints_convert.gguf.blocks import Parts
from checkpoints_convert.row_chunks import by_rows
from checkpoints_convert.scales import check_finite
from checkpoints_convert.tensor_pool import FLOAT_TYPES, RawTensor
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.grid import Grid

RowOrder = Int[np.ndarray, " N"] | None


def stored_tensor(tensor: RawTensor, row_order: RowOrder, multiplier: RawTensor | None) -> StoredTensor:
    rows = tensor.shape[0] if row_order is None else len(row_order)
    nbytes = _canonical_bytes(tensor) // tensor.shape[0] * rows + (0 if multiplier is None else multiplier.nbytes)
    return StoredTensor(tensor.dtype, functools.partial(read_tensor, tensor, row_order, multiplier), nbytes=nbytes)


def read_tensor(
    tensor: RawTensor, row_order: RowOrder = None, multiplier: RawTensor | None = None
) -> np.ndarray | QuantizedArray:
    """Row `i` of the result is the file's row `row_order[i]`. `multiplier` scales the matrix, or each expert."""
    if tensor.dtype in FLOAT_TYPES:
        return tensor.array() if row_order is None else tensor.array()[row_order]
    block_type, (rows, columns) = BLOCK_TYPES[tensor.dtype], tensor.shape
    parts, rows = _split_rows(tensor, row_order), rows if row_order is None else len(row_order)
    for factors in filter(None, (parts.scale, parts.offset)):
        check_finite(factors[0], tensor)  # the finer factors are integers
    scale, offset = (tuple(Grid(f, (1, columns // f.shape[1])) for f in part) for part in (parts.scale, parts.offset))
    if multiplier is not None:
        scale = (Grid(check_finite(multiplier.array(), multiplier), (rows // multiplier.shape[0], columns)), *scale)
    scheme = Scheme(block_type.bits, block_type.type, "group", group_size=scale[-1].block[1], symmetric=not offset)
    planes = tuple(plane.view(np.uint32) for plane in parts.planes)
    return QuantizedArray((rows, columns), scheme, block_type.encoding, planes, scale, offset=offset)


def _split_rows(tensor: RawTensor, row_order: RowOrder) -> Parts:
    """The parts of every block, with one row for each row of the matrix."""
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    assert tensor.data is not None
    stored = tensor.data.reshape(tensor.shape[0], -1)

    def split(chunk: slice) -> Parts:
        rows = stored[chunk if row_order is None else row_order[chunk]]
        parts = BLOCK_TYPES[tensor.dtype].split(rows.reshape(-1, block_bytes))
        return jax.tree.map(lambda part: part.reshape(len(rows), -1), parts)

    return by_rows(split, len(stored if row_order is None else row_order), stored.shape[1])


def _canonical_bytes(tensor: RawTensor) -> int:
    if tensor.dtype in FLOAT_TYPES:
        return tensor.nbytes
    block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    one_block = BLOCK_TYPES[tensor.dtype].split(np.zeros((1, block_bytes), np.uint8))
    return math.prod(tensor.shape) // block_values * sum(part.nbytes for part in jax.tree.leaves(one_block))
