"""GPTQ and AWQ: unsigned codes, zero points and scales, all stored transposed."""

import dataclasses
import re

import numpy as np
from jaxtyping import Int16, UInt32

from checkpoints_convert.bit_fields import split_fields, transpose_fields
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.hf.stored_codes import (
    INDEX_TYPES,
    Plane,
    is_stored_as_float,
    plane_shape,
    quantized_weight,
    scale_shape,
)
from checkpoints_convert.hf.weight_format import Converted, Matrix, Plain
from checkpoints_convert.row_chunks import by_rows
from checkpoints_convert.settings import Settings, is_integer
from checkpoints_convert.tensor_pool import RawTensor, TensorPool
from pallas_kernels import Scheme
from pallas_kernels.arrays import ceil_div, pad_to, round_up


class Gptq:
    promises_kv_scales = False

    def __init__(self, settings: Settings) -> None:
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        # The first version stores each zero point less one.
        self.zeros_short_by = int(settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq")
        settings.choice("is_marlin_format", (False,), False)
        settings.choice("rotation", (None,), None)
        self.default = _gptq_options(settings)
        self.overrides = []
        rules = settings.section("dynamic")
        for rule in rules.values:
            try:
                pattern = re.compile(rule.removeprefix("+:").removeprefix("-:"))
            except re.error as error:
                raise settings.invalid("dynamic", f"keyed by valid patterns ({error})") from error
            changes = rules.section(rule)
            merged = dataclasses.replace(changes, values={**settings.values, **changes.values})
            self.overrides.append((pattern, _gptq_options(merged)))

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        path = matrix.path
        matching = (options for rule, options in self.overrides if any(map(rule.match, (path, *matrix.other_paths))))
        scheme, act_order = next(matching, self.default)
        shape = plane_shape(matrix, scheme.bits)
        plane = _transposed(pool.take(f"{path}.qweight", shape[::-1], ("int32",)), "uint32")
        zeros = _take_zeros(pool, matrix, scheme, np.arange(32 // scheme.bits), self.zeros_short_by)
        if scheme.symmetric:
            plane = _if_centred(plane, zeros)
        has_order = f"{path}.g_idx" in pool or (act_order and scheme.strategy == "group")
        weight = quantized_weight(
            "gptq",
            matrix,
            scheme,
            plane=plane,
            scale=_take_scales(pool, matrix, scheme),
            zero_point=None if scheme.symmetric else zeros,
            column_groups=pool.take(f"{path}.g_idx", matrix.shape[1:], INDEX_TYPES) if has_order else None,
        )
        return Converted(weight)


class Awq:
    promises_kv_scales = False

    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format"):
            if settings.text(key, "gemm").lower() != "gemm":
                raise settings.unsupported(key, "qjax reads only AWQ's 'gemm' layout")
        if settings.get("backend") == "llm-awq":
            raise settings.unsupported("backend", "qjax reads only AutoAWQ's layout")
        keys = ("w_bit", "q_group_size") if "w_bit" in settings else ("bits", "group_size")
        self.scheme = _read_scheme(settings, *keys, symmetric=False)

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        scheme, (rows, columns) = self.scheme, matrix.shape
        per_word = 32 // scheme.bits
        # A word holds its even rows and then its odd ones. This is the field of each row.
        fields = np.arange(per_word).reshape(2, -1).T.ravel()
        codes = pool.take(f"{matrix.path}.qweight", (columns, ceil_div(rows, per_word)), ("int32",))
        plane = codes.derive(
            "uint32", plane_shape(matrix, scheme.bits), lambda: _awq_plane(codes.array().view(np.uint32), fields, rows)
        )
        scale, zeros = _take_scales(pool, matrix, scheme), _take_zeros(pool, matrix, scheme, fields, short_by=0)
        return Converted(quantized_weight("awq", matrix, scheme, plane=plane, scale=scale, zero_point=zeros))


def _gptq_options(settings: Settings) -> tuple[Scheme, bool]:
    """The scheme, and whether act-order is promised. Stored zero points are right whatever `sym` would have said."""
    scheme = _read_scheme(settings, "bits", "group_size", symmetric=settings.flag("sym", False))
    return scheme, settings.flag("desc_act", False)


def _read_scheme(settings: Settings, bits_key: str, group_key: str, *, symmetric: bool) -> Scheme:
    bits = int(settings.choice(bits_key, (4, 8)))
    size = settings.checked(group_key, lambda n: is_integer(n) and (n > 0 or n == -1), "positive or -1")
    if size == -1:
        return Scheme(bits, "int", "channel", symmetric=symmetric)
    return Scheme(bits, "int", "group", size, symmetric=symmetric)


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


def _take_zeros(pool: TensorPool, matrix: Matrix, scheme: Scheme, fields: np.ndarray, short_by: int) -> RawTensor:
    """Zero points relative to the middle code. `fields` says where in a word each of its rows is."""
    rows, groups = scale_shape(matrix, scheme)
    packed = pool.take(f"{matrix.path}.qzeros", (groups, ceil_div(rows, len(fields))), ("int32",))
    dtype = "int16" if scheme.bits == 8 and short_by else "int8"  # 255 + 1 is 128 above the middle

    def unpack() -> Int16[np.ndarray, "rows groups"]:
        stored = split_fields(packed.array().view(np.uint8), scheme.bits).reshape(groups, -1, len(fields))
        zeros = stored.take(fields, axis=2).reshape(groups, -1)[:, :rows].astype(np.int16)
        return (zeros + (short_by - 2 ** (scheme.bits - 1))).T.astype(dtype, order="C")

    return packed.derive(dtype, (rows, groups), unpack)


def _awq_plane(words: UInt32[np.ndarray, "K row_words"], fields: np.ndarray, rows: int) -> Plane:
    per_word = len(fields)

    def repack(chunk: slice) -> Plane:
        strip = words[:, chunk.start // per_word : ceil_div(chunk.stop, per_word)]
        strip = pad_to(strip, (round_up(len(strip), per_word), strip.shape[1]))
        tiles = transpose_fields(strip.reshape(-1, per_word, strip.shape[1]))
        return tiles.take(fields, axis=1).T.reshape(-1, len(tiles))[: chunk.stop - chunk.start]

    return by_rows(repack, rows, 4 * ceil_div(len(words), per_word), multiple=16 * per_word)
