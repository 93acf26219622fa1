import functools

import jax
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import PAGE_SIZE, KVFormat, KVPages, Places, Scoring, paged_attention
from pallas_kernels.attention.api import read_pages
from tests.pallas_kernels.conftest import execute
from tests.pallas_kernels.references import BF16, E4M3, relative_error
from tests.pallas_kernels.test_attention import chunk_attention

pytestmark = pytest.mark.hopper_only

E5M2, F16 = ml_dtypes.float8_e5m2, np.float16
TOLERANCE = {"bfloat16": 2**-7 * 0.75, "float16": 2**-10}


def paged(k, v, spans, cache_dtype, latent=None):
    """Shuffled pages of [batch, tokens, kv_heads, size], and the values that they hold.

    There is NaN past each span's end, and the table points to a page of NaN wherever a page is outside the span.
    """
    rng, (batch, tokens, kv_heads, size), cache_dtype = np.random.default_rng(1), k.shape, np.dtype(cache_dtype)
    scales = rng.uniform(0.05, 0.5, (kv_heads, 2)).astype(np.float32) if cache_dtype.itemsize == 1 else None
    factors = np.float32(1) if scales is None else scales.repeat(size, axis=1)
    stored = (np.concatenate([k, v], -1) / factors).astype(cache_dtype)
    first, end = np.array(spans).T[..., None]
    stored[np.arange(tokens) >= end] = np.nan
    starts = np.arange(0, tokens, PAGE_SIZE)
    table = 1 + rng.permutation(batch * len(starts)).reshape(batch, -1)
    rows = np.full((table.size + 1, kv_heads, PAGE_SIZE, 2 * size), np.nan, cache_dtype)
    rows[table] = stored.reshape(batch, -1, PAGE_SIZE, kv_heads, 2 * size).swapaxes(2, 3)
    table = np.where((starts + PAGE_SIZE > first) & (starts < end), table, 0).astype(np.int32)
    kv_format, (k, v) = KVFormat(cache_dtype, scales, latent), np.split(stored.astype("f4") * factors, 2, axis=-1)
    rows, v = (rows[..., :size], k[..., -latent:]) if latent else (rows, v)
    return KVPages(rows.view(kv_format.bits_dtype), kv_format), table, k, v


def attention(q, k, v, positions, scale=None, window=None, soft_cap=None, sinks=None):
    """q [queries, heads, size] over k and v [tokens, kv_heads, size], in float32."""
    q, k, v = (x.astype(np.float32).swapaxes(0, 1) for x in (q, k, v))
    grouped = q.reshape(len(k), -1, *q.shape[1:])
    scores = grouped @ k[:, None].swapaxes(2, 3) * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    age = positions[:, None] - np.arange(k.shape[1])
    scores = np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf)
    weights = np.exp(scores - (peak := scores.max(-1, keepdims=True)))
    sunk = 0 if sinks is None else np.exp(sinks.astype(np.float32).reshape(len(k), -1, 1, 1) - peak)
    return (weights / (weights.sum(-1, keepdims=True) + sunk) @ v[:, None]).reshape(*q.shape[:2], -1).swapaxes(0, 1)


def case(runs, tokens, heads, kv_heads, size, cache_dtype, dtype=BF16, pads_left=False, latent=None, **options):
    """Arguments for rows of (cached, new) tokens, and what checks the result. The queries of padding are NaN."""
    rng, lengths = np.random.default_rng(0), np.array(runs, np.int32).sum(axis=1, dtype=np.int32)
    shape = (2, len(runs), -(-lengths.max() // PAGE_SIZE) * PAGE_SIZE, kv_heads, size)
    spans = [(cached + 1 - options.get("window", cached + 1), cached + new) for cached, new in runs]
    pages, table, k, v = paged(*rng.standard_normal(shape, np.float32), spans, cache_dtype, latent)
    positions = np.full((len(runs), tokens), -1, np.int32)
    for row, (cached, new) in zip(positions, runs, strict=True):
        row[tokens - new if pads_left else 0 :][:new] = cached + np.arange(new)
    q = rng.standard_normal((len(runs), tokens, heads, size), np.float32).astype(dtype)
    q[positions < 0] = np.nan

    def verify(got):
        got = np.asarray(got)
        assert got.dtype == dtype and np.isfinite(got).all() and not got[positions < 0].any()
        for b in np.flatnonzero(positions.max(axis=1) >= 0):
            real = np.flatnonzero(positions[b] >= 0)
            real = real[:: -1 - len(real) * lengths[b] // 2**20]  # a sample, where NumPy would be slow
            want = attention(q[b, real], k[b, : lengths[b]], v[b, : lengths[b]], positions[b, real], **options)
            assert max(map(relative_error, got[b, real], want)) < TOLERANCE[got.dtype.name]

    return (q, pages, table, lengths, positions), verify


def test_ragged_chunks_of_whole_strips(check):
    # A full card takes three strips a block.
    check(chunk_attention, *case([(270, 50), (0, 0), (0, 7)], 64, 3, 1, 64, E4M3), multiprocessors=2)


def mixed_case(singles, chunks, tokens, heads, kv_heads, size, cache_dtype, latent=None, **options):
    """One step of `tokens` for sequences with so many cached tokens, and for chunks of (cached, new) tokens."""
    runs = [*((cached, 1) for cached in singles), *chunks]
    (q, pages, table, _, positions), verify = case(
        runs, max(new for _, new in runs), heads, kv_heads, size, cache_dtype, latent=latent, **options
    )
    flat_q, flat_positions = np.full((1, tokens, heads, size), np.nan, q.dtype), np.full((1, tokens), -1, np.int32)
    strips, spans, start = np.full(tokens // 64, -1, np.int32), [], 0
    for row, (_, new) in enumerate(runs):
        if row >= len(singles):
            start += -start % 64
            strips[start // 64 : -(-(start + new) // 64)] = row
        spans.append(slice(start, start := start + new))
        flat_q[0, spans[-1]], flat_positions[0, spans[-1]] = q[row, :new], positions[row, :new]

    def attend(q, pages, places, backend):
        scoring = Scoring.of(size, **{name: value for name, value in options.items() if name != "sinks"})
        return read_pages(q, pages, places, scoring, backend, options.get("sinks"))

    def verify_rows(got):
        got, rows = np.asarray(got), np.zeros((*q.shape[:3], latent or size), q.dtype)
        assert not got[flat_positions < 0].any()
        for row, span in zip(rows, spans, strict=True):
            row[: span.stop - span.start] = got[0, span]
        verify(rows)

    return attend, (flat_q, pages, Places(flat_positions, table, strips)), verify_rows


def test_a_mixed_step(check):
    """Tiles of three strips would reach from one chunk into the next."""
    check(*mixed_case([130, 0], [(64, 70), (0, 3)], 320, 2, 1, 64, BF16), multiprocessors=1)


@pytest.mark.parametrize("backend", ["xla", pytest.param("mma", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("chunks", "options"), [([(64, 200)], {}), ([(320, 130)], {"window": 100}), ([(64, 70), (0, 3)], {})]
)
def test_an_accelerator_gathers_a_lone_prompts_pages_once(backend, chunks, options):
    execute(backend, *mixed_case([130, 0], chunks, 384, 2, 1, 64, BF16, **options), platform="gpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("singles", "chunks", "tokens", "heads", "cache_dtype", "options"),
    [
        ([], [(0, 20)], 128, (32, 8, 128), BF16, {}),
        (range(5, 700, 10), [(3000, 129), (0, 64), (64, 1)], 512, (32, 8, 128), E4M3, {}),
        ([2000], [(0, 1000), (640, 900)], 2048, (28, 4, 128), BF16, {}),
        ([2000, 3], [(1200, 130), (0, 65)], 512, (4, 4, 256), E4M3, {"window": 200}),
    ],
)
def test_mixed_steps_at_real_sizes(singles, chunks, tokens, heads, cache_dtype, options):
    execute("pallas", *mixed_case(singles, chunks, tokens, *heads, cache_dtype, **options))


def test_a_short_run_with_a_window_and_a_cap_in_splits(check):
    options = {"window": 900, "soft_cap": 2.0, "scale": -0.2}
    arguments, verify = case([(1100, 9)], 11, 4, 2, 32, BF16, pads_left=True, **options)
    check(functools.partial(chunk_attention, **options), arguments, verify)


@pytest.mark.parametrize("backend", ["xla", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("pallas", "cudnn"))])
def test_paged_attention_with_more_queries_than_a_row_has(backend):
    (*arguments, _), verify = case([(100, 20), (0, 3), (0, 0)], 20, 4, 2, 64, E4M3, pads_left=True)
    verify(jax.jit(functools.partial(paged_attention, backend=backend))(*arguments))


def rows_case(*shape, pads_left=False, latent=None, **options):
    return functools.partial(chunk_attention, **options), *case(*shape, pads_left=pads_left, latent=latent, **options)


def run_kernel(*shape, **options):
    execute("pallas", *rows_case(*shape, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "cache_dtype", "dtype", "options"),
    [
        (320, 28, 4, 128, E4M3, BF16, {}),
        (256, 32, 8, 128, BF16, BF16, {"pads_left": True}),
        (100, 9, 3, 64, E5M2, F16, {"window": 1}),
        (192, 8, 1, 64, F16, F16, {"scale": 0.0}),
        (192, 4, 4, 96, E4M3, BF16, {"window": 200, "pads_left": True}),
        (64, 2, 2, 96, BF16, BF16, {"window": 2047}),
        (128, 4, 2, 256, E4M3, BF16, {"soft_cap": 50.0, "scale": 0.25}),
        (130, 4, 2, 256, BF16, BF16, {"soft_cap": 2.0, "window": 129}),
        (9, 4, 2, 32, E4M3, F16, {}),
    ],
)
def test_heads_types_and_options(tokens, heads, kv_heads, size, cache_dtype, dtype, options):
    runs = [(3001, tokens), (0, 0), (0, tokens), (128, 1), (1024 - tokens, tokens), (63, tokens // 2), (500, 0)]
    run_kernel(runs, tokens, heads, kv_heads, size, cache_dtype, dtype, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cached", "new", "cache_dtype"),
    [(0, 8192, E4M3), (0, 8192, BF16), (20000, 64, E4M3), (8000, 512, E4M3), (70, 64, BF16)],
)
def test_real_shapes(cached, new, cache_dtype):
    run_kernel([(cached, new)], new, 32, 8, 128, cache_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (600, 1), (1, 64), (70, 64)])
def test_no_drift_over_64k_fp8_keys(batch, tokens, record_property):
    """Even weights and positive values show a sum that loses small terms. Large batches leave the pages unsplit."""
    rng, length = np.random.default_rng(0), 2**16
    k, v = rng.standard_normal((1, length, 1, 128), np.float32), rng.uniform(0.5, 1.5, (1, length, 1, 128))
    pages, table, k, v = paged(k, v, [(0, length)], E4M3)
    q = (0.02 * rng.normal(size=(1, tokens, 4, 128))).astype(BF16)
    attend = jax.jit(functools.partial(paged_attention, backend="pallas"))
    got = attend(q.repeat(batch, axis=0), pages, table.repeat(batch, axis=0), np.full(batch, length))
    want = attention(q[0], k[0], v[0], np.arange(length - tokens, length))
    error = float(np.abs(np.asarray(got, np.float32) / want - 1).max())
    record_property("gap", (f"64k fp8 keys, {batch} x {tokens} queries", "relative", error, 1e-2))
    assert error < 1e-2
