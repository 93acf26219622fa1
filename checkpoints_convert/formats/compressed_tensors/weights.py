"""The tensors of compressed-tensors checkpoints: int8 and fp8 matrices, integers packed in words, and fp4."""

import dataclasses
from functools import partial

import numpy as np
from jaxtyping import Int8, UInt8

from checkpoints_convert.checkpoint import Sparsity, StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.scales import check_all_zero
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool, squeezed
from checkpoints_convert.formats.common.bit_fields import split_stream
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.stored_codes import (
    E4M3_TYPES,
    INDEX_TYPES,
    NVFP4,
    NVFP4_INPUTS,
    Plane,
    as_words,
    check_recorded_shape,
    fp8_encoding,
    is_stored_as_float,
    plane_of_bytes,
    plane_shape,
    quantized_weight,
    scale_shape,
    take_nvfp4,
    take_scale,
    take_static_inputs,
)
from checkpoints_convert.formats.common.weight_format import Converted, Fp8Cache, Matrix, Plain
from checkpoints_convert.formats.compressed_tensors.config import FIXED_WEIGHTS, Group, read_config
from checkpoints_convert.formats.compressed_tensors.fake_quantized import recovered_codes
from checkpoints_convert.formats.compressed_tensors.marlin_24 import take_marlin_24
from checkpoints_convert.formats.compressed_tensors.sparse_bitmask import expand_bitmask
from pallas_kernels import InputQuantizer, Scheme, ceil_div, pack_planes, plane_fields

# A symmetric scheme's zero point is all zeros, in whichever type the writer had at hand.
ZERO_TYPES = ("int8", "int32", *E4M3_TYPES, *FLOAT_TYPES)


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        self.config = read_config(settings)
        self.fp8_cache: Fp8Cache = "stored" if self.config.has_kv_scheme else None

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        sparsity = self.config.dense_sparsity_of(matrix)
        if f"{matrix.path}.compressed" in pool:
            expand_bitmask(pool, matrix)
            sparsity = Sparsity("sparse-24-bitmask", "2:4")
        elif f"{matrix.path}.meta" in pool:
            sparsity = Sparsity("marlin-24", "2:4")
        weight, inputs = self._convert_dense(pool, matrix)
        return Converted(dataclasses.replace(weight, sparsity=sparsity), inputs)

    def _convert_dense(self, pool: TensorPool, matrix: Matrix) -> Converted:
        groups = self.config.groups_for(matrix)
        if is_stored_as_float(pool, matrix) and not (groups and f"{matrix.path}.weight_scale" in pool):
            return Plain().convert(pool, matrix)
        codes = pool.peek(pool.spelling(f"{matrix.path}.weight", f"{matrix.path}.weight_packed"))
        if not groups:
            raise CheckpointError(f"{codes} is quantized, but the config ignores it or puts it in no group")
        if groups[0].format == "marlin-24":
            group, weight = groups[0], take_marlin_24(pool, matrix, groups[0].weights)
        else:
            # Writers and readers rank overlapping groups differently, so the tensors settle it.
            group = next((group for group in groups if _fits(pool, codes, matrix, group.weights)), groups[0])
            weight = _take_weight(pool, codes, matrix, group)
        if group.inputs is None or matrix.torch_class != "Linear":
            return Converted(weight)
        return Converted(weight, _take_inputs(pool, matrix.path, group.inputs))


def _is_packed(codes: RawTensor) -> bool:
    return codes.name.endswith(".weight_packed")


def _codes_form(codes: RawTensor, matrix: Matrix, scheme: Scheme) -> tuple[tuple[int, int], tuple[str, ...]]:
    """The shape and the types that a scheme's codes may have in the file."""
    if (scheme.type, scheme.bits) == ("float", 4):
        return (matrix.shape[0], ceil_div(matrix.shape[1], 2)), ("uint8",)
    if _is_packed(codes) and scheme.type == "int":
        return plane_shape(matrix, scheme.bits), ("int32",)
    return matrix.shape, (*(E4M3_TYPES if scheme.type == "float" else ("int8",)), *FLOAT_TYPES)


def _fits(pool: TensorPool, codes: RawTensor, matrix: Matrix, scheme: Scheme) -> bool:
    shape, dtypes = _codes_form(codes, matrix, scheme)
    scales_fit = squeezed(pool.peek(f"{matrix.path}.weight_scale").shape) == squeezed(scale_shape(matrix, scheme))
    return scales_fit and codes.shape == shape and codes.dtype in dtypes


def _take_weight(pool: TensorPool, codes: RawTensor, matrix: Matrix, group: Group) -> StoredTensor:
    path, scheme = matrix.path, group.weights
    if scheme == NVFP4:
        return take_nvfp4(pool, group.format, matrix, codes="weight_packed", outer="weight_global_scale", divides=True)
    if f"{path}.weight_shape" in pool:
        check_recorded_shape(pool, f"{path}.weight_shape", matrix)
    codes = pool.take(codes.name, *_codes_form(codes, matrix, scheme))
    scale = take_scale(pool, f"{path}.weight_scale", matrix, scheme)
    zero_point = _take_zero_point(pool, matrix, scheme, scale)
    has_order = f"{path}.weight_g_idx" in pool or (group.act_order and scheme.strategy == "group")
    column_groups = pool.take(f"{path}.weight_g_idx", matrix.shape[1:], INDEX_TYPES) if has_order else None
    source = "pack-quantized" if _is_packed(codes) else f"{scheme.type}-quantized"
    if codes.dtype in FLOAT_TYPES:
        source = "dense"
        codes = recovered_codes(codes, scheme, scale=scale, zero_point=zero_point, column_groups=column_groups)
    return quantized_weight(
        group.format if group.format in FIXED_WEIGHTS else source,
        matrix,
        scheme,
        planes=_planes(codes, matrix, scheme.bits),
        scale=scale,
        zero_point=zero_point,
        column_groups=column_groups,
        encoding=fp8_encoding(codes) if codes.dtype in E4M3_TYPES else None,
    )


def _take_zero_point(pool: TensorPool, matrix: Matrix, scheme: Scheme, scale: RawTensor) -> RawTensor | None:
    name, (rows, columns), bits = f"{matrix.path}.weight_zero_point", scale.shape, scheme.bits
    if scheme.symmetric:
        if name in pool:
            check_all_zero(pool.take(name, scale.shape, ZERO_TYPES))
        return None
    if name not in pool:
        # Old releases drop zero points that are all zero. Restoring them lets this matrix fuse with its neighbours.
        return scale.derive("int8", scale.shape, lambda: np.zeros(scale.shape, np.int8))
    packed = pool.peek(name).dtype == "int32"
    stored = pool.take(name, (ceil_div(rows * bits, 32) if packed else rows, columns), ("int8", "int32"))

    def signed() -> Int8[np.ndarray, "rows groups"]:
        if packed:  # like the codes, but down the rows
            unsigned = split_stream(stored.array().view(np.uint32).T, bits, rows).T
        else:
            unsigned = _unsigned(stored.array(), bits, stored)
        return np.ascontiguousarray(unsigned - np.uint8(2 ** (bits - 1))).view(np.int8)

    return stored.derive("int8", scale.shape, signed)


def _take_inputs(pool: TensorPool, path: str, stated: InputQuantizer) -> InputQuantizer:
    scheme = stated.scheme
    if scheme == NVFP4_INPUTS:
        return take_static_inputs(pool, f"{path}.input_global_scale", scheme)
    if scheme.dynamic:
        return stated
    inputs, name = take_static_inputs(pool, f"{path}.input_scale", scheme), f"{path}.input_zero_point"
    if scheme.symmetric:
        if name in pool:
            check_all_zero(pool.take(name, (), ZERO_TYPES))
        return inputs
    # Old releases drop a zero point that is zero.
    zero_point = pool.take(name, (), ("int8", "int32")).array_or(0) if name in pool else 0
    return dataclasses.replace(inputs, zero_point=np.array(zero_point, np.int32))


def _planes(codes: RawTensor, matrix: Matrix, bits: int) -> tuple[RawTensor, ...]:
    fields = plane_fields(bits)
    if codes.dtype != "int8" and len(fields) == 1:  # packed words are already offset binary, lowest bits first
        return (plane_of_bytes(codes),)

    def unsigned(stored: np.ndarray) -> UInt8[np.ndarray, "N K"]:
        return _unsigned(stored, bits, codes) if codes.dtype == "int8" else split_stream(stored, bits, matrix.shape[1])

    def plane(index: int) -> Plane:
        stored = codes.array()
        if bits == 8:
            return as_words(unsigned(stored))
        return by_rows(lambda rows: np.asarray(pack_planes(unsigned(stored[rows]), bits)[index]), *matrix.shape)

    shapes = (plane_shape(matrix, width) for _, width in fields)
    return tuple(codes.derive("uint32", shape, partial(plane, index)) for index, shape in enumerate(shapes))


def _unsigned(signed: Int8[np.ndarray, "N K"], bits: int, owner: RawTensor) -> UInt8[np.ndarray, "N K"]:
    values = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if bits < 8 and values.max() >= 2**bits:
        raise CheckpointError(f"{owner} holds values beyond the range of {bits} bits")
    return values
