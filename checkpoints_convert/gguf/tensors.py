"""One GGUF tensor, read into a host array or a canonical `QuantizedArray`."""

import jax
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from jaxtyping import Int

from checkpoints_convert.gguf.block_types import BLOCK_TYPES, Parts
from checkpoints_convert.scales import check_finite
from checkpoints_convert.tensor_pool import FLOAT_TYPES, RawTensor
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.grid import Grid

RowOrder = Int[np.ndarray, " N"] | None

# Working on this much at a time keeps temporaries in the CPU's cache.
CHUNK_BYTES = 2**20


def read_tensor(tensor: RawTensor, row_order: RowOrder = None) -> np.ndarray | QuantizedArray:
    """Row `i` of the result is the file's row `row_order[i]`."""
    if tensor.dtype in FLOAT_TYPES:
        return tensor.array() if row_order is None else tensor.array()[row_order]
    block_type, (rows, columns) = BLOCK_TYPES[tensor.dtype], tensor.shape
    parts = _split_rows(tensor, row_order)
    for factors in filter(None, (parts.scale, parts.offset)):
        check_finite(factors[0], tensor)  # the finer factors are integers
    scale, offset = (tuple(Grid(f, (1, columns // f.shape[1])) for f in part) for part in (parts.scale, parts.offset))
    scheme = Scheme(block_type.bits, "int", "group", group_size=scale[-1].block[1], symmetric=not offset)
    planes = tuple(plane.view(np.uint32) for plane in parts.planes)
    return QuantizedArray((rows, columns), scheme, block_type.encoding, planes, scale, offset=offset)


def _split_rows(tensor: RawTensor, row_order: RowOrder) -> Parts:
    """The parts of every block, with one row for each row of the matrix."""
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    stored = tensor.data.reshape(tensor.shape[0], -1)

    def split(rows: np.ndarray) -> Parts:
        parts = BLOCK_TYPES[tensor.dtype].split(rows.reshape(-1, block_bytes))
        return jax.tree.map(lambda part: part.reshape(len(rows), -1), parts)

    whole = jax.tree.map(lambda part: np.empty((len(stored), part.shape[1]), part.dtype), split(stored[:1]))
    step = max(1, CHUNK_BYTES // stored.shape[1])
    for start in range(0, len(stored), step):
        chunk = slice(start, start + step)
        parts = split(stored[chunk if row_order is None else row_order[chunk]])
        for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(parts), strict=True):
            target[chunk] = part
    return whole
