"""The tensors of compressed-tensors checkpoints: int8 and fp8 matrices, and integers packed in words."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Int8, Int32, UInt8, UInt32

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.hf.compressed_tensors_config import Group, read_config
from checkpoints_convert.hf.stored_codes import (
    byte_plane,
    is_stored_as_float,
    scale_shape,
    scaled_array,
    take_static_inputs,
)
from checkpoints_convert.hf.weight_format import Converted, Matrix, Plain
from checkpoints_convert.scales import check_all_zero
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool, squeezed
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.arrays import ceil_div
from pallas_kernels.bit_planes import pack_planes, unpack_planes
from pallas_kernels.grid import Grid
from pallas_kernels.quantizers import InputQuantizer

INDEX_TYPES = ("int32", "int64")
# A symmetric scheme's zero point is all zeros, in whichever type the writer had at hand.
ZERO_TYPES = ("int8", "int32", "float8_e4m3fn", *FLOAT_TYPES)


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        self.config = read_config(settings)
        self.promises_kv_scales = self.config.has_kv_scheme

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        codes = pool.peek(pool.spelling(f"{matrix.path}.weight", f"{matrix.path}.weight_packed"))
        groups = self.config.groups_for(matrix)
        if not groups:
            raise CheckpointError(f"{codes} is quantized, but the config ignores it or puts it in no group")
        # Writers and readers rank overlapping groups differently, so the tensors settle it.
        group = next((group for group in groups if _fits(pool, codes, matrix, group.weights)), groups[0])
        source = "pack-quantized" if _is_packed(codes) else f"{group.weights.type}-quantized"
        weight = StoredTensor(source, _take_weight(pool, codes, matrix, group))
        if group.inputs is None or matrix.torch_class != "Linear":
            return Converted(weight)
        return Converted(weight, _take_inputs(pool, matrix.path, group.inputs))


def _is_packed(codes: RawTensor) -> bool:
    return codes.name.endswith(".weight_packed")


def _codes_form(codes: RawTensor, matrix: Matrix, scheme: Scheme) -> tuple[tuple[int, int], str]:
    """The shape and type that a scheme's codes have in the file."""
    if _is_packed(codes) and scheme.type == "int":
        return (matrix.shape[0], ceil_div(matrix.shape[1] * scheme.bits, 32)), "int32"
    return matrix.shape, scheme.dtype.name


def _fits(pool: TensorPool, codes: RawTensor, matrix: Matrix, scheme: Scheme) -> bool:
    scales_fit = squeezed(pool.peek(f"{matrix.path}.weight_scale").shape) == squeezed(scale_shape(matrix, scheme))
    return scales_fit and (codes.shape, codes.dtype) == _codes_form(codes, matrix, scheme)


def _take_weight(pool: TensorPool, codes: RawTensor, matrix: Matrix, group: Group) -> Callable[[], QuantizedArray]:
    path, scheme = matrix.path, group.weights
    shape, dtype = _codes_form(codes, matrix, scheme)
    if f"{path}.weight_shape" in pool:
        recorded = pool.take(f"{path}.weight_shape", (2,), INDEX_TYPES)
        if tuple(recorded.array()) != matrix.shape:
            raise CheckpointError(f"{recorded} is {recorded.array().tolist()}; the config calls for {[*matrix.shape]}")
    has_order = f"{path}.weight_g_idx" in pool or (group.act_order and scheme.strategy == "group")
    return functools.partial(
        _read_weight,
        matrix,
        scheme,
        codes=pool.take(codes.name, shape, (dtype,)),
        scale=pool.take(f"{path}.weight_scale", scale_shape(matrix, scheme)),
        zero_point=_take_zero_point(pool, matrix, scheme),
        column_groups=pool.take(f"{path}.weight_g_idx", matrix.shape[1:], INDEX_TYPES) if has_order else None,
    )


def _take_zero_point(pool: TensorPool, matrix: Matrix, scheme: Scheme) -> RawTensor | None:
    name = f"{matrix.path}.weight_zero_point"
    if name not in pool:
        return None
    rows, columns = scale_shape(matrix, scheme)
    if scheme.symmetric:
        check_all_zero(pool.take(name, (rows, columns), ZERO_TYPES))
        return None
    packed = pool.peek(name).dtype == "int32"
    return pool.take(name, (ceil_div(rows * scheme.bits, 32) if packed else rows, columns), ("int8", "int32"))


def _take_inputs(pool: TensorPool, path: str, scheme: Scheme) -> InputQuantizer:
    if scheme.dynamic:
        return InputQuantizer(scheme)
    inputs, name = take_static_inputs(pool, f"{path}.input_scale", scheme), f"{path}.input_zero_point"
    if scheme.symmetric:
        if name in pool:
            check_all_zero(pool.take(name, (), ZERO_TYPES))
        return inputs
    # Old releases drop a zero point that is zero.
    zero_point = pool.take(name, (), ("int8", "int32")).array() if name in pool else 0
    return dataclasses.replace(inputs, zero_point=np.array(zero_point, np.int32))


def _read_weight(
    matrix: Matrix,
    scheme: Scheme,
    *,
    codes: RawTensor,
    scale: RawTensor,
    zero_point: RawTensor | None,
    column_groups: RawTensor | None,
) -> QuantizedArray:
    plane = _read_plane(codes, scheme)
    order = None if column_groups is None else _column_order(column_groups, scheme.block(matrix.shape)[1])
    if order is not None:
        plane = _gather_columns(plane, order, scheme.bits)
    zeros = None
    if not scheme.symmetric:
        # Old releases drop zero points that are all zero. Restoring them lets this matrix fuse with its neighbours.
        values = np.zeros(scale.shape, np.int8) if zero_point is None else _zeros(zero_point, scheme, scale.shape[0])
        zeros = Grid(values, scheme.block(matrix.shape))
    return dataclasses.replace(scaled_array(matrix, scheme, plane, scale), zero_point=zeros, column_order=order)


def _read_plane(codes: RawTensor, scheme: Scheme) -> UInt32[np.ndarray, "N words"]:
    if codes.dtype == "int32":  # already offset binary, lowest bits first
        return codes.array().view(np.uint32)
    if scheme.type == "float":
        return byte_plane(codes.array().view(np.uint8))
    unsigned = _unsigned(codes, scheme)
    return byte_plane(unsigned) if scheme.bits == 8 else np.asarray(pack_planes(unsigned, scheme.bits)[0])


def _unsigned(signed: RawTensor, scheme: Scheme) -> UInt8[np.ndarray, "N K"]:
    values = signed.array().view(np.uint8) + np.uint8(2 ** (scheme.bits - 1))
    if scheme.bits < 8 and values.max() >= 2**scheme.bits:
        raise CheckpointError(f"{signed} holds values beyond the range of {scheme.bits} bits")
    return values


def _zeros(zero_point: RawTensor, scheme: Scheme, rows: int) -> Int8[np.ndarray, "rows groups"]:
    if zero_point.dtype == "int32":  # packed like the codes, but down the rows
        unsigned = unpack_planes((zero_point.array().view(np.uint32).T,), scheme.bits, rows).T
    else:
        unsigned = _unsigned(zero_point, scheme)
    return np.ascontiguousarray(unsigned - np.uint8(2 ** (scheme.bits - 1))).view(np.int8)


def _column_order(column_groups: RawTensor, group_size: int) -> Int32[np.ndarray, " K"] | None:
    """The order of columns that makes each group contiguous, or None if they already are."""
    groups = column_groups.array()
    contiguous = np.arange(len(groups)) // group_size
    if (groups == -1).any() or np.array_equal(groups, contiguous):  # -1 marks a table that was never filled
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], contiguous):
        raise CheckpointError(f"{column_groups} does not divide the columns into groups of {group_size}")
    return order


def _gather_columns(
    plane: UInt32[np.ndarray, "N words"], order: Int32[np.ndarray, " K"], bits: int
) -> UInt32[np.ndarray, "N words"]:
    byte, field = np.divmod(order, 8 // bits)
    codes = plane.view(np.uint8).take(byte, axis=1)
    codes >>= (field * bits).astype(np.uint8)
    return np.asarray(pack_planes(codes, bits)[0])  # which masks each code to its width
