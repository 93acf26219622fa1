"""`quant_method: "fp8"`, as AutoFP8, transformers, DeepSeek and Qwen write it."""

import math

import numpy as np

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.hf.stored_codes import (
    byte_plane,
    is_stored_as_float,
    scale_shape,
    scaled_array,
    take_static_inputs,
)
from checkpoints_convert.hf.weight_format import Converted, Matrix, Plain
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import TensorPool
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.quantizers import InputQuantizer

# Every one of these multiplies its codes, "_inv" too.
WEIGHT_SCALE_SPELLINGS = ("weight_scale", "weight_scale_inv")
INPUT_SCALE_SPELLINGS = ("input_scale", "activation_scale", "act_scale")


class Fp8:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ("e4m3",), "e4m3")
        settings.choice("scale_fmt", ("float",), "float")  # "ue8m0" also rounds dynamic scales to powers of two
        self.static_inputs = settings.choice("activation_scheme", ("static", "dynamic"), "dynamic") == "static"
        self.promises_kv_scales = settings.choice("kv_cache_scheme", (None, "static"), None) is not None
        self.block_size = settings.pair("weight_block_size", None)

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        codes = pool.take(f"{matrix.path}.weight", matrix.shape, ("float8_e4m3fn",))
        scale_name = pool.spelling(*(f"{matrix.path}.{name}" for name in WEIGHT_SCALE_SPELLINGS))
        scheme = self._weight_scheme(scale_count=math.prod(pool.peek(scale_name).shape))
        scale = pool.take(scale_name, scale_shape(matrix, scheme))

        def read() -> QuantizedArray:
            return scaled_array(matrix, scheme, byte_plane(codes.array().view(np.uint8)), scale)

        inputs = self._inputs(pool, matrix.path) if matrix.torch_class == "Linear" else None
        return Converted(StoredTensor("fp8", read), inputs)

    def _weight_scheme(self, scale_count: int) -> Scheme:
        if self.block_size is not None:
            return Scheme(8, "float", "block", block_size=self.block_size)
        return Scheme(8, "float", "tensor" if scale_count == 1 else "channel")

    def _inputs(self, pool: TensorPool, path: str) -> InputQuantizer:
        if self.static_inputs:
            name = pool.spelling(*(f"{path}.{name}" for name in INPUT_SCALE_SPELLINGS))
            return take_static_inputs(pool, name, Scheme(8, "float", "tensor"))
        if self.block_size is not None:
            return InputQuantizer(Scheme(8, "float", "group", group_size=self.block_size[1], dynamic=True))
        return InputQuantizer(Scheme(8, "float", "tensor", dynamic=True))
