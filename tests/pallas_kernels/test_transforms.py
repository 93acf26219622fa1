"""The operations under `jax.grad` and `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    KVFormat,
    Scheme,
    per_block_cast_to_fp8,
    per_token_group_quant_fp8,
    quantize,
    quantized_matmul,
)
from tests.pallas_kernels.references import BF16, E4M3, FORMATS, random_weight, relative_error
from tests.pallas_kernels.test_matmul import TOLERANCE, activations

PER_TOKEN = Scheme(8, "float", "token", dynamic=True)


def pulled_back(x, w, y, backend="auto", inputs=None):
    return jax.vjp(lambda x: quantized_matmul(x, w, inputs=inputs, backend=backend), x)[1](y)[0]


@pytest.mark.parametrize(
    "name", ["act-order", *(pytest.param(n, marks=pytest.mark.slow) for n in ("nested4-offset", "int4-channel-zeros"))]
)
def test_the_backward_pass_on_each_backend(check, name):
    (w, matrix), x, y = random_weight(name, (50, 320)), activations(3, 320), activations(3, 50)

    def verify(gradient):
        assert gradient.dtype == BF16
        assert relative_error(gradient, y.astype(np.float64) @ matrix) < TOLERANCE["bfloat16"]

    check(pulled_back, (x, w, y), verify)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_an_exact_gradient(name):
    (w, matrix), x, y = random_weight(name, (50, 300)), activations(3, 300, np.float32), activations(3, 50, np.float32)
    assert relative_error(jax.jit(pulled_back)(x, w, y), y @ matrix) < 1e-6


def test_rounding_the_input_passes_gradients_straight_through():
    (w, matrix), x = random_weight("fp8-channel", (50, 128)), activations(3, 128, np.float16)
    y = activations(3, 50, np.float16)
    gradient = jax.jit(pulled_back, static_argnames="inputs")(x, w, y, inputs=PER_TOKEN)
    assert relative_error(gradient, y.astype(np.float64) @ matrix) < TOLERANCE["float16"]


def test_rounding_for_the_cache_passes_gradients_straight_through():
    k, v, dk, dv = np.random.default_rng(0).normal(size=(4, 3, 2, 8)).astype(np.float32)
    stored = KVFormat(np.dtype(E4M3), jnp.full((2, 2), 0.01))
    (rounded, _), pull_back = jax.vjp(lambda k, v: stored.as_stored(k, v, jnp.float32), k, v)
    assert 0.005 < relative_error(rounded, k) < 0.05
    np.testing.assert_array_equal(pull_back((dk, dv)), (dk, dv))


def test_the_backward_pass_keeps_only_the_packed_weight():
    w, x = jax.device_put(random_weight("int4-group128", (64, 256))[0]), activations(8, 256, np.float32)
    _, pull_back = jax.eval_shape(lambda x, w: jax.vjp(lambda x: quantized_matmul(x, w), x), x, w)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back)) == w.nbytes


def test_vmap_makes_one_matmul_of_more_rows():
    (w, matrix), x = random_weight("int4-group128", (10, 256)), activations(24, 256, np.float32).reshape(2, 4, 3, 256)
    mapped = jax.jit(jax.vmap(jax.vmap(lambda rows: quantized_matmul(rows, w), 1)))
    np.testing.assert_allclose(mapped(x), (x @ matrix.T).swapaxes(1, 2), atol=1e-4)
    assert "(tensor<24x256xf32>, tensor<10x256xf32>) -> tensor<24x10xf32>" in mapped.lower(x).as_text()


def test_vmap_over_weights():
    (a, a_matrix), (b, b_matrix) = (random_weight("int4-group128", (10, 256), seed) for seed in (0, 1))
    x, both = activations(3, 256, np.float32), jax.tree.map(lambda *leaves: np.stack(leaves), a, b)
    got = jax.jit(jax.vmap(quantized_matmul, (None, 0)))(x, both)
    np.testing.assert_allclose(got, [x @ a_matrix.T, x @ b_matrix.T], atol=1e-4)


@pytest.mark.parametrize(
    "rounded",
    [
        lambda w: quantize(w, Scheme(4, "int", "group", 128)).dequantize(),
        lambda w: per_token_group_quant_fp8(w, 128)[1],
        lambda w: per_block_cast_to_fp8(w)[1],
    ],
)
def test_rounding_to_codes_refuses_a_gradient(rounded):
    with pytest.raises(TypeError, match="straight through"):
        jax.grad(lambda w: rounded(w).sum())(np.ones((2, 128), np.float32))


def test_the_recipe_for_a_straight_through_gradient():
    def total(w):
        rounded = quantize(jax.lax.stop_gradient(w), Scheme(4, "int", "group", 128)).dequantize()
        return (w + jax.lax.stop_gradient(rounded - w)).sum()

    assert (jax.jit(jax.grad(total))(np.ones((2, 128), np.float32)) == 1).all()
