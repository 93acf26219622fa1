import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import InputQuantizer, Scheme, Stacking, Target, prepare_experts, quantize, quantize_each
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.experts.api import grouped_matmul
from pallas_kernels.experts.dispatch import IDLE, Dispatch
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout
from tests.pallas_kernels.conftest import HOPPER, lowers
from tests.pallas_kernels.references import BF16, random_weight, relative_error, rounded

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

# The weights, their scales and the result are each rounded to bfloat16 once, as in the dense matmul.
TOLERANCE = 2**-7 * 0.6
FP8_GROUPS = InputQuantizer(Scheme(8, "float", "group", 128, dynamic=True))
FP8_STATIC = InputQuantizer(Scheme(8, "float", "tensor"), np.array([0.01, 0.013, 0.004], np.float32))
INT8_ZEROS = InputQuantizer(Scheme(8, "int", "token", symmetric=False, dynamic=True))


def mixture(x, w, chosen, weights, inputs=None, *, stacking, backend):
    dispatch = Dispatch.of(chosen, stacking.experts)
    target = Target.of(backend)
    w = prepare_experts(w, stacking, x.dtype, inputs, target)
    return dispatch.combine(
        grouped_matmul(dispatch.spread(x), w, dispatch.tile_experts, stacking, inputs, target=target), weights
    )


def routing(tokens, experts, per_token=2):
    """Uneven choices, some of an expert that is elsewhere, and their weights."""
    rng = np.random.default_rng(2)
    ranks = rng.normal(size=(tokens, experts + 1)) + np.linspace(0, 1, experts + 1)
    chosen = np.argsort(ranks, axis=1)[:, :per_token].astype(np.int32)
    return np.where(chosen < experts, chosen, IDLE), rng.uniform(0.5, 1, chosen.shape).astype(np.float32)


def by_expert(matrix, stacking):
    return np.hstack(matrix.reshape(stacking.parts, stacking.experts, stacking.rows, -1))


def expected(x, matrix, chosen, weights, stacking, inputs=None):
    total = np.zeros((len(x), stacking.outputs))
    for index, expert in enumerate(by_expert(matrix, stacking)):
        rows = x.astype(np.float64)
        if inputs is not None:
            rows = rounded(x, inputs.scheme, None if inputs.scale is None else inputs.scale[index])
        total += rows @ expert.T * (weights * (chosen == index)).sum(1, keepdims=True)
    return total


def check_mixture(check, name, inputs, tokens, stacking, width, per_token=2):
    w, matrix = random_weight(name, (stacking.total_rows, width))
    if name == "fp8-block" and stacking.rows % 128:  # each expert ends in a partial block of its own
        w = quantize_each(matrix.astype(np.float32), stacking.experts * stacking.parts, w.scheme)
        matrix = np.asarray(w.dequantize(), np.float64)
    x = np.random.default_rng(1).normal(size=(tokens, width)).astype(BF16)
    chosen, weights = routing(tokens, stacking.experts, per_token)

    def verify(y):
        assert relative_error(y, expected(x, matrix, chosen, weights, stacking, inputs)) < TOLERANCE

    check(functools.partial(mixture, stacking=stacking), (x, w, chosen, weights, inputs), verify)


@pytest.mark.parametrize(
    ("name", "inputs", "tokens", "stacking", "width"),
    [
        ("int4-group128", None, 1, Stacking(3, 64, 2), 256),
        ("fp8-block", FP8_GROUPS, 1, Stacking(3, 128), 256),
        slow("nested4-offset", None, 1, Stacking(3, 64), 1024),  # split along K
        slow("nested6-group16", None, 9, Stacking(3, 64), 300),  # sorted into small tiles
        slow("int8-channel", None, 70, Stacking(2, 64, 2), 768),  # tiles of 128, in more steps than slots
        slow("int8-channel", None, 70, Stacking(2, 192), 320),  # the last band has one tile
        slow("int8-channel", None, 70, Stacking(3, 64, 2), 320),  # folded, with tiles of different slots
        slow("fp8-block", FP8_GROUPS, 70, Stacking(2, 256, 2), 256),
        slow("fp8-block", FP8_GROUPS, 100, Stacking(3, 192), 256),
        slow("fp8-channel", FP8_STATIC, 100, Stacking(3, 128), 200),
        slow("int8-channel", INT8_ZEROS, 5, Stacking(2, 128), 128),
    ],
)
def test_mixtures(check, name, inputs, tokens, stacking, width):
    check_mixture(check, name, inputs, tokens, stacking, width)


def on_hopper(operation, arguments, verify):
    verify(jax.jit(functools.partial(operation, backend="pallas"))(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 100, 1500])
@pytest.mark.parametrize(("stacking", "width"), [(Stacking(32, 768, 2), 2048), (Stacking(32, 2048), 768)])
@pytest.mark.parametrize(
    ("name", "inputs"), [("fp8-block", FP8_GROUPS), ("nested4-offset", None), ("nested6-group16", None)]
)
def test_real_shapes(name, inputs, stacking, width, tokens):
    check_mixture(on_hopper, name, inputs, tokens, stacking, width, per_token=8)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 1500])
@pytest.mark.parametrize(
    ("name", "stacking", "width"),
    [("int8-channel", Stacking(8, 320, 2), 2880), ("int4-group128", Stacking(8, 256), 1408)],
)
def test_folded_stacks(name, stacking, width, tokens):
    assert FoldedLayout.of(random_weight(name, (stacking.total_rows, width))[0])
    check_mixture(on_hopper, name, None, tokens, stacking, width)


@pytest.mark.parametrize("counts", [[40, 0, 0, 0], [1, 1, 1, 37], [17, 17, 6, 0], [385, 0, 128, 7]])
def test_no_token_is_dropped_however_they_choose(counts):
    chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(4), counts))[:, None].astype(np.int32)
    tile_experts, row_tokens, rows = jax.device_get(jax.jit(Dispatch.of, static_argnums=1)(chosen, 4))
    size = len(row_tokens) // len(tile_experts)
    np.testing.assert_array_equal(row_tokens[rows[:, 0]], np.arange(sum(counts)))
    np.testing.assert_array_equal(tile_experts[rows // size], chosen)
    assert (tile_experts != IDLE).sum() == sum(-(-count // size) for count in counts)


@pytest.mark.parametrize("packed", [True, slow(False)])
def test_gradients_under_vmap(packed):
    stacking, (chosen, weights) = Stacking(3, 10, 2), routing(12, 3)
    w, matrix = random_weight("int4-group128", (stacking.total_rows, 32))
    x, direction = (np.random.default_rng(1).normal(size=(12, n)).astype(np.float32) for n in (32, 20))

    def loss(x, w):
        halves = jax.vmap(functools.partial(mixture, stacking=stacking, backend="xla"), in_axes=(0, None, 0, 0))
        return (
            halves(x.reshape(2, 6, -1), w, chosen.reshape(2, 6, 2), weights.reshape(2, 6, 2)).ravel()
            @ direction.ravel()
        )

    shares = np.stack([(weights * (chosen == index)).sum(1) for index in range(3)])
    if packed:
        want = np.einsum("em,mn,enk->mk", shares, direction, by_expert(matrix, stacking))
        assert relative_error(jax.jit(jax.grad(loss))(x, w), want) < 1e-6
    else:
        found = jax.jit(jax.grad(loss, argnums=1))(x, jnp.asarray(matrix, jnp.float32))
        assert (
            relative_error(by_expert(np.asarray(found), stacking), np.einsum("em,mn,mk->enk", shares, direction, x))
            < 1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("packed", [True, False])
def test_xla_never_holds_a_copy_of_all_experts(tokens, packed):
    stacking = Stacking(256, 256)
    w = jax.ShapeDtypeStruct((stacking.total_rows, 512), BF16)
    if packed:
        w = jax.eval_shape(functools.partial(quantize, scheme=Scheme(4, "int", "group", 32)), w)
    run = jax.jit(functools.partial(mixture, stacking=stacking, backend="xla"))
    compiled = run.lower(np.zeros((tokens, 512), np.float32), w, *routing(tokens, 256)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stacking.total_rows * 512 // 4


@lowers
def test_what_an_idle_tile_holds_stays_out_of_the_gradient_of_biases():
    experts, y = TileExperts(jnp.array([1, IDLE]), Stacking(2, 1)), jnp.array([[3.0], [jnp.nan]])
    gradient = jax.grad(lambda bias: jnp.square(y + experts.for_each_row(bias, 2))[0, 0])(jnp.ones(2))
    assert gradient.tolist() == [0, 8]


def test_the_kernel_refuses_experts_of_odd_sizes():
    w, _ = random_weight("int4-group128", (96, 128))
    assert prepare_experts(w, Stacking(2, 48), BF16, None, Target.H100).layout is None
    with pytest.raises(ValueError, match="a multiple of 64 rows, not 48"):
        prepare_experts(w, Stacking(2, 48), BF16, None, HOPPER)
