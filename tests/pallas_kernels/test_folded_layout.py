"""Matrices whose last step is short, and shared between tiles of rows."""

import jax
import numpy as np
import pytest

from pallas_kernels import InputQuantizer, Scheme, prepare, quantized_matmul, take_rows
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout
from pallas_kernels.linear.sm90.byte_layout import ByteLayout
from tests.pallas_kernels.conftest import HOPPER, lowers
from tests.pallas_kernels.references import BF16, FORMATS, random_weight, relative_error
from tests.pallas_kernels.test_matmul import TOLERANCE, activations
from tests.pallas_kernels.test_transforms import pulled_back

slow = pytest.mark.slow


def folded_weight(name, shape):
    w, matrix = random_weight(name, shape)
    # Transposing bfloat16 crashes XLA's compiler for some CPUs.
    w = jax.tree.map(lambda leaf: leaf.astype(np.float32) if leaf.dtype == BF16 else leaf, w)
    assert FoldedLayout.of(w) is not None
    return w, matrix


@pytest.mark.parametrize(
    ("name", "m", "n", "k"),
    [
        ("int5-group32", 3, 300, 320),  # four tiles share a step, and the fifth has one alone
        pytest.param("int4-group128", 1, 130, 896, marks=slow),  # two do, and K is split
        pytest.param("int4-channel-zeros", 2, 128, 40, marks=slow),  # no whole step
        pytest.param("nvfp4", 2, 400, 64, marks=slow),  # padding must not divide by zero
        pytest.param("act-order", 300, 130, 320, marks=slow),  # widened first
    ],
)
def test_product(check, name, m, n, k):
    (w, matrix), x = folded_weight(name, (n, k)), activations(m, k)

    def verify(y):
        assert relative_error(y, x.astype(np.float64) @ matrix.T) < TOLERANCE["bfloat16"]

    check(quantized_matmul, (x, w), verify)


@slow
@pytest.mark.parametrize("name", ["int8-channel", "int5-group32"])
def test_backward_pass(check, name):
    (w, matrix), y = folded_weight(name, (130, 384)), activations(3, 130)

    def verify(gradient):
        assert relative_error(gradient, y.astype(np.float64) @ matrix) < TOLERANCE["bfloat16"]

    check(pulled_back, (activations(3, 384), w, y), verify)


@slow
@pytest.mark.parametrize("name", FORMATS)
def test_folding_is_reversible_to_the_bit(name):
    (w, matrix), rows = folded_weight(name, (200, 300)), np.array([199, 0, 130, 64])
    folded = jax.jit(FoldedLayout.of(w).arrange)(w)
    restored, taken = jax.jit(lambda w, rows: (w.canonical(), take_rows(w, rows).dequantize()))(folded, rows)
    assert jax.tree.structure(restored) == jax.tree.structure(w)
    assert [np.asarray(x).tobytes() for x in jax.tree.leaves(restored)] == [x.tobytes() for x in jax.tree.leaves(w)]
    np.testing.assert_allclose(taken, matrix[rows], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["int4-group128", "int5-group32", "int8-channel"])
@pytest.mark.parametrize("width", [576, 896, 960, 1152, 1376])
@lowers
def test_real_widths_stay_packed(name, width):
    w = random_weight(name, (1024, width))[0]
    assert jax.eval_shape(lambda w: prepare(w, BF16, None, HOPPER), w).nbytes <= 1.07 * w.nbytes


@pytest.mark.parametrize(("width", "layout"), [(376, ByteLayout), (576, FoldedLayout), (896, ByteLayout)])
@lowers
def test_rounded_inputs_meet_bytes_unless_those_need_much_padding(width, layout):
    w, inputs = (
        random_weight("fp8-channel", (1024, width))[0],
        InputQuantizer(Scheme(8, "float", "token", dynamic=True)),
    )
    prepared = jax.eval_shape(lambda w: prepare(w, BF16, inputs, HOPPER), w)
    assert isinstance(prepared.layout, layout) and prepared.nbytes <= 1.08 * w.nbytes
