"""The tensors of GPTQ and AWQ: unsigned codes, zero points and scales, all stored transposed."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Int8, UInt8, UInt32

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.formats.common.bit_fields import plane_of_triples, split_fields, transpose_fields
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.stored_codes import (
    INDEX_TYPES,
    Plane,
    is_stored_as_float,
    plane_shape,
    quantized_weight,
    scale_shape,
)
from checkpoints_convert.formats.common.weight_format import Converted, Matrix, Plain
from pallas_kernels import Scheme, ceil_div, pad_to, plane_fields, round_up

Words = UInt32[np.ndarray, "groups words"]


@dataclasses.dataclass(frozen=True)
class Gptq:
    """`restore_zeros` undoes what the writer did to the words of its zero points. `act_order` promises a `g_idx`."""

    scheme: Scheme
    restore_zeros: Callable[[Words], Words] | None = None
    act_order: bool = False
    fp8_cache = None

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        path, scheme, (rows, columns) = matrix.path, self.scheme, matrix.shape
        words = _transposed(pool.take(f"{path}.qweight", (_words(columns, scheme), rows), ("int32",)), "uint32")
        planes = [words] if scheme.bits != 3 else [_split_plane(words, matrix, *field) for field in plane_fields(3)]
        restore = self.restore_zeros or (lambda stored: stored)
        zeros = _take_zeros(pool, matrix, scheme, lambda stored: _fields(restore(stored), scheme.bits))
        if scheme.symmetric:
            planes[0] = _if_centred(planes[0], zeros)
        has_order = f"{path}.g_idx" in pool or (self.act_order and scheme.strategy == "group")
        weight = quantized_weight(
            "gptq",
            matrix,
            scheme,
            planes=tuple(planes),
            scale=_take_scales(pool, matrix, scheme),
            zero_point=None if scheme.symmetric else zeros,
            column_groups=pool.take(f"{path}.g_idx", (columns,), INDEX_TYPES) if has_order else None,
        )
        return Converted(weight)


@dataclasses.dataclass(frozen=True)
class Awq:
    scheme: Scheme
    fp8_cache = None

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        scheme, (rows, columns) = self.scheme, matrix.shape
        # A word holds its even rows and then its odd ones. This is the field of each row.
        fields = np.arange(32 // scheme.bits).reshape(2, -1).T.ravel()
        codes = pool.take(f"{matrix.path}.qweight", (columns, _words(rows, scheme)), ("int32",))
        plane = codes.derive(
            "uint32", plane_shape(matrix, scheme.bits), lambda: _awq_plane(codes.array().view(np.uint32), fields, rows)
        )

        def in_row_order(stored: Words) -> UInt8[np.ndarray, "groups rows"]:
            return _fields(stored, scheme.bits).reshape(*stored.shape, -1).take(fields, axis=2).reshape(len(stored), -1)

        scale, zeros = _take_scales(pool, matrix, scheme), _take_zeros(pool, matrix, scheme, in_row_order)
        return Converted(quantized_weight("awq", matrix, scheme, planes=(plane,), scale=scale, zero_point=zeros))


def plus_words(constants: tuple[int, ...], stored: Words) -> Words:
    """Add the constants to the words of each row in turn. A field that overflows carries into the next."""
    return stored + np.resize(np.array(constants, np.uint32), stored.shape[1])


def plus_one_in_each_triple(stored: Words) -> Words:
    """Add 1 to each 3-bit field, with no carry out of it."""
    bits = np.unpackbits((_fields(stored, 3) + 1)[..., None], axis=2, count=3, bitorder="little")
    return np.packbits(bits.reshape(len(stored), -1), axis=1, bitorder="little").view(np.uint32)


def _words(count: int, scheme: Scheme) -> int:
    """3-bit fields run on from word to word, in whole runs of three words."""
    return 3 * ceil_div(count, 32) if scheme.bits == 3 else ceil_div(count * scheme.bits, 32)


def _fields(words: Words, bits: int) -> UInt8[np.ndarray, "groups fields"]:
    packed = words.view(np.uint8)
    if bits != 3:
        return split_fields(packed, bits)
    return split_fields(plane_of_triples(packed, 0, 2), 2) | (split_fields(plane_of_triples(packed, 2, 1), 1) << 2)


def _split_plane(stream: RawTensor, matrix: Matrix, lowest: int, width: int) -> RawTensor:
    rows, words = plane_shape(matrix, width)

    def split() -> Plane:
        packed = stream.array().view(np.uint8)
        return by_rows(
            lambda chunk: plane_of_triples(packed[chunk], lowest, width).view(np.uint32)[:, :words],
            rows,
            4 * packed.shape[1],
        )

    return stream.derive("uint32", (rows, words), split)


def _if_centred(plane: RawTensor, zeros: RawTensor) -> RawTensor:
    """A symmetric matrix needs no zero points, provided that they say what the config does."""

    def checked() -> Plane:
        if zeros.array().any():
            raise CheckpointError(f"{zeros} is off centre, although the config says sym; is checkpoint_format right?")
        return plane.array()

    return plane.derive(plane.dtype, plane.shape, checked)


def _transposed(tensor: RawTensor, dtype: str) -> RawTensor:
    columns, rows = tensor.shape

    def transpose() -> np.ndarray:
        stored = tensor.array().view(dtype)
        # Copied first, a strip stays in the cache while it is read across.
        return by_rows(lambda chunk: stored[:, chunk].copy().T, rows, columns * stored.itemsize, multiple=16)

    return tensor.derive(dtype, (rows, columns), transpose)


def _take_scales(pool: TensorPool, matrix: Matrix, scheme: Scheme) -> RawTensor:
    scales = pool.take(f"{matrix.path}.scales", scale_shape(matrix, scheme)[::-1])
    return _transposed(scales, scales.dtype)


def _take_zeros(pool: TensorPool, matrix: Matrix, scheme: Scheme, unpack: Callable[[Words], np.ndarray]) -> RawTensor:
    """Zero points relative to the middle code. `unpack` gives a byte for each row."""
    rows, groups = scale_shape(matrix, scheme)
    packed = pool.take(f"{matrix.path}.qzeros", (groups, _words(rows, scheme)), ("int32",))

    def signed() -> Int8[np.ndarray, "rows groups"]:
        zeros = unpack(packed.array().view(np.uint32))[:, :rows] - np.uint8(2 ** (scheme.bits - 1))
        return np.ascontiguousarray(zeros.T).view(np.int8)

    return packed.derive("int8", (rows, groups), signed)


def _awq_plane(words: UInt32[np.ndarray, "K row_words"], fields: np.ndarray, rows: int) -> Plane:
    per_word = len(fields)

    def repack(chunk: slice) -> Plane:
        strip = words[:, chunk.start // per_word : ceil_div(chunk.stop, per_word)]
        strip = pad_to(strip, (round_up(len(strip), per_word), strip.shape[1]))
        tiles = transpose_fields(strip.reshape(-1, per_word, strip.shape[1]))
        return tiles.take(fields, axis=1).T.reshape(-1, len(tiles))[: chunk.stop - chunk.start]

    return by_rows(repack, rows, 4 * ceil_div(len(words), per_word), multiple=16 * per_word)
