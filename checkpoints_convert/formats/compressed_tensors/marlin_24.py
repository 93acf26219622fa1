"""`marlin-24`: 2:4 sparse codes in the order that a tensor-core kernel wanted them, expanded to a dense plane."""

import functools

import numpy as np
from jaxtyping import Int, UInt8, UInt16

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.formats.common.bit_fields import split_fields
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.stored_codes import Plane, plane_shape, quantized_weight, scale_shape
from checkpoints_convert.formats.common.weight_format import Matrix
from pallas_kernels import Scheme

# Codes and their positions are both shuffled within tiles of this many rows and columns.
TILE_ROWS, TILE_COLUMNS = 64, 32


def take_marlin_24(pool: TensorPool, matrix: Matrix, scheme: Scheme) -> StoredTensor:
    path, (rows, columns), bits = matrix.path, matrix.shape, scheme.bits
    if rows % TILE_ROWS or columns % TILE_COLUMNS:
        raise CheckpointError(f"{pool.label}: {path} is {rows} x {columns}, which is not whole marlin-24 tiles")
    codes = pool.take(f"{path}.weight_packed", (columns // TILE_COLUMNS, rows * bits // 2), ("int32",))
    meta = pool.take(f"{path}.meta", (columns // TILE_COLUMNS, 2 * rows), ("int16",))
    scales = pool.take(f"{path}.scale_packed", scale_shape(matrix, scheme)[::-1])
    plane = codes.derive("uint32", plane_shape(matrix, bits), lambda: _dense_plane(codes, meta, matrix, bits))
    scale = scales.derive(scales.dtype, scales.shape[::-1], lambda: _natural_scales(scales.array()))
    return quantized_weight("marlin-24", matrix, scheme, planes=(plane,), scale=scale)


def _natural_scales(stored: np.ndarray) -> np.ndarray:
    """Some writers left several groups unshuffled, with no mark of it. This reads them as vLLM's kernel did."""
    if len(stored) > 1:
        stored = stored.reshape(len(stored), -1, 4, 2).swapaxes(2, 3).reshape(stored.shape)
    return np.ascontiguousarray(stored.T)


@functools.cache
def _code_places(bits: int) -> Int[np.ndarray, "64 16"]:
    """Where in a tile each kept code of each row is."""
    thread, step, upper, pair = np.indices((32, 4, 2, 4)).reshape(4, -1)
    column = 2 * (thread % 4) + pair % 2 + 8 * (pair // 2)
    row = 16 * (thread // 8) + 8 * (thread // 4 % 2) + 4 * upper + step
    # Each word then holds its even entries before its odd ones.
    entry = np.arange(1024).reshape(-1, 16 // bits, 2).swapaxes(1, 2).ravel()
    places = np.empty((TILE_ROWS, 16), np.intp)
    places[row[entry], column[entry]] = np.arange(1024)
    return places


@functools.cache
def _meta_places() -> Int[np.ndarray, "64 2"]:
    """Where in a tile each row's two words of positions are. This is CUTLASS's order."""
    row, column = np.indices((TILE_ROWS, 2))
    return 4 * (row % 2) + 2 * column + 64 * (row % 4 // 2) + 8 * (row // 8) + row % 8 // 4


def _untile(tiles: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From one row for each column of tiles to the matrix's own rows."""
    picked = tiles.reshape(len(tiles), -1, places.size).take(places, axis=2)
    pieces = picked.view((np.void, picked.shape[-1] * picked.itemsize)).reshape(len(tiles), -1)
    return np.ascontiguousarray(pieces.T).view(tiles.dtype)


def _dense_plane(codes: RawTensor, meta: RawTensor, matrix: Matrix, bits: int) -> Plane:
    stored_codes, stored_meta = codes.array().view(np.uint8), meta.array().view(np.uint16)

    def expand(rows: slice) -> Plane:
        packed = stored_codes[:, rows.start * 2 * bits : rows.stop * 2 * bits]
        kept = _untile(split_fields(packed, bits), _code_places(bits))
        words: UInt16[np.ndarray, "rows words"] = _untile(
            stored_meta[:, 2 * rows.start : 2 * rows.stop], _meta_places()
        )
        positions = split_fields(words.view(np.uint8), 4)
        if ((positions & 3) == (positions >> 2)).any():
            raise CheckpointError(f"{meta} puts two values in one place; the checkpoint is damaged")
        return _spread(kept, positions, bits)

    return by_rows(expand, matrix.shape[0], matrix.shape[1], multiple=TILE_ROWS)


def _spread(kept: UInt8[np.ndarray, "N half"], positions: UInt8[np.ndarray, "N quarter"], bits: int) -> Plane:
    """Four codes from each two. The others get the code for zero, which is the top bit alone."""
    zero, four_codes = 2 ** (bits - 1), f"u{bits // 2}"
    first, second = ((kept[:, i::2] ^ zero).astype(four_codes) for i in range(2))
    dense = (first << ((positions & 3) * bits)) | (second << ((positions >> 2) * bits))
    return (dense ^ sum(zero << (i * bits) for i in range(4))).view(np.uint32)
