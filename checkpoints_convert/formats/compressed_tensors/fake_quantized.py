"""compressed-tensors' `dense` format: float weights that were rounded to a grid, with its scales beside them."""

import numpy as np

from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.formats.common.row_chunks import by_rows
from pallas_kernels import Scheme


def recovered_codes(
    weight: RawTensor,
    scheme: Scheme,
    *,
    scale: RawTensor,
    zero_point: RawTensor | None,
    column_groups: RawTensor | None,
) -> RawTensor:
    """The signed codes that the writer multiplied out. A weight that no code gives is refused, never rounded."""
    rows, columns = weight.shape
    block = scheme.block((rows, columns))

    def recover() -> np.ndarray:
        stored, scales = weight.array(), scale.array()
        zeros = np.zeros(scales.shape, np.int8) if zero_point is None else zero_point.array()
        groups = np.arange(columns) // block[1]
        if column_groups is not None and (column_groups.array() >= 0).all():
            groups = column_groups.array()

        def codes_of(chunk: slice) -> np.ndarray:
            row_blocks = np.arange(chunk.start, chunk.stop) // block[0]
            step, zero = (
                grid[row_blocks].astype(np.float32).take(groups, axis=1, mode="clip") for grid in (scales, zeros)
            )
            values = stored[chunk].astype(np.float32)
            with np.errstate(all="ignore"):  # whatever is not finite fails the comparison
                steps = np.divide(values, step, out=np.zeros_like(values), where=step != 0)
                steps = np.rint(steps) if scheme.type == "int" else steps
                codes = np.clip(steps + zero, *scheme.code_range).astype(scheme.dtype)
                again = ((codes.astype(np.float32) - zero) * step).astype(weight.dtype)
            if not np.array_equal(again.astype(np.float32), values):
                raise UnsupportedError(
                    f"{weight} has scales beside it, but was never rounded to them, and qjax does not quantize a "
                    "checkpoint's weights for it; save the model with save_compressed=True"
                )
            return codes

        return by_rows(codes_of, rows, 4 * columns)

    return weight.derive(scheme.dtype.name, weight.shape, recover)
