import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import (
    Heads,
    KVFormat,
    Places,
    Scoring,
    Target,
    Texts,
    attend_texts,
    init_kv_pages,
    paged_attention,
    write_kv,
)
from pallas_kernels.attention import gathering, reference
from pallas_kernels.attention.api import read_pages
from tests.pallas_kernels.references import BF16, E4M3, relative_error

E5M2 = ml_dtypes.float8_e5m2
TOLERANCE = {"bfloat16": 2**-7 * 0.75, "float16": 2**-10, "float32": 2e-6}


def softmax_attention(q, k, v, scale=None, window=None, soft_cap=None):
    """q [heads, D] over k and v [tokens, kv_heads, D], in float64."""
    if len(k) == 0:
        return np.zeros(q.shape)
    k, v = (np.repeat(x[-(window or len(x)) :].astype(np.float64), len(q) // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("hd,thd->ht", q.astype(np.float64), k) * (scale or q.shape[1] ** -0.5)
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v)


def case(lengths, heads, kv_heads, size, dtype, cache_dtype, tokens=1, **options):
    """Shuffled pages with NaN wherever no token is, and the answer."""
    rng, batch, width = np.random.default_rng(0), len(lengths), -(-max(lengths) // 64)
    q = rng.normal(size=(batch, tokens, heads, size)).astype(dtype)
    kv = rng.normal(size=(2, batch, width * 64, kv_heads, size)).astype(np.float32)
    for row, length in enumerate(lengths):
        kv[:, row, length:] = np.nan
    # Powers of two, so that no tie depends on how a division is done.
    scales = 2.0 ** rng.integers(-5, 0, (2, kv_heads)) if np.dtype(cache_dtype).itemsize == 1 else (None, None)
    pages = init_kv_pages(batch * width, kv_heads, size, cache_dtype, k_scale=scales[0], v_scale=scales[1])
    table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    pages = write_kv(pages, *kv, table, np.tile(np.arange(width * 64), (batch, 1)))
    scales = 1 if scales[0] is None else scales[:, None, None, :, None].astype(np.float32)
    k, v = (kv / scales).astype(cache_dtype).astype(np.float64) * scales
    ends = np.array(lengths)[:, None] + np.arange(1 - tokens, 1)
    want = [
        [softmax_attention(q[b, t], k[b, :end], v[b, :end], **options) for t, end in enumerate(ends[b])]
        for b in range(batch)
    ]
    return (q, pages, table, np.array(lengths, np.int32)), np.array(want)


def causal_attention(q, k, v, texts=None, backend="auto", **options):
    heads = Heads(jnp.concatenate([q, k, v], axis=2)[None], q.shape[2], k.shape[2], np.dtype(q.dtype))
    scoring = Scoring.of(heads.size, **options)
    return attend_texts(heads, KVFormat(heads.dtype), texts or Texts(), scoring, Target.of(backend))


def chunk_attention(q, pages, table, lengths, positions, backend, sinks=None, **options):
    scoring = Scoring.of(q.shape[3], **options)
    return read_pages(q, pages, Places(positions, table), scoring, Target.of(backend), sinks)


def assert_close(got, want):
    for got_row, want_row in zip(np.asarray(got), want, strict=True):
        if want_row.any():
            assert relative_error(got_row, want_row) < TOLERANCE[got.dtype.name]
        else:
            assert not got_row.any()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "cache_dtype"),
    [
        (8, 2, 128, BF16, E4M3),
        (7, 1, 64, np.float16, E5M2),
        (2, 2, 32, BF16, E4M3),
        (12, 1, 128, BF16, BF16),
        (3, 1, 64, BF16, BF16),
        (2, 1, 32, np.float16, np.float16),
    ],
)
def test_ragged_decode(check, heads, kv_heads, size, dtype, cache_dtype):
    arguments, want = case([1, 0, 64, 131], heads, kv_heads, size, dtype, cache_dtype)
    check(paged_attention, arguments, lambda got: assert_close(got, want))


@pytest.mark.simulated
def test_more_pages_than_splits_and_stages(check):
    arguments, want = case([2200], 4, 1, 64, BF16, E4M3)
    check(paged_attention, arguments, lambda got: assert_close(got, want))


@pytest.mark.parametrize(
    ("heads", "size", "dtype", "cache_dtype", "lengths"),
    [
        (3, 128, BF16, E4M3, [1700, 0]),
        pytest.param(2, 32, np.float16, np.float16, [6300], marks=pytest.mark.slow),
        pytest.param(9, 64, BF16, BF16, [70], marks=pytest.mark.slow),
        pytest.param(1, 96, BF16, E4M3, [300], marks=pytest.mark.slow),
        pytest.param(2, 256, BF16, BF16, [300], marks=pytest.mark.slow),
    ],
)
def test_a_wide_table_has_many_splits(check, heads, size, dtype, cache_dtype, lengths):
    (q, pages, table, lengths), want = case(lengths, heads, 1, size, dtype, cache_dtype)
    table = np.pad(table, ((0, 0), (0, 200 - table.shape[1])))
    check(paged_attention, (q, pages, table, lengths), lambda got: assert_close(got, want))


def test_many_splits_under_vmap(check):
    (q, pages, table, lengths), want = case([300], 2, 1, 64, BF16, BF16)

    def mapped(q, *rest, backend):
        return jax.vmap(lambda own: paged_attention(own, *rest, backend=backend))(jnp.stack([q * 0, q]))[1]

    check(mapped, (q, pages, np.pad(table, ((0, 0), (0, 195))), lengths), lambda got: assert_close(got, want))


def test_several_queries_are_causal(check):
    arguments, want = case([3, 66], 2, 1, 64, BF16, BF16, tokens=3)
    check(paged_attention, arguments, lambda got: assert_close(got, want))


def without_pages_before_the_window(arguments, window):
    """Those entries of the table now point to a page of NaN."""
    q, pages, table, lengths = arguments
    poisoned = jnp.concatenate([pages.rows, jnp.full_like(pages.rows[:1], jnp.iinfo(pages.rows.dtype).max)])
    first_seen = np.maximum(lengths - q.shape[1] + 1 - window, 0) // 64
    table = np.where(np.arange(table.shape[1]) < first_seen[:, None], len(pages.rows), table)
    return q, type(pages)(poisoned, pages.format), table.astype(np.int32), lengths


@pytest.mark.parametrize(
    ("size", "cache_dtype", "options"),
    [
        (256, BF16, {"window": 70, "soft_cap": 2.0, "scale": 0.1}),
        pytest.param(96, E4M3, {"window": 65}, marks=pytest.mark.slow),
        pytest.param(96, BF16, {"window": 1}, marks=pytest.mark.slow),
        pytest.param(256, E4M3, {"soft_cap": 50.0, "scale": 1.0}, marks=pytest.mark.slow),
    ],
)
def test_windows_caps_and_other_head_sizes(check, size, cache_dtype, options):
    arguments, want = case([0, 30, 198], 2, 1, size, BF16, cache_dtype, **options)
    arguments = without_pages_before_the_window(arguments, options.get("window", 256))
    check(functools.partial(paged_attention, **options), arguments, lambda got: assert_close(got, want))


@pytest.fixture(params=["cpu", "xla", "cudnn"])
def prefill_backend(request, monkeypatch):
    """Without a GPU, JAX's own attention stands in for cuDNN, which checks what it is asked for."""
    if request.param == "cpu":
        return Target("cpu", "cpu")
    if Target.of().capability < 8:
        attend = jax.nn.dot_product_attention
        monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: attend(*a, **k))
    return dataclasses.replace(Target.H100, attention_backend=request.param)


@pytest.mark.parametrize("lengths", [[3, 0, 500], [513, 40, 2100]])
def test_only_the_pages_that_are_needed_are_gathered(prefill_backend, monkeypatch, lengths):
    monkeypatch.setattr(gathering, "MOST_PAGES_AT_ONCE", 64)
    (q, pages, table, lengths), want = case(lengths, 2, 1, 32, BF16, BF16)
    table = np.pad(table, ((0, 0), (0, 45 - table.shape[1])))
    assert_close(jax.jit(functools.partial(paged_attention, backend=prefill_backend))(q, pages, table, lengths), want)


def test_segments_see_only_themselves_and_count_their_own_window(prefill_backend):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 12, 2, 32)).astype(BF16)
    segments = np.array([[0, 0, 0, 1, 1, 1, 1, 0, 0, 2, 2, 2]])
    own = [np.flatnonzero(segments[0, : t + 1] == segments[0, t]) for t in range(12)]
    texts = Texts(segments=segments, ranks=np.array([[len(each) - 1 for each in own]]))
    want = [softmax_attention(q[0, t], k[0, each], v[0, each], window=3) for t, each in enumerate(own)]
    assert_close(causal_attention(q, k, v, texts, prefill_backend, window=3), np.array([want]))


def test_a_padded_chunk_with_a_window(prefill_backend):
    options = {"window": 60, "scale": 0.3}
    arguments, want = case([9, 262], 2, 1, 32, BF16, BF16, tokens=9, **options)
    q, pages, table, lengths = without_pages_before_the_window(arguments, 60)
    positions = np.pad(lengths[:, None] + np.arange(-9, 0), ((0, 0), (0, 3)), constant_values=-1)
    attend = jax.jit(functools.partial(chunk_attention, backend=prefill_backend, **options))
    got = attend(np.pad(q, ((0, 0), (0, 3), (0, 0), (0, 0))), pages, table, lengths, positions)
    assert_close(got[:, :9], want)
    assert not got[:, 9:].any()


@pytest.mark.parametrize("first", [0, 5])
def test_causal_attention_with_a_window(prefill_backend, first):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 21, 2, 32)).astype(BF16)
    options = {"window": 7, "scale": 0.3}
    attend = jax.jit(functools.partial(causal_attention, backend=prefill_backend, **options))
    got = attend(q, k, v, Texts(np.arange(21)[None] >= first if first else None))
    want = [softmax_attention(q[0, t], k[0, first : t + 1], v[0, first : t + 1], **options) for t in range(first, 21)]
    assert_close(got[:, first:], np.array([want]))


def test_the_gradient_with_a_window_and_a_cap(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES_AT_ONCE", 2 * 9 * 4)
    inputs, direction = np.random.default_rng(0).normal(size=(2, 3, 1, 9, 2, 8))
    options = {"window": 3, "soft_cap": 1.5}

    def total(q, k, v):
        return sum(softmax_attention(q[0, t], k[0, : t + 1], v[0, : t + 1], **options).sum() for t in range(9))

    gradient = jax.jit(jax.grad(lambda x: causal_attention(*x, **options).sum()))(inputs.astype(np.float32))
    slope = (total(*(inputs + 1e-6 * direction)) - total(*(inputs - 1e-6 * direction))) / 2e-6
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "cudnn"])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(16, 8, 256, 1024), (32, 32, 96, 2047)])
def test_real_windows(backend, heads, kv_heads, size, window):
    arguments, want = case([3000, 0, 700], heads, kv_heads, size, BF16, BF16, window=window)
    assert_close(paged_attention(*arguments, window=window, backend=backend), want)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "cudnn"])
@pytest.mark.parametrize("cache_dtype", [E4M3, BF16])
@pytest.mark.parametrize("lengths", [[8192], [30000, 70], list(range(0, 900, 13))], ids=["long", "longer", "many"])
def test_real_shapes(backend, cache_dtype, lengths):
    arguments, want = case(lengths, 32, 8, 128, BF16, cache_dtype)
    assert_close(paged_attention(*arguments, backend=backend), want)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize("splits", [3, 20])
def test_shares_merge_by_their_weights(splits):
    from pallas_kernels.attention.sm80.decode import HIDDEN
    from pallas_kernels.attention.sm80.merge import merge_shares

    rng = np.random.default_rng(0)
    means, log_weights = rng.normal(size=(splits, 2, 5)), rng.normal(size=(splits, 2, 1))
    log_weights[1] = HIDDEN  # an empty share
    want = (means * 2**log_weights).sum(0) / (2**log_weights).sum(0)
    np.testing.assert_allclose(merge_shares(*jax.device_put((means, log_weights))), want, rtol=1e-4)


def test_float32_in_chunks_of_queries(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES_AT_ONCE", 2 * 4 * 128 * 6)
    arguments, want = case([20, 100], 4, 2, 24, np.float32, np.float32, tokens=20)
    assert_close(paged_attention(*arguments), want)


@pytest.mark.parametrize("masked", [False, True])
def test_causal_attention(masked):
    q, k, v = (
        np.random.default_rng(i).normal(size=(2, 21, heads, 32)).astype(BF16) for i, heads in enumerate((4, 2, 2))
    )
    first = 5 if masked else 0
    got = causal_attention(q, k, v, Texts(jnp.tile(jnp.arange(21) >= first, (2, 1)) if masked else None))
    want = [
        [softmax_attention(q[b, t], k[b, first : t + 1], v[b, first : t + 1]) for t in range(first, 21)]
        for b in range(2)
    ]
    assert_close(got[:, first:], np.array(want))
    assert jnp.isfinite(got).all()


@pytest.mark.parametrize(("cache_dtype", "largest"), [(E4M3, 448), (E5M2, 57344)])
def test_writes_clip_and_skip_padding(cache_dtype, largest):
    table, values = np.array([[1]]), jnp.array([1e9, 5.0, 7.0]).reshape(1, 3, 1, 1) * jnp.ones(32)
    pages = init_kv_pages(2, 1, 32, cache_dtype, v_scale=0.5)
    pages = write_kv(pages, 0 * values, values, table, np.array([[0, -1, 64]]))
    got = paged_attention(jnp.ones((1, 1, 1, 32)), pages, table, np.array([64]))
    np.testing.assert_allclose(got, largest * 0.5 / 64, rtol=1e-6)


def test_bad_shapes():
    pages, table, lengths = init_kv_pages(1, 2, 32), np.zeros((1, 1), int), np.ones(1, int)
    with pytest.raises(ValueError, match="a multiple of 2"):
        paged_attention(jnp.ones((1, 1, 3, 32)), pages, table, lengths)
    with pytest.raises(ValueError, match="q's 2 rows"):
        paged_attention(jnp.ones((2, 1, 2, 32)), pages, table, lengths)
    for option in ({"window": 0}, {"window": 1.5}, {"soft_cap": 0}, {"soft_cap": "50"}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            paged_attention(jnp.ones((1, 1, 2, 32)), pages, table, lengths, **option)
    with pytest.raises(ValueError, match="a cache's dtype"):
        init_kv_pages(1, 2, 32, jnp.int8)
