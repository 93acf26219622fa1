"""What the quantized safetensors formats have in common: a matrix of codes, a grid of scales, an input scale."""

import numpy as np
from jaxtyping import UInt8, UInt32

from checkpoints_convert.hf.weight_format import Matrix
from checkpoints_convert.scales import check_finite, read_divisor
from checkpoints_convert.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.grid import Grid, grid_shape
from pallas_kernels.quantized_array import Encoding
from pallas_kernels.quantizers import InputQuantizer


def is_stored_as_float(pool: TensorPool, matrix: Matrix) -> bool:
    """Skip lists are often incomplete, so the weight's type says whether it was quantized."""
    name = f"{matrix.path}.weight"
    return name in pool and pool.peek(name).dtype in FLOAT_TYPES


def scale_shape(matrix: Matrix, scheme: Scheme) -> tuple[int, int]:
    return grid_shape(matrix.shape, scheme.block(matrix.shape))


def take_static_inputs(pool: TensorPool, name: str, scheme: Scheme) -> InputQuantizer:
    return InputQuantizer(scheme, read_divisor(pool.take(name, ())))


def byte_plane(codes: UInt8[np.ndarray, "N K"]) -> UInt32[np.ndarray, "N words"]:
    """8-bit codes as their canonical plane. Rows of whole words are not copied."""
    words = pad_to(codes, (round_up(codes.shape[1], 4),)).view(np.uint32)
    return np.require(words, requirements="A")


def scaled_array(
    matrix: Matrix, scheme: Scheme, plane: UInt32[np.ndarray, "N words"], scale: RawTensor
) -> QuantizedArray:
    grid = Grid(check_finite(scale.array(), scale), scheme.block(matrix.shape))
    return QuantizedArray(matrix.shape, scheme, Encoding.of(scheme), (plane,), (grid,))
