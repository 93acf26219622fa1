"""The single-token matmul, with the steps that it takes over from its neighbours."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    InputQuantizer,
    Linear,
    Norm,
    QuantizedArray,
    Scheme,
    Sum,
    prepare,
    project,
)
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout
from pallas_kernels.linear.vector import api
from pallas_kernels.linear.vector.plan import Plan
from tests.pallas_kernels.conftest import execute
from tests.pallas_kernels.references import BF16, FORMATS, random_weight, relative_error, rounded

INPUTS = {
    "int8-channel": InputQuantizer(Scheme(8, "int", "token", dynamic=True)),
    "fp8-channel": InputQuantizer(Scheme(8, "float", "token", dynamic=True)),
    "fp8-tensor": InputQuantizer(Scheme(8, "float", "tensor"), np.float32(0.005)),
    "fp8-block": InputQuantizer(Scheme(8, "float", "group", 128, dynamic=True)),
}
GATES = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def random_row(recipe, width, dtype):
    """A row of two terms, and what it stands for."""
    rng = np.random.default_rng(2)
    terms = rng.normal(size=(2, width * (2 if recipe in GATES else 1))).astype(np.float32)
    terms[0, [7, -width + 7]] = 9  # a positive extreme clips to 127 whichever way its tie at 127.5 falls
    x, options = terms.astype(np.float64).sum(0), {}
    if recipe in GATES:
        x, options = GATES[recipe](x[:width]) * x[width:], {"activation": recipe, "gated": True}
    elif recipe != "sum":
        gain, adds_one = rng.uniform(0.8, 1.2, width).astype(BF16), recipe == "norm+1"
        x *= (gain.astype(np.float64) + adds_one) / np.sqrt(np.mean(x**2) + 0.25)
        options = {"norm": Norm(gain, eps=0.25, adds_one=adds_one)}
    return Sum(terms, np.dtype(dtype), **options), x.astype(dtype).astype(np.float64)


def multiply(row, w, inputs, onto, backend):
    w = prepare(w, row.dtype, inputs, backend)
    assert backend.backend == "xla" or api.suits(dataclasses.replace(w, column_order=None), inputs)
    return project(row, [Linear(w, inputs)], backend, onto=Sum(onto, row.dtype), out_dtype=jnp.float32)[0].total()


def check_product(check, name, shape, recipe, dtype=BF16, rounds=False):
    """The input is rounded as suits the weight, or by the entry of `INPUTS` that `rounds` names."""
    (w, matrix), (row, x) = random_weight(name, shape), random_row(recipe, shape[1], dtype)
    inputs, onto = INPUTS.get(name if rounds is True else rounds), np.random.default_rng(3).normal(size=(2, shape[0]))
    want = matrix @ (rounded(x[None], inputs.scheme, inputs.scale)[0] if rounds else x) + onto.sum(0)

    def verify(y):
        # No weight is rounded. What is left is an input that falls the other way, and fp8's own sums.
        assert relative_error(y, want) < (2e-3 if rounds else 2e-4)

    check(multiply, (row, w, inputs, onto.astype(np.float32)), verify)


@pytest.mark.parametrize(
    ("name", "shape", "recipe", "dtype"),
    [
        ("nested4-offset", (100, 2304), "norm", BF16),  # two uneven splits, and idle warpgroups
        ("nested6-group16", (64, 512), "silu", BF16),
        ("int4-group64-zeros", (64, 256), "gelu_tanh", np.float16),
        ("nested-table", (64, 256), "sum", BF16),
        pytest.param("act-order", (64, 256), "norm", BF16, marks=pytest.mark.slow),
    ],
)
def test_words(check, name, shape, recipe, dtype):
    check_product(check, name, shape, recipe, dtype)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "shape", "recipe", "is_folded"),
    [
        ("int5-group32", (300, 288), "norm", True),  # four tiles share a step, each with half of its slot empty
        ("int4-group128", (64, 448), "silu", False),
        pytest.param("nvfp4", (256, 384), "silu", True, marks=pytest.mark.slow),
        pytest.param("int4-channel-zeros", (256, 64), "norm", True, marks=pytest.mark.slow),  # no whole step
    ],
)
def test_a_short_last_step(check, name, shape, recipe, is_folded):
    assert (FoldedLayout.of(random_weight(name, shape)[0]) is not None) == is_folded
    check_product(check, name, shape, recipe)


@pytest.mark.exhaustive
@pytest.mark.parametrize("inputs", ["int8-channel", "fp8-block"])
def test_a_short_last_step_with_rounded_inputs(check, inputs):
    check_product(check, "int8-group32", (128, 576), "norm", np.float16, rounds=inputs)


@pytest.mark.parametrize(("name", "width", "recipe"), [("int8-channel", 1536, "norm+1"), ("fp8-block", 1280, "norm")])
@pytest.mark.hopper_only
def test_bytes(check, name, width, recipe):
    check_product(check, name, (192, width), recipe, rounds=True)


@pytest.mark.simulated
@pytest.mark.parametrize(("name", "inputs"), [("int4-group128", "int8-channel"), ("int8-group32", "fp8-block")])
def test_words_with_rounded_inputs(check, name, inputs):
    check_product(check, name, (64, 768), "norm", np.float16, rounds=inputs)


@pytest.mark.simulated
def test_inputs_are_rounded_to_every_fp8_value_and_at_every_tie(check):
    values = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, [470, 1e4, 2**-11]]).astype(np.float32)
    x *= np.where(np.arange(256) % 3, 1, -1)
    w = QuantizedArray.from_codes(np.eye(256, dtype=np.int8), np.ones((256, 1), "f4"), Scheme(4, "int", "channel"))
    inputs = InputQuantizer(INPUTS["fp8-tensor"].scheme, np.float32(1))
    want = np.clip(x, -448, 448).astype(jnp.float8_e4m3fn).astype(np.float32)
    verify = functools.partial(np.testing.assert_allclose, desired=want, rtol=2**-6, atol=2**-11)
    check(multiply, (Sum(x[None], np.dtype(BF16)), w, inputs, np.zeros((1, 256), np.float32)), verify)


@pytest.mark.simulated
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 2.0**-50), (BF16, 2.0**55), (np.float16, 2.0**-20)])
def test_codes_that_go_in_as_subnormals_lose_nothing_of_tiny_or_huge_inputs(check, dtype, size, tokens):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(-8, 8, (64, 256), np.int8), (rng.normal(size=(tokens, 256)) * size).astype(dtype)
    w = QuantizedArray.from_codes(codes, np.full((64, 8), 2.0**-10, "f4"), Scheme(4, "int", "group", 32))

    def verify(y):
        assert relative_error(y, x.astype("f8") @ codes.T / 1024) < 2e-4

    check(multiply, (Sum.of(x), w, None, np.zeros((1, tokens, 64), np.float32)), verify)


def test_a_block_takes_several_tiles(check):
    check_product(functools.partial(check, multiprocessors=2), "int4-channel", (9 * 64, 256), "sum")


@pytest.mark.simulated
def test_matrices_of_different_formats_share_a_launch(check):
    """The first has two tiles to a block, and the second follows its rows with no padding between."""
    (row, x), pairs = random_row("norm", 512, BF16), [("nested4-offset", (130, 512)), ("int8-group32", (64, 512))]
    weights, matrices = zip(*itertools.starmap(random_weight, pairs), strict=True)

    def multiply(row, weights, backend):
        linears = [Linear(prepare(w, row.dtype, None, backend)) for w in weights]
        return project(row, linears, backend, out_dtype=jnp.float32)[0].total()

    def verify(y):
        assert relative_error(y, np.vstack(matrices) @ x) < 2e-4

    check(multiply, (row, weights), verify, multiprocessors=3)


@pytest.mark.parametrize(("bits", "expected"), [([4, 4], (1, [1, 1])), ([4, 6], (2, [2, 1]))])
def test_blocks_of_wider_codes_take_fewer_tiles(bits, expected):
    plan, tiles_each = Plan.choices([80, 16], bits, 16, 132)[0]
    assert (plan.splits, tiles_each) == expected


def normed_rows(tokens, width):
    """Each is the same sum, turned by so many columns. With its weight, the norm leaves each another value."""
    row = random_row("norm", width, BF16)[0]
    terms = np.stack([np.roll(row.terms.reshape(-1, width), token, 1) for token in range(tokens)], 1)
    total, gain = terms.astype("f8").sum(0), row.norm.weight.astype("f8") + row.norm.adds_one
    x = total * gain / np.sqrt(np.mean(total**2, -1, keepdims=True) + row.norm.eps)
    return dataclasses.replace(row, terms=terms), x.astype(BF16).astype("f8")


def check_rows(check, name, tokens, shape, recipe):
    """Each token has the terms of the first, turned round. A norm's first term is its residual."""
    (w, matrix), inputs, (row, x) = random_weight(name, shape), INPUTS[name], random_row(recipe, shape[1], BF16)
    turned = np.arange(shape[1]) - np.arange(tokens)[:, None]
    terms = row.terms.reshape(2, -1, shape[1])[..., turned].swapaxes(1, 2).reshape(2, tokens, -1)
    rows, x = dataclasses.replace(row, terms=terms), x[turned]
    if row.norm is not None:
        gain = row.norm.weight.astype(np.float64) + row.norm.adds_one
        x = (terms.sum(0) * gain / np.sqrt(np.mean(terms.sum(0) ** 2.0, -1, keepdims=True) + row.norm.eps)).astype(BF16)
        rows = dataclasses.replace(row, terms=terms[1:], residual=terms[0])
    want = rounded(x.astype(np.float64), inputs.scheme, inputs.scale) @ matrix.T

    def multiply(rows, w, inputs, backend):
        w = prepare(w, rows.dtype, inputs, backend)
        assert backend.backend == "xla" or api.rounds_rows(rows, w, inputs)
        return [each.total() for each in project(rows, [Linear(w, inputs)], backend, out_dtype=jnp.float32)]

    def verify(result):
        assert relative_error(result[0], want) < 2e-3
        np.testing.assert_array_equal(result[1], terms.sum(0))

    check(multiply, (rows, w, inputs), verify)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("fp8-channel", "norm"),
        ("fp8-block", "silu"),
        pytest.param("int8-channel", "gelu_tanh", marks=pytest.mark.slow),
        pytest.param("fp8-tensor", "norm+1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.hopper_only
def test_many_rows_are_rounded_in_one_kernel(check, name, recipe):
    # At other widths two spans store the same values, which the interpreter takes for a race. The card runs those.
    check_rows(check, name, 3, (128, 2048), recipe)


@pytest.mark.slow
@pytest.mark.hopper_only
def test_ties_in_many_rows_fall_as_defined(check):
    """A scale that is off by its last bit sends enough of these the other way to show."""
    check_rows(check, "fp8-block", 2, (128, 6144), "norm")


@pytest.mark.parametrize(("name", "tokens"), [("int8-group32", 1), ("fp8-channel", 1), ("fp8-channel", 3)])
@pytest.mark.hopper_only
def test_the_gradient_is_that_of_the_definition(check, name, tokens):
    (w, matrix), inputs = random_weight(name, (128, 512)), INPUTS.get(name)
    x, gain = np.random.default_rng(0).normal(size=(tokens, 512)).astype(np.float32), np.full(512, 1.5, np.float32)
    want = jax.grad(lambda x: jnp.sum(Norm(gain)(x) @ matrix.T.astype(np.float32)))(x)

    def gradient(x, w, backend):
        linear = Linear(prepare(w, BF16, inputs, backend), inputs)
        return jax.value_and_grad(
            lambda x: project(Sum.of(x, BF16).normed(Norm(gain)), [linear], backend)[0].total().sum()
        )(x)

    def verify(result):
        assert relative_error(result[1], want) < 2**-7

    check(gradient, (x, w), verify)


on_hopper = functools.partial(execute, "pallas")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    for width in (3840, 1088):
        check_product(on_hopper, name, (700, width), "norm", np.float16 if FORMATS.index(name) % 3 == 0 else BF16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "recipe", "rounds"),
    [
        ("nested4-offset", (49159, 1024), "norm", False),
        ("int8-group32", (128, 28672), "silu", False),
        ("nested-table", (5120, 2880), "norm", False),
        ("nested4-offset", (2816, 2112), "gelu_tanh", False),
        ("int3-group16", (1152, 896), "norm+1", False),
        ("int4-group128", (4096, 1376), "silu", False),
        ("fp8-channel", (1000, 576), "norm", True),
        ("fp8-channel", (1000, 14336), "silu", True),
        ("fp8-tensor", (9000, 768), "norm", True),
        ("fp8-block", (9000, 2048), "norm", True),
        ("fp8-block", (1000, 5376), "silu", True),
        ("fp8-block", (300, 2816), "norm", True),
        ("int8-channel", (1000, 8960), "gelu_tanh", True),
    ],
)
def test_real_shapes(name, shape, recipe, rounds):
    check_product(on_hopper, name, shape, recipe, rounds=rounds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens", "shape", "recipe"),
    [
        ("fp8-channel", 200, (1000, 14336), "silu"),
        ("fp8-tensor", 40, (900, 768), "norm"),
        ("fp8-block", 70, (900, 3584), "norm"),
        ("fp8-block", 9, (900, 768), "norm"),
        ("int8-channel", 150, (1000, 8960), "sum"),
        ("fp8-channel", 2, (128, 28672), "gelu_tanh"),
    ],
)
def test_many_rows_at_real_shapes(name, tokens, shape, recipe):
    check_rows(on_hopper, name, tokens, shape, recipe)
