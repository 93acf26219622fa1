"""Choosing among a cache's sequences, as a beam search does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import qjax
from tests.qjax.model.models import WINDOWED, build, forward, needs_devices

TOKENS = np.random.default_rng(0).integers(3, 250, (4, 128))
TIE = 0.02  # in an fp8 cache, a key may round the other way
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return build(WINDOWED, kv_cache_dtype="fp8")


def filled(model, max_length):
    lengths = np.array([max_length - 1, 1, max_length // 2, max_length - 2])
    return qjax.prefill(model, qjax.init_cache(model, 4, max_length), TOKENS[:, :max_length], lengths)[1]


@pytest.fixture(scope="module")
def cache(model):
    return filled(model, 65)


def assert_continues(model, cache, rows, reference=None):
    """The cache holds the starts of these rows of `TOKENS`."""
    rows, lengths = np.asarray(rows), np.asarray(cache.lengths)
    logits, after = qjax.step(model, cache, TOKENS[rows, lengths])
    np.testing.assert_allclose(
        logits, np.asarray(forward(reference or model, TOKENS))[rows, lengths], atol=1e-4 if reference else TIE
    )
    assert np.asarray(after.lengths).tolist() == (lengths + 1).tolist()


WAYS = {
    "take": qjax.Cache.take,
    "take under jit": jax.jit(qjax.Cache.take),
    "each leaf": lambda cache, rows: jax.tree.map(lambda leaf: leaf[rows], cache),
}


@pytest.mark.parametrize("way", WAYS)
def test_rows_go_on_from_their_own_tokens(model, cache, way):
    rows = [3, 0, 0, 2]
    taken = WAYS[way](cache, np.array(rows))
    assert taken.lengths.tolist() == cache.lengths[np.array(rows)].tolist()
    assert_continues(model, taken, rows)


@slow
@pytest.mark.parametrize("max_length", [3, 128])
def test_at_other_lengths(zoo, max_length):
    model = build(zoo / "base-opt")
    cache = filled(model, max_length)
    for way in WAYS.values():
        assert_continues(model, way(cache, np.array([3, 0, 0, 2])), [3, 0, 0, 2], model)


def test_slices_joined_again_and_copies_on_the_host(model, cache):
    joined = jax.tree.map(lambda leaf: np.concatenate([leaf[2:], leaf[1::-1]]), jax.device_get(cache))
    assert_continues(model, joined, [2, 3, 1, 0])
    assert_continues(model, joined.take([1, 1, 3, 2]), [3, 3, 0, 1])


@slow
def test_a_beam_search_in_a_scan_and_caches_under_vmap(model, cache):
    def advance(carry, rows):
        cache, sources = carry[0].take(rows), carry[1][rows]
        logits, cache = qjax.step(model, cache, jnp.asarray(TOKENS)[sources, cache.lengths])
        return (cache, sources), (logits, sources, cache.lengths - 1)

    def search(choices):
        return jax.lax.scan(advance, (cache, jnp.arange(4)), choices)[1]

    choices = np.array([[[1, 2, 2, 3], [3, 0, 1, 1]], [[2, 2, 1, 1], [0, 3, 2, 0]]])
    logits, sources, places = jax.jit(jax.vmap(search))(choices)
    np.testing.assert_allclose(logits, forward(model, TOKENS)[sources, places], atol=TIE)


@pytest.mark.parametrize(
    "cut",
    [
        lambda leaf: leaf[0],
        lambda leaf: leaf[None],
        lambda leaf: leaf[:2],
        lambda leaf: leaf[..., :1],
        lambda leaf: leaf[:, :1] if leaf.ndim > 1 else leaf,
        lambda leaf: leaf[:2] if leaf.ndim > 1 else leaf,
        lambda leaf: leaf.astype(np.float32),
    ],
    ids=range(7),
)
def test_a_cache_that_was_cut_any_other_way_is_refused(model, cache, cut):
    with pytest.raises(ValueError, match="cache was made for"):
        qjax.step(model, jax.tree.map(cut, jax.device_get(cache)), [1, 2, 3, 4])


def test_leaves_that_disagree_are_not_taken_from(cache):
    with pytest.raises(ValueError, match="cut other than by rows"):
        jax.tree.map(lambda leaf: leaf[:2] if leaf.ndim > 1 else leaf, cache).take([3, 2, 1, 0])


@pytest.mark.parametrize("rows", [[4], [-1], [], [[0]], 0, [0.0], [True, False, True, True], None], ids=str)
def test_bad_rows(cache, rows):
    with pytest.raises(ValueError, match="rows must be"):
        cache.take(rows)


def test_under_a_trace_a_row_that_is_not_there_gives_nan(model, cache):
    logits, _ = qjax.step(model, WAYS["take under jit"](cache, np.array([1, 4, -1, 2])), [1, 2, 3, 4])
    assert np.isnan(logits).all(axis=1).tolist() == np.isnan(logits).any(axis=1).tolist() == [False, True, True, False]


@slow
@needs_devices
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_on_a_mesh(zoo, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    model, reference = build(zoo / "base-opt", mesh=mesh), build(zoo / "base-opt")
    cache = filled(model, 65)
    if kind == AxisType.Explicit:  # the data axis does not divide these
        assert_continues(model, cache.take([2, 0, 3]), [2, 0, 3], reference)

    @jax.jit
    def in_turn(cache, choices):  # a loop needs the cache to stay cut as it was
        return jax.lax.scan(lambda cache, rows: (cache.take(rows), None), cache, choices)[0]

    choices = np.array([[1, 0, 3, 2], [3, 1, 1, 0]])
    assert_continues(model, in_turn(cache, choices), [2, 0, 0, 1], reference)
    with jax.set_mesh(mesh):
        taken = cache.take(cache.lengths % 4)  # rows that are cut too
    assert_continues(model, taken, np.asarray(cache.lengths) % 4, reference)
