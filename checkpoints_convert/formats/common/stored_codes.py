"""What the quantized formats have in common. Each describes its tensors in canonical form, and they are joined here."""

from typing import Any

import numpy as np
from jaxtyping import Int32, UInt8, UInt32

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.scales import check_finite, read_divisor
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.formats.common.bit_fields import transpose_fields
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.weight_format import Matrix
from pallas_kernels import (
    Encoding,
    Grid,
    InputQuantizer,
    Planes,
    QuantizedArray,
    Scheme,
    ceil_div,
    grid_shape,
    pad_to,
    plane_fields,
    round_up,
)

Plane = UInt32[np.ndarray, "N words"]

E4M3_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz")
INDEX_TYPES = ("int32", "int64")
NVFP4 = Scheme(4, "float", "group", 16)
NVFP4_INPUTS = Scheme(4, "float", "group", 16, dynamic=True)


def is_stored_as_float(pool: TensorPool, matrix: Matrix) -> bool:
    """Skip lists are often incomplete, so the weight's type says whether it was quantized."""
    name = f"{matrix.path}.weight"
    return name in pool and pool.peek(name).dtype in FLOAT_TYPES


def scale_shape(matrix: Matrix, scheme: Scheme) -> tuple[int, int]:
    return grid_shape(matrix.shape, scheme.block(matrix.shape))


def plane_shape(matrix: Matrix, bits: int) -> tuple[int, int]:
    return matrix.shape[0], ceil_div(matrix.shape[1] * bits, 32)


def take_scale(pool: TensorPool, name: str, matrix: Matrix, scheme: Scheme) -> RawTensor:
    """The e8m0 scales of float codes may be stored as plain bytes."""
    exponents = ("float8_e8m0fnu", "uint8") if scheme.type == "float" else ("float8_e8m0fnu",)
    scale = pool.take(name, scale_shape(matrix, scheme), (*FLOAT_TYPES, *exponents))
    if scale.dtype in FLOAT_TYPES:
        return scale
    # Few backends have e8m0. Either type holds it exactly, and groups have enough scales for their size to matter.
    dtype = "bfloat16" if scheme.strategy == "group" else "float32"
    return scale.derive(dtype, scale.shape, lambda: scale.array().view("float8_e8m0fnu").astype(dtype))


def take_static_inputs(pool: TensorPool, name: str, scheme: Scheme) -> InputQuantizer:
    return InputQuantizer(scheme, read_divisor(pool.take(name, ())))


def check_recorded_shape(pool: TensorPool, name: str, matrix: Matrix) -> None:
    recorded = pool.take(name, (2,), INDEX_TYPES)
    if tuple(recorded.array_or(matrix.shape)) != matrix.shape:
        raise CheckpointError(f"{recorded} is {recorded.array().tolist()}; the config calls for {[*matrix.shape]}")


def as_words(packed: UInt8[np.ndarray, "N bytes"]) -> Plane:
    """Rows of whole words are not copied."""
    return np.require(pad_to(packed, (round_up(packed.shape[1], 4),)).view(np.uint32), requirements="A")


def plane_of_bytes(codes: RawTensor) -> RawTensor:
    """For codes whose bytes are already in canonical order."""
    rows, columns = codes.shape
    shape = rows, ceil_div(columns * np.dtype(codes.dtype).itemsize, 4)
    return codes.derive("uint32", shape, lambda: as_words(codes.array().view(np.uint8)))


def fp8_encoding(codes: RawTensor) -> Encoding:
    return Encoding(fp8=True, fnuz=codes.dtype == "float8_e4m3fnuz")


def quantized_weight(
    source: str,
    matrix: Matrix,
    scheme: Scheme,
    *,
    planes: tuple[RawTensor, ...],
    scale: RawTensor,
    outer: RawTensor | None = None,
    outer_divides: bool = False,
    zero_point: RawTensor | None = None,
    column_groups: RawTensor | None = None,
    encoding: Encoding | None = None,
) -> StoredTensor:
    """`outer` is one more factor of every scale. `column_groups` gives each column's group, for act-order."""
    block = scheme.block(matrix.shape)

    def assemble(codes: Planes, order: np.ndarray | None, factor: Any, scales: Any, zeros: Any) -> QuantizedArray:
        return QuantizedArray(
            matrix.shape,
            scheme,
            encoding or Encoding.of(scheme),
            codes,
            (*([] if factor is None else [Grid(factor, matrix.shape)]), Grid(scales, block)),
            zero_point=None if zeros is None else Grid(zeros, block),
            column_order=order,
            scale_divides=outer_divides,
        )

    def read() -> QuantizedArray:
        order = None if column_groups is None else _column_order(column_groups, block[1])
        codes = tuple(
            plane.array() if order is None else _gather_columns(plane.array(), order, width)
            for plane, (_, width) in zip(planes, plane_fields(scheme.bits), strict=True)
        )
        factor = outer and (read_divisor(outer) if outer_divides else check_finite(outer.array(), outer))
        return assemble(codes, order, factor, check_finite(scale.array(), scale), zero_point and zero_point.array())

    def outline() -> QuantizedArray:
        # Remote headers do not tell whether the columns are in order.
        order = None if column_groups is None or column_groups.data is None else _column_order(column_groups, block[1])
        codes = tuple(plane.outline() for plane in planes)
        return assemble(codes, order, *(part and part.outline() for part in (outer, scale, zero_point)))

    reorders = _reorders(column_groups, block)
    nbytes = sum(part.nbytes for part in (*planes, scale, outer, zero_point) if part is not None)
    return StoredTensor(source, read, nbytes=nbytes + (4 * matrix.shape[1] if reorders else 0), outline=outline)


def take_nvfp4(pool: TensorPool, source: str, matrix: Matrix, *, codes: str, outer: str, divides: bool) -> StoredTensor:
    """Writers differ in the names of the codes and of the whole matrix's scale, and in whether that divides."""
    pairs = pool.take(f"{matrix.path}.{codes}", (matrix.shape[0], ceil_div(matrix.shape[1], 2)), ("uint8",))
    return quantized_weight(
        source,
        matrix,
        NVFP4,
        planes=(plane_of_bytes(pairs),),
        scale=pool.take(f"{matrix.path}.weight_scale", scale_shape(matrix, NVFP4), ("float8_e4m3fn",)),
        outer=pool.take(f"{matrix.path}.{outer}", (1, 1), ("float32",)),
        outer_divides=divides,
    )


def _reorders(column_groups: RawTensor | None, block: tuple[int, int]) -> bool:
    if column_groups is None:
        return False
    return column_groups.data is None or not _is_in_order(column_groups.array(), block[1])


def _is_in_order(groups: Int32[np.ndarray, " K"], group_size: int) -> bool:
    never_filled = bool((groups == -1).all())
    return never_filled or np.array_equal(groups, np.arange(len(groups)) // group_size)


def _column_order(column_groups: RawTensor, group_size: int) -> Int32[np.ndarray, " K"] | None:
    """The order of columns that makes each group contiguous, or None if they already are."""
    groups = column_groups.array()
    if _is_in_order(groups, group_size):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not _is_in_order(groups[order], group_size):
        raise CheckpointError(f"{column_groups} does not divide the columns into groups of {group_size}")
    return order


def _gather_columns(plane: Plane, order: Int32[np.ndarray, " K"], bits: int) -> Plane:
    """Turned so that a word holds one column of several rows, the codes are gathered a word at a time."""
    per_word, width = 32 // bits, plane.shape[1]
    word, field = np.divmod(np.append(order, np.arange(len(order), width * per_word)), per_word)
    places = (field * width + word).reshape(width, per_word).T

    def gather(rows: slice) -> Plane:
        count = rows.stop - rows.start
        tiles = pad_to(plane[rows], (round_up(count, per_word), width)).reshape(-1, per_word, width)
        columns = transpose_fields(tiles).reshape(len(tiles), -1).take(places, axis=1)
        return transpose_fields(columns).reshape(-1, width)[:count]

    return by_rows(gather, len(plane), 4 * width, multiple=per_word)
