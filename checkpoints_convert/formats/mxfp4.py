"""gpt-oss's own files: e2m1 codes in blocks of 32, each with a power of two. Inputs are not rounded."""

import dataclasses

from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.formats.common import descriptive_keys
from checkpoints_convert.formats.common.stored_codes import (
    is_stored_as_float,
    plane_of_bytes,
    quantized_weight,
    scale_shape,
    take_scale,
)
from checkpoints_convert.formats.common.weight_format import Converted, Matrix, Plain
from pallas_kernels import Scheme

MXFP4 = Scheme(4, "float", "group", 32)


class Mxfp4:
    fp8_cache = None

    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown({*descriptive_keys.COMMON, "dequantize"})

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        rows, blocks = scale_shape(matrix, MXFP4)
        codes = pool.take(f"{matrix.path}.weight_blocks", (rows, blocks, 16), ("uint8",))
        plane = plane_of_bytes(dataclasses.replace(codes, shape=(rows, blocks * 16)))
        scale = take_scale(pool, f"{matrix.path}.weight_scales", matrix, MXFP4)
        return Converted(quantized_weight("mxfp4", matrix, MXFP4, planes=(plane,), scale=scale))
