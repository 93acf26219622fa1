"""Float matrices on the single-token kernel, and a batch's router."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    Linear,
    Stacking,
    Sum,
    for_several_products,
    prepare,
    project,
    project_each,
)
from tests.pallas_kernels.references import BF16, random_weight, relative_error
from tests.pallas_kernels.test_vector import normed_rows, on_hopper, random_row


@pytest.mark.parametrize(("width", "recipe", "rows"), [(736, "norm", 21), (512, "silu", 1)])
def test_floats_share_a_launch_with_a_packed_matrix(check, width, recipe, rows):
    check_floats(check, (64, width), recipe, rows)


def check_floats(check, shape, recipe, rows):
    """Each has a bias."""
    (w, matrix), (row, x) = random_weight("int4-group128", shape), random_row(recipe, shape[1], BF16)
    floats = np.random.default_rng(4).normal(size=(rows, shape[1])).astype(BF16)
    biases = [np.random.default_rng(5).normal(size=count).astype(BF16) for count in (shape[0], rows)]

    def multiply(row, w, floats, biases, backend):
        groups = [[Linear(prepare(w, row.dtype, None, backend), None, biases[0])], [Linear(floats, None, biases[1])]]
        return [each.total() for each in project_each(row, groups, backend, [jnp.float32] * 2)[0]]

    def verify(results):
        assert max(map(relative_error, results, [matrix @ x + biases[0], floats.astype("f8") @ x + biases[1]])) < 2e-4

    check(multiply, (row, w, floats, biases), verify)


def check_lone_floats(check, shape, recipe):
    rng, (row, x) = np.random.default_rng(4), random_row(recipe, shape[1], BF16)
    floats, bias, onto = (rng.normal(size=each).astype(BF16) for each in (shape, shape[0], (2, shape[0])))

    def multiply(row, floats, bias, onto, backend):
        return project(row, [Linear(floats, None, bias)], backend, onto=Sum(onto, row.dtype), out_dtype="f4")[0].total()

    def verify(y):
        assert relative_error(y, floats.astype("f8") @ x + bias + onto.astype("f8").sum(0)) < 2e-4

    check(multiply, (row, floats, bias, onto), verify)


def test_floats_take_a_bias_and_the_residual(check):
    check_lone_floats(check, (18, 288), "silu")


def check_own_floats(check, tokens, stacking, width):
    rng = np.random.default_rng(5)
    x, stack = (rng.normal(size=(count, width)).astype(BF16) for count in (tokens, stacking.total_rows))
    chosen = rng.integers(stacking.experts, size=tokens, dtype=np.int32)
    want = np.einsum("tk,tnk->tn", x.astype("f8"), stack.astype("f8").reshape(stacking.experts, -1, width)[chosen])

    def multiply(x, stack, chosen, backend):
        linear = Linear(stack.reshape(stacking.experts, -1, width), chosen=chosen)
        return project(Sum.of(x), [linear], backend, out_dtype=jnp.float32)[0].total()

    check(multiply, (x, stack, chosen), lambda y: np.testing.assert_allclose(y, want, atol=2e-5 * width**0.5))


def test_each_token_takes_its_own_floats(check):
    check_own_floats(check, 3, Stacking(4, 6), 256)


def check_shared_floats(check, tokens, shape):
    (rows, x), floats = normed_rows(tokens, shape[1]), np.random.default_rng(4).normal(size=shape).astype(BF16)

    def verify(y):
        assert max(map(relative_error, y, x @ floats.astype("f8").T)) < 2e-4

    def multiply(rows, floats, backend):
        return project(rows, [Linear(floats)], backend, out_dtype=jnp.float32)[0].total()

    check(multiply, (rows, floats), verify)


def test_a_few_tokens_share_some_floats(check):
    check_shared_floats(check, 3, (5, 256))


def check_router(check, tokens, shape):
    (rows, x), floats = normed_rows(tokens, shape[1]), np.random.default_rng(4).normal(size=shape).astype(BF16)

    def route(rows, floats, backend):
        value, stream = for_several_products(rows, backend)
        return project(value, [Linear(floats)], backend, out_dtype=jnp.float32)[0].total(), stream.value()

    def verify(result):
        assert max(map(relative_error, result[0], x @ floats.astype("f8").T)) < 2e-4
        np.testing.assert_array_equal(result[1], rows.terms.sum(0).astype(BF16))

    check(route, (dataclasses.replace(rows, terms=rows.terms[1:], residual=rows.terms[0]), floats), verify)


@pytest.mark.hopper_only
def test_more_tokens_are_normed_once_for_a_router(check):
    check_router(check, 17, (5, 2048))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "recipe", "rows"), [((4096, 14336), "silu", 16), ((6144, 4096), "norm", 48), ((1024, 2880), "norm", 257)]
)
def test_floats_at_real_shapes(shape, recipe, rows):
    check_floats(on_hopper, shape, recipe, rows)
    check_own_floats(on_hopper, 32, Stacking(8, rows), shape[1])
    check_shared_floats(on_hopper, 16, (rows, shape[1]))
    check_router(on_hopper, 100, (rows, shape[1]))
    check_lone_floats(on_hopper, (1001, min(shape[1], 4096)), recipe)
