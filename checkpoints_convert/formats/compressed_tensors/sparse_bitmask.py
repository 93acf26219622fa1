"""compressed-tensors' `sparse-24-bitmask`: the values that are kept, and a bit for each column that has one."""

import numpy as np

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, TensorPool
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.stored_codes import E4M3_TYPES, check_recorded_shape
from checkpoints_convert.formats.common.weight_format import Matrix
from pallas_kernels import ceil_div


def expand_bitmask(pool: TensorPool, matrix: Matrix) -> None:
    """Put the dense `weight` in the pool, for the formats that read one."""
    path, (rows, columns) = matrix.path, matrix.shape
    check_recorded_shape(pool, f"{path}.shape", matrix)
    kept = pool.take(f"{path}.compressed", (rows, columns // 2), (*FLOAT_TYPES, *E4M3_TYPES, "int8"))
    bitmask = pool.take(f"{path}.bitmask", (rows, ceil_div(columns, 8)), ("uint8",))
    if f"{path}.weight" in pool:
        raise CheckpointError(f"{kept} is stored beside a dense {path}.weight")
    bits_type = f"u{np.dtype(kept.dtype).itemsize}"  # numpy moves its own types fastest

    def dense() -> np.ndarray:
        values, masks = kept.array().view(bits_type), bitmask.array()

        def expand(chunk: slice) -> np.ndarray:
            mask = np.unpackbits(masks[chunk], axis=1, count=columns, bitorder="little")
            if columns % 4 or (np.bitwise_count(mask.view(np.uint32)) != 2).any():
                raise CheckpointError(f"{bitmask} does not keep two of every four values")
            result = np.zeros(mask.shape, bits_type)
            result.reshape(-1)[np.flatnonzero(mask.view(bool))] = values[chunk].reshape(-1)
            return result

        return by_rows(expand, rows, 4 * columns).view(kept.dtype)

    pool.put(f"{path}.weight", kept.derive(kept.dtype, matrix.shape, dense))
