import jax
import numpy as np
import pytest

from pallas_kernels import InputQuantizer, Scheme, quantize, quantized_matmul
from tests.pallas_kernels.references import BF16, E2M1, E4M3

X = (np.random.default_rng(0).normal(size=(6, 64)) * np.logspace(-1, 3, 6)[:, None]).astype(np.float32)
PER_TOKEN = Scheme(8, "float", "token", dynamic=True)
NVFP4 = InputQuantizer(Scheme(4, "float", "group", 16, dynamic=True), np.float32(0.8))

MXFP4 = Scheme(4, "float", "group", 32, dynamic=True)


def assert_rounds(quantizer, scales, dtype, largest):
    got = jax.jit(lambda x: quantizer.round(x).values(quantizer.group_size(64)))(X)
    np.testing.assert_allclose(
        got, np.clip(X / scales, -largest, largest).astype(dtype).astype(float) * scales, rtol=1e-6
    )


def test_a_capped_range_clips():
    peaks = np.minimum(abs(X).max(1, keepdims=True), 1200)
    assert_rounds(InputQuantizer(PER_TOKEN, max_magnitude=1200.0), peaks / 448, E4M3, 448)


def test_power_of_two_scales_round_up():
    quantizer = InputQuantizer(PER_TOKEN, power_of_two=True)
    assert_rounds(quantizer, 2 ** np.ceil(np.log2(abs(X).max(1, keepdims=True) / 448)), E4M3, 448)
    assert quantizer.round(np.full((1, 4), 896, np.float32)).scale == 2


@pytest.mark.parametrize(
    ("bits", "peaks", "scales"),
    [(4, [3.49, 3.5, 6.99, 7], [0.5, 1, 1, 2]), (8, [223.9, 224, 447.9, 448], [0.5, 1, 1, 2])],
)
def test_mx_scales_change_where_those_of_compressed_tensors_do(bits, peaks, scales):
    quantizer = InputQuantizer(Scheme(bits, "float", "group", 32, dynamic=True), power_of_two="mx")
    assert quantizer.round(-np.float32([peaks]).repeat(32, axis=1)).scale.tolist() == [scales]


def test_nvfp4_rounds_its_scales_too():
    local = (abs(X).reshape(6, 4, 16).max(-1) / 6 * NVFP4.scale).astype(E4M3)
    assert_rounds(NVFP4, (local.astype(np.float32) / NVFP4.scale).repeat(16, 1), E2M1, 6)


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        (Scheme(8, "float", "channel"), InputQuantizer(PER_TOKEN, power_of_two=True)),
        (Scheme(8, "float", "group", 16), InputQuantizer(Scheme(8, "float", "tensor"), np.float32(1e-3))),
        (Scheme(8, "int", "channel"), InputQuantizer(Scheme(8, "int", "token", symmetric=False, dynamic=True))),
        (Scheme(4, "int", "group", 32, symmetric=False), NVFP4),
        (MXFP4, InputQuantizer(MXFP4, power_of_two="mx")),
    ],
)
def test_zeros_and_huge_values_give_no_nan(weights, inputs):
    x, w = X.copy(), X.copy()
    x[0], x[1, :16], x[2, 0], w[3], w[4, :32] = 0, 0, 1e20, 0, 0
    y = np.asarray(quantized_matmul(x.astype(BF16), quantize(w, weights), inputs=inputs), np.float32)
    assert np.isfinite(y).all()
    assert not y[0].any()
    assert not y[:, 3].any()
