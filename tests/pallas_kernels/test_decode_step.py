"""Working out a new token's heads, caching them and attending, against NumPy in float64."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_kernels import Heads, Norm, Places, Rotation, Scoring, attend, init_kv_pages, write_kv
from tests.pallas_kernels.references import BF16, E4M3
from tests.pallas_kernels.test_attention import E5M2, assert_close, softmax_attention

EPS = 1e-3


def random_heads(rng, batch, heads, kv_heads, size, dtype, *, terms=1, rotated=1.0, adds_one=None):
    """A recipe, and its queries, keys and values."""
    parts = rng.normal(size=(terms, batch, 1, heads + 2 * kv_heads, size)).astype(np.float32 if terms > 1 else dtype)
    x = parts.astype(np.float32).sum(0).astype(dtype).astype(np.float64)[:, 0]
    recipe = Heads(parts, heads, kv_heads, np.dtype(dtype))
    q, k, v = np.split(x, [heads, heads + kv_heads], axis=1)
    if adds_one is not None:
        gains = rng.uniform(0.3, 0.9, (2, size)).astype(dtype)
        recipe = dataclasses.replace(recipe, norms=tuple(Norm(gain, eps=EPS, adds_one=adds_one) for gain in gains))
        q, k = (
            each / np.sqrt(np.mean(each**2, -1, keepdims=True) + EPS) * (gain.astype(np.float64) + adds_one)
            for each, gain in zip((q, k), gains, strict=True)
        )
    if pairs := int(size * rotated) // 2:
        angles = rng.uniform(0, 2 * np.pi, (batch, 1, pairs))
        both = np.concatenate([-angles, angles], -1)[:, None].astype(np.float32)
        recipe = dataclasses.replace(recipe, rotation=Rotation(np.cos(both), np.sin(both)))
        for each in (q, k):
            turned = (each[..., :pairs] + 1j * each[..., pairs : 2 * pairs]) * np.exp(1j * angles)
            each[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
    return recipe, q.astype(dtype), k, v


def assert_cached(pages, table, stored):
    rows = np.asarray(pages.rows).view(pages.format.dtype).astype(np.float64)[table]
    got = rows.reshape(*rows.shape[:4], 2, -1).transpose(4, 0, 1, 3, 2, 5).reshape(stored.shape)
    # Only a number on the edge between two codes may round the other way.
    np.testing.assert_allclose(got, stored, rtol=float(jax.dtypes.finfo(pages.format.dtype).eps), atol=1e-6)
    assert np.count_nonzero(np.abs(got - stored) > 0) <= 2


def case(lengths, heads, kv_heads, size, dtype, cache_dtype, recipe, options):
    """Pages hold NaN from each new token's place on. Nothing is added beyond the table's two pages."""
    rng, batch, width = np.random.default_rng(0), len(lengths), 2
    new, q, *new_kv = random_heads(rng, batch, heads, kv_heads, size, dtype, **recipe)
    kv = rng.normal(size=(2, batch, width * 64, kv_heads, size)).astype(np.float32)
    for row, length in enumerate(lengths):
        kv[:, row, max(length - 1, 0) :] = np.nan
    scales = 2.0 ** rng.integers(-5, 0, (2, kv_heads)) if np.dtype(cache_dtype).itemsize == 1 else (None, None)
    pages = init_kv_pages(batch * width, kv_heads, size, cache_dtype, k_scale=scales[0], v_scale=scales[1])
    table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    pages = write_kv(pages, *kv, table, np.tile(np.arange(width * 64), (batch, 1)))
    for row, length in enumerate(lengths):
        if 0 < length <= width * 64:
            kv[:, row, length - 1] = [each[row] for each in new_kv]
    scales = 1 if scales[0] is None else scales[:, None, None, :, None].astype(np.float32)
    stored = (kv / scales).astype(cache_dtype).astype(np.float64)
    k, v = stored * scales
    want = np.array([softmax_attention(q[b], k[b, :end], v[b, :end], **options) for b, end in enumerate(lengths)])

    def verify(result):
        assert_close(result[0][:, 0], want)
        assert_cached(result[1], table, stored)

    return (new, pages, table, np.array(lengths, np.int32)), verify


def decode_step(heads, pages, table, lengths, *upcoming, backend, **options):
    places = Places(lengths[:, None] - 1, table)
    return attend(heads, pages, places, Scoring.of(heads.size, **options), backend, upcoming)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "cache_dtype", "recipe", "options"),
    [
        (8, 2, 128, BF16, E4M3, {"terms": 2}, {}),
        (3, 1, 64, BF16, BF16, {"adds_one": True}, {"window": 70, "soft_cap": 2.0}),
        slow(12, 1, 128, BF16, BF16, {"adds_one": False}, {}),
        slow(2, 2, 32, np.float16, E5M2, {"rotated": 0}, {}),
        slow(2, 2, 96, BF16, E4M3, {}, {"window": 1}),
        slow(2, 1, 96, np.float16, np.float16, {"adds_one": False}, {}),
        slow(2, 1, 256, BF16, E4M3, {"terms": 2, "adds_one": True}, {"scale": 0.1}),
        slow(2, 1, 64, BF16, BF16, {"rotated": 0.75}, {}),
        slow(6, 1, 256, BF16, BF16, {"rotated": 0.25, "adds_one": True}, {}),
        slow(2, 1, 96, BF16, E4M3, {"rotated": 2 / 3}, {}),
    ],
)
def test_ragged_step(check, heads, kv_heads, size, dtype, cache_dtype, recipe, options):
    arguments, verify = case([1, 0, 64, 65, 100, 128], heads, kv_heads, size, dtype, cache_dtype, recipe, options)
    check(functools.partial(decode_step, **options), arguments, verify)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "cache_dtype", "recipe", "is_causal"),
    [
        (4, 2, 128, E4M3, {"terms": 2, "adds_one": False}, True),
        slow(9, 1, 256, BF16, {"rotated": 0.25}, True),
        slow(2, 1, 32, BF16, {}, False),
    ],
)
def test_a_round_of_drafts(check, heads, kv_heads, size, cache_dtype, recipe, is_causal):
    """One crosses into a new page, and the other ends in padding, which must leave the cache as it is."""
    rng, positions = np.random.default_rng(0), np.int32([[63, 64, 65], [5, 6, -1]])
    new, q, *new_kv = random_heads(rng, positions.size, heads, kv_heads, size, BF16, **recipe)
    rotation = Rotation(*(each.reshape(2, 3, 1, -1) for each in new.rotation))
    new = dataclasses.replace(new, terms=new.terms.reshape(len(new.terms), 2, 3, -1, size), rotation=rotation)
    kv, table = rng.normal(size=(2, 2, 128, kv_heads, size)).astype(np.float32), np.int32([[3, 0], [1, 2]])
    pages = write_kv(init_kv_pages(4, kv_heads, size, cache_dtype), *kv, table, np.tile(np.arange(128), (2, 1)))
    rows, tokens = np.nonzero(positions >= 0)
    kv[:, rows, positions[rows, tokens]] = np.array(new_kv)[:, :5]
    k, v = stored = kv.astype(cache_dtype).astype(np.float64)
    last = positions if is_causal else np.int32([[65, 65, 65], [6, 6, -1]])
    want = [softmax_attention(q[i], k[i // 3, :end], v[i // 3, :end]) for i, end in enumerate(last.ravel() + 1)]

    def verify(result):
        assert_close(result[0].reshape(q.shape), np.array(want))
        assert_cached(result[1], table, stored)

    def step(heads, pages, places, *, backend):
        return attend(heads, pages, places, Scoring.of(size), backend)

    check(step, (new, pages, Places(positions, table, horizons=None if is_causal else last)), verify)


def test_blocks_that_follow_one_another_take_three_stages(check):
    check(decode_step, *case([1, 0, 65, 100, 128], 2, 1, 128, BF16, E4M3, {}, {}), multiprocessors=1)


@pytest.mark.hopper_only
def test_prefetching_changes_nothing(check):
    arguments, verify = case([100], 2, 1, 64, BF16, BF16, {}, {})
    check(decode_step, (*arguments, np.ones((3, 1001), BF16), np.ones((70, 512), E4M3)), verify)


@pytest.mark.slow
def test_last_pages_are_fetched_as_far_as_they_are_filled(check):
    check(
        functools.partial(decode_step, window=90),
        *case([17, 82, 0, 112, 114], 2, 1, 64, BF16, BF16, {}, {"window": 90}),
        multiprocessors=3,
    )


@pytest.mark.simulated
def test_a_token_beyond_the_table_is_not_cached(check):
    check(decode_step, *case([129, 70], 2, 1, 64, BF16, BF16, {}, {}))


@pytest.mark.exhaustive
def test_a_sink_takes_its_share_of_a_new_token(check):
    """A lone token's weight against a sink is the sigmoid of their difference."""
    rng, sinks = np.random.default_rng(0), np.array([-1, 0.5, 3], BF16)
    new, q, k, v = random_heads(rng, 1, 3, 1, 64, BF16)
    scores = q.astype(float) @ k.astype(BF16).astype(float).mT / 8
    want = v / (1 + np.exp(sinks.astype(float)[:, None] - scores))
    arguments = dataclasses.replace(new, sinks=sinks), init_kv_pages(2, 1, 64), np.int32([[1, 0]]), np.int32([1])
    check(decode_step, arguments, lambda result: assert_close(result[0][:, 0], want))


def test_a_mapped_step(check):
    arguments, verify = case([30, 65], 2, 1, 64, BF16, BF16, {}, {})

    def mapped(heads, *rest, backend):
        twice = jax.tree.map(lambda each: jax.numpy.stack([each * 0, each]), heads)
        return jax.tree.map(lambda each: each[1], jax.vmap(lambda own: decode_step(own, *rest, backend=backend))(twice))

    check(mapped, arguments, verify)
