"""Random packed weights and rounded activations, each with its meaning worked out in NumPy."""

import dataclasses

import ml_dtypes
import numpy as np

from pallas_kernels import Encoding, Grid, QuantizedArray, Scheme, pack_planes

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

SCHEMES = {
    "int4-group128": Scheme(4, "int", "group", 128),
    "int4-channel": Scheme(4, "int", "channel"),
    "int4-group64-zeros": Scheme(4, "int", "group", 64, symmetric=False),
    "int4-channel-zeros": Scheme(4, "int", "channel", symmetric=False),
    "int2-group64-zeros": Scheme(2, "int", "group", 64, symmetric=False),
    "int3-group128-zeros": Scheme(3, "int", "group", 128, symmetric=False),
    "int3-group16": Scheme(3, "int", "group", 16),
    "int5-group32": Scheme(5, "int", "group", 32),
    "int8-tensor": Scheme(8, "int", "tensor"),
    "int8-channel": Scheme(8, "int", "channel"),
    "int8-group32": Scheme(8, "int", "group", 32),
    "int8-group96-zeros": Scheme(8, "int", "group", 96, symmetric=False),
    "fp8-tensor": Scheme(8, "float", "tensor"),
    "fp8-channel": Scheme(8, "float", "channel"),
    "fp8-block": Scheme(8, "float", "block", block_size=(128, 128)),
    "fp8-block48x64": Scheme(8, "float", "block", block_size=(48, 64)),
}
# bits, group size, encoding, whether there is an offset
NESTED = {
    "nested4-offset": (4, 32, Encoding(), True),
    "nested2-group16-offset": (2, 16, Encoding(), True),
    "nested5-offset": (5, 32, Encoding(), True),
    "nested6-group16": (6, 16, Encoding(bias=32), False),
    "nested-table": (4, 32, Encoding(table=IQ4), False),
}
FORMATS = [*SCHEMES, *NESTED, "act-order", "nvfp4", "fnuz", "mxfp8"]


def spread(values, block, shape):
    return np.kron(values.astype(np.float64), np.ones(block))[: shape[0], : shape[1]]


def random_weight(name, shape, seed=0):
    """A QuantizedArray, and the float64 matrix that it should stand for."""
    rng = np.random.default_rng(seed)

    def per_block(block, low, high, dtype):
        values = rng.uniform(low, high, [-(-n // b) for n, b in zip(shape, block, strict=True)]).astype(dtype)
        return Grid(values, block), spread(values, block, shape)

    if name == "act-order":
        w, stored = random_weight("int4-group64-zeros", shape, seed)
        order, matrix = rng.permutation(shape[1]).astype(np.int32), np.empty_like(stored)
        matrix[:, order] = stored
        return w.with_grids(list(w.grids), column_order=order), matrix
    if name == "nvfp4":
        codes, scheme = rng.integers(0, 16, shape, dtype=np.uint8).view(E2M1), Scheme(4, "float", "group", 16)
        (divisor, g), (local, s) = per_block(shape, 2e3, 4e3, np.float32), per_block((1, 16), 20, 440, E4M3)
        w = QuantizedArray.from_codes(codes, local.values, scheme)
        return dataclasses.replace(w, scale=(divisor, local), scale_divides=True), codes.astype(np.float64) * s / g
    if name == "mxfp8":
        codes, scale = rng.uniform(-448, 448, shape).astype(E4M3), 2.0 ** per_block((1, 32), -13, -9, int)[0].values
        w = QuantizedArray.from_codes(codes, scale.astype(BF16), Scheme(8, "float", "group", 32))
        return w, codes.astype(np.float64) * spread(scale, (1, 32), shape)
    if name == "fnuz":
        codes = rng.choice(np.delete(np.arange(256, dtype=np.uint8), 0x80), shape)
        scale, scales = per_block(shape, 1e-3, 2e-3, np.float32)
        w = QuantizedArray(shape, SCHEMES["fp8-tensor"], Encoding(fp8=True, fnuz=True), pack_planes(codes, 8), (scale,))
        return w, codes.view(ml_dtypes.float8_e4m3fnuz).astype(np.float64) * scales
    if name in NESTED:
        bits, group, encoding, has_offset = NESTED[name]
        codes = rng.integers(0, 2**bits, shape, dtype=np.uint8)
        values = np.array(encoding.table)[codes] if encoding.table else codes.astype(int) - encoding.bias
        outer, d = per_block((1, 256), 1e-4, 3e-4, np.float16)
        inner, s = per_block((1, group), 1 if has_offset else -64, 64, np.int8)
        offset, matrix = (), d * s * values
        if has_offset:
            (outer_min, dmin), (inner_min, n) = (
                per_block((1, 256), -2e-3, -1e-3, np.float16),
                per_block((1, group), 0, 64, np.int8),
            )
            offset, matrix = (outer_min, inner_min), matrix + dmin * n
        scheme = Scheme(bits, "int", "group", group, symmetric=not has_offset)
        return QuantizedArray(shape, scheme, encoding, pack_planes(codes, bits), (outer, inner), None, offset), matrix

    scheme = SCHEMES[name]
    low, high = scheme.code_range
    if scheme.type == "float":
        bits = rng.integers(0, 0x7F, shape, dtype=np.uint8) | rng.integers(0, 2, shape, dtype=np.uint8) << 7
        codes = bits.view(E4M3)  # every finite number, subnormals too
    else:
        codes = rng.integers(low, high + 1, shape, dtype=np.int8)
    scale, scales = per_block(scheme.block(shape), 0.1 / high, 0.4 / high, BF16 if scheme.bits == 4 else np.float32)
    zero, zeros = (None, 0) if scheme.symmetric else per_block(scheme.block(shape), low, high, np.int8)
    w = QuantizedArray.from_codes(codes, scale.values, scheme, zero and zero.values)
    return w, (codes.astype(np.float64) - zeros) * scales


def rounded(x, scheme, scale=None, zero_point=0):
    """Activations after quantization, by the formulas of compressed-tensors."""
    x = np.asarray(x).astype(np.float32)
    if scheme.group_size and x.shape[1] > scheme.group_size:
        return np.hstack(
            [rounded(x[:, i : i + scheme.group_size], scheme) for i in range(0, x.shape[1], scheme.group_size)]
        )
    if scheme.type == "float":
        scale = np.abs(x).max(1, keepdims=True) / np.float32(448) if scale is None else np.float32(scale)
        return np.clip(x / scale, -448, 448).astype(E4M3).astype(np.float64) * scale
    if scale is None and scheme.symmetric:
        scale = np.abs(x).max(1, keepdims=True) / np.float32(127.5)
    elif scale is None:
        low, high = np.minimum(x.min(1, keepdims=True), 0), np.maximum(x.max(1, keepdims=True), 0)
        scale = (high - low) / np.float32(255)
        zero_point = np.round(-128 - low / scale)
    return (np.clip(np.round(x / np.float32(scale)) + zero_point, -128, 127) - zero_point).astype(np.float64) * scale


def relative_error(got, want):
    """mean |error| / mean |reference|, which a NaN fails."""
    assert got.shape == want.shape
    return float(np.abs(np.asarray(got).astype(np.float64) - want).mean() / np.abs(want).mean())
