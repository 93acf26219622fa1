import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Ranking
from pallas_kernels.experts.api import sorted_choices
from pallas_kernels.experts.dispatch import IDLE
from tests.pallas_kernels.conftest import HOPPER, lowers


def random_ranking(tokens, experts, per_token, held, skew):
    """Many keys are equal, and some infinite."""
    rng = np.random.default_rng(0)
    keys = np.round(rng.normal(size=(tokens, experts)) + skew * np.linspace(0, 1, experts) ** 8, 1)
    keys[rng.random(keys.shape) < 0.2] = -np.inf
    return Ranking(keys.astype(np.float32), per_token, held, None if held == experts else np.int32([experts - held]))


def check_sorting(check, ranking):
    keys, first = ranking.keys, 0 if ranking.first is None else ranking.first[0]
    best = np.argsort(-keys, axis=1, kind="stable")[:, : ranking.per_token]

    def verify(result):
        chosen, shares, (tile_experts, row_tokens, rows) = jax.device_get(result)
        size, is_here = len(row_tokens) // len(tile_experts), best >= first
        np.testing.assert_array_equal(chosen, best)
        np.testing.assert_allclose(shares, np.exp(np.take_along_axis(keys, best, 1) - keys.max(1)[:, None]), 1e-5)
        busy = np.repeat(np.arange(ranking.held), -(-np.bincount(best[is_here] - first, None, ranking.held) // size))
        assert tile_experts.tolist() == [*busy, *[IDLE] * (len(tile_experts) - len(busy))]
        assert (rows[~is_here] == IDLE).all() and len(set(rows[is_here])) == is_here.sum()
        np.testing.assert_array_equal(tile_experts[rows[is_here] // size], best[is_here] - first)
        np.testing.assert_array_equal(row_tokens[rows[is_here]], is_here.nonzero()[0])
        assert ((row_tokens >= 0) & (row_tokens < len(keys))).all()

    check(lambda ranking, backend: sorted_choices(ranking, backend), (ranking,), verify)


@pytest.mark.hopper_only
@pytest.mark.parametrize("sizes", [(12, 32, 2, 32, 9), pytest.param((10, 96, 4, 72, 0), marks=pytest.mark.exhaustive)])
def test_each_choice_gets_a_row_in_a_tile_of_its_expert(check, sizes):
    check_sorting(check, random_ranking(*sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("skew", [0, 9])
@pytest.mark.parametrize("sizes", [(32, 128, 8, 128), (64, 256, 8, 256), (128, 32, 4, 32), (9, 128, 8, 32)])
def test_real_shapes(sizes, skew):
    def on_hopper(operation, arguments, verify):
        verify(operation(*arguments, HOPPER))

    check_sorting(on_hopper, random_ranking(*sizes, skew))


@lowers
def test_gradients_and_maps_take_the_definition():
    keys = np.random.default_rng(0).normal(size=(2, 12, 32)).astype(np.float32)

    def total(keys):
        return sorted_choices(Ranking(keys, 2, 32), HOPPER)[1].sum()

    second = np.sort(keys)[..., -2:-1]
    expected = np.where(keys >= second, np.exp(keys - keys.max(-1, keepdims=True)), 0)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(total)))(jnp.asarray(keys)), expected, 1e-5)
