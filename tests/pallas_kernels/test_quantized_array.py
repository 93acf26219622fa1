import jax
import numpy as np
import pytest

from pallas_kernels import (
    InputQuantizer,
    QuantizedArray,
    Scheme,
    can_concatenate,
    concatenate_rows,
    prepare,
    quantize,
    slice_columns,
    take_rows,
)
from pallas_kernels.linear.sm90.byte_layout import ByteLayout
from tests.pallas_kernels.conftest import HOPPER, lowers
from tests.pallas_kernels.references import BF16, E4M3, FORMATS, random_weight, spread

SHAPE = (150, 600)
dequantize = jax.jit(QuantizedArray.dequantize)


def assert_means(w, matrix):
    assert w.shape == matrix.shape
    np.testing.assert_allclose(dequantize(w), matrix, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("name", FORMATS)
def test_meaning_survives_taking_and_joining_rows(name):
    (a, a_matrix), (b, b_matrix) = random_weight(name, SHAPE), random_weight(name, (40, 600), seed=1)
    assert_means(a, a_matrix)
    assert_means(take_rows(a, np.array([149, 0, 130])), a_matrix[[149, 0, 130]])
    assert can_concatenate(a, b) == (name != "act-order")
    if name != "act-order":
        assert_means(concatenate_rows([a, b]), np.vstack([a_matrix, b_matrix]))


@pytest.mark.parametrize("name", ["int4-group128", "int8-tensor", "fp8-block", "nested4-offset", "nested6-group16"])
def test_columns_can_be_cut_inside_a_block(name):
    w, matrix = random_weight(name, SHAPE)
    assert_means(slice_columns(w, 200, 400), matrix[:, 200:400])


@pytest.mark.parametrize(
    ("name", "inputs"),
    [(name, None) for name in FORMATS]
    + [("int8-tensor", Scheme(8, "int", "token", symmetric=False, dynamic=True))]
    + [("fp8-block", Scheme(8, "float", "group", 128, dynamic=True))],
)
@lowers
def test_prepare_is_reversible_to_the_bit(name, inputs):
    (w, matrix), rows = random_weight(name, SHAPE), np.array([149, 0, 130])
    # Transposing bfloat16 crashes XLA's compiler for some CPUs, where only this test rearranges weights for a kernel.
    w = jax.tree.map(lambda leaf: leaf.astype(np.float32) if leaf.dtype == BF16 else leaf, w)
    prepared = ByteLayout.of(w, InputQuantizer.of(inputs)).arrange(w) if inputs else prepare(w, BF16, None, HOPPER)
    restored, taken = jax.jit(lambda w: (w.canonical(), take_rows(w, rows)))(prepared)
    assert prepared.layout is not None
    assert jax.tree.structure(restored) == jax.tree.structure(w)
    for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(w), strict=True):
        assert (got.dtype, np.asarray(got).tobytes()) == (want.dtype, want.tobytes())
    assert_means(taken, matrix[rows])


@pytest.mark.parametrize(
    ("name", "bits_per_weight"), [("int4-group128", 4.125), ("nested4-offset", 4.625), ("nested6-group16", 6.5625)]
)
@lowers
def test_prepared_weights_stay_packed(name, bits_per_weight):
    w, _ = random_weight(name, (64, 512))
    assert w.nbytes == prepare(w, BF16, None, HOPPER).nbytes == 64 * 512 * bits_per_weight / 8


@pytest.mark.parametrize(
    "scheme",
    [Scheme(4, "int", "group", 128), Scheme(8, "int", "channel"), Scheme(2, "int", "block", block_size=(8, 32))],
    ids=str,
)
def test_quantize_rounds_to_the_nearest_step(scheme):
    w = np.random.default_rng(0).normal(size=(20, 300)).astype(np.float32)
    w[:8, :128] = 0
    rows, columns = scheme.block(w.shape)
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(w), range(0, 20, rows)), range(0, 300, columns), axis=1)
    step = spread(peaks, (rows, columns), w.shape) / (2 ** (scheme.bits - 1) - 0.5)
    got = np.asarray(quantize(w, scheme, search=False).dequantize())
    assert (abs(got - w) <= step * 0.50001).all()
    codes = got[step > 0] / step[step > 0]
    np.testing.assert_allclose(codes, codes.round(), atol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(Scheme(4, "int", "group", 128), BF16), (Scheme(3, "int", "group", 64, symmetric=False), np.float16)],
    ids=str,
)
def test_a_search_finds_nearly_the_best_scale_and_rounds_by_it_as_stored(scheme, dtype):
    w = np.random.default_rng(0).standard_t(5, size=(20, 300)).astype(dtype)
    w[:2, :128] = 0
    packed, plain = quantize(w, scheme), quantize(w, scheme, search=False)
    assert packed.scale[0].values.dtype == dtype
    w, block = w.astype(np.float32), scheme.block(w.shape)
    zero_point = 0 if scheme.symmetric else spread(np.asarray(plain.zero_point.values), block, w.shape)

    def rounded(scale):
        step = spread(np.asarray(scale, np.float32), block, w.shape)
        return (np.clip((w / step).round() + zero_point, *scheme.code_range) - zero_point) * step

    def errors(scale):
        return np.add.reduceat((rounded(scale) - w) ** 4, range(0, 300, block[1]), axis=1)

    np.testing.assert_array_equal(packed.dequantize(), rounded(packed.scale[0].values))
    best = np.min([errors(plain.scale[0].values * factor) for factor in np.linspace(0.5, 1.2, 141)], axis=0)
    assert errors(packed.scale[0].values).sum() < 1.1 * best.sum() < errors(plain.scale[0].values).sum()


def test_asymmetric_quantization_spans_the_range():
    w = np.array([[0.0, 1.0, 7.0, 15.0], [-3.0, -1.0, 0.0, 12.0]], np.float32)
    np.testing.assert_allclose(quantize(w, Scheme(4, "int", "channel", symmetric=False)).dequantize(), w, atol=1e-5)


@pytest.mark.parametrize(
    ("codes", "scale", "scheme", "zero_point", "message"),
    [
        (np.full((2, 8), 8), 1.0, Scheme(4, "int", "tensor"), None, r"must lie in \[-8, 7\]"),
        (np.zeros((2, 8)), 1.0, Scheme(4, "int", "tensor"), None, "must be integers"),
        (np.zeros((2, 8), np.int8), 1.0, Scheme(8, "float", "tensor"), None, "float8_e4m3fn"),
        (np.zeros((2, 8), E4M3), np.ones(8), Scheme(8, "float", "channel"), None, r"needs \(2, 1\)"),
        (np.zeros((2, 8), np.int8), 1.0, Scheme(8, "int", "tensor"), 3, "symmetric=False"),
        (np.zeros(8, np.int8), 1.0, Scheme(8, "int", "tensor"), None, "must be a matrix"),
    ],
)
def test_bad_codes(codes, scale, scheme, zero_point, message):
    with pytest.raises(ValueError, match=message):
        QuantizedArray.from_codes(codes, scale, scheme, zero_point)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 9}, "bits must be"),
        ({"type": "posit"}, "type must be"),
        ({"bits": 4.0}, "bits must be"),
        ({"symmetric": "false"}, "must be True or False"),
        ({"strategy": "group"}, "group_size is needed"),
        ({"strategy": "block", "block_size": (128,)}, "two positive integers"),
        ({"type": "float", "symmetric": False}, "must be symmetric"),
    ],
)
def test_bad_schemes(options, message):
    with pytest.raises(ValueError, match=message):
        Scheme(**options)
