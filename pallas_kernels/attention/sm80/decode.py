"""Paged attention for one new token a sequence.

A block is one warpgroup, with one sequence, one head of the cache and a share of its pages, which it
streams into shared memory itself. Everything is transposed (scores are K q^T, the output is V^T p), so a
page's 64 tokens are the tensor cores' wide side, and the few query heads that share them its narrow one. fp8 pages
are widened to float16, keys in registers and values through shared memory, so tensor cores never sum in
fp8. When there are too few sequences to fill the card, their pages are split among blocks, and
`merge` joins the results. With a window, only the pages that reach into it are shared out.

Given `Heads` in place of queries, each block works out its own while its first pages travel. The block with a
sequence's last page also attends to the new token, and writes it into that page in place.
A lone token's blocks end by asking for the next weights, since memory idles from here to the output projection.

A latent page is fetched once, as keys and as values. A wide head's block fills a multiprocessor, and has room for 32
query heads, so more of them are shared among blocks that read the same pages. Where 99 KiB cannot hold a page, its
values are widened a piece at a time, or are fetched in place of its keys once those have been used.

Over 32k fp8 keys, three blocks to a multiprocessor take 34 us a layer, and four take 40. At a batch of 256, a fourth
stage, two splits, three blocks to a multiprocessor and another order of the grid all lose to three stages.
Leaving splits idle where sequences are short loses too. Fewer splits gain 1 us there, but one long sequence needs all.
Dealing pages to splits in turn gains 1.4% of a layer at 32k, and loses as much of a 1B's at 200 tokens.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.attention.heads import Heads, Sinks
from pallas_kernels.attention.pages import PAGE_SIZE, KVFormat, KVPages
from pallas_kernels.attention.places import Places
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80 import new_heads
from pallas_kernels.attention.sm80.caching import cache_heads
from pallas_kernels.attention.sm80.merge import FEW_SPLITS, merge_decoded, with_sink
from pallas_kernels.attention.sm80.wide import for_pieces, is_wide, piece_width, pieces
from pallas_kernels.gpu import mma, mosaic, streaming
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import WGMMA, Ref, along_columns
from pallas_kernels.gpu.prefetch import Prefetch
from pallas_kernels.target import Target

HIDDEN = -1e30  # a finite score, so that an empty share gives no NaN
MOST_SPLITS = 64
MOST_WIDE_QUERIES = 32
# More than a few splits take longer to merge, so each must have this many pages.
PAGES_OF_A_LONG_SPLIT = 8
# A batch is bound by its bytes, so its last pages are fetched only as far as they are filled, in steps of this.
LEAST_ROWS = 16
# From here on pages are marked as the first to leave the L2 cache. Smaller batches gain nothing.
LEAST_MARKED_BATCH = 64


def decode_attention(
    q: Float[Array, "B heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
    target: Target,
    sinks: Sinks = None,
) -> Float[Array, "B heads D"]:
    """The pages already hold the queries' own tokens."""
    batch, heads, size = q.shape
    group = sharing = heads // pages.kv_heads
    if is_wide(size):
        most = MOST_WIDE_QUERIES if target.is_hopper else 8
        group = max(count for count in range(1, most + 1) if sharing % count == 0)
    grouped = q.reshape(batch, -1, group, size).astype(_operand_dtype(q.dtype, pages))
    grouped = pad_to(grouped, (round_up(group, 8), size))
    means, log_weights, _ = attend_shares(grouped, pages, page_table, lengths, sinks, scoring, target)
    return merge_decoded(means, log_weights, heads, pages.value_size, q.dtype)


def decode_step(
    heads: Heads, pages: KVPages, places: Places, upcoming: Sequence[Any], scoring: Scoring, target: Target
) -> tuple[Float[Array, "B T heads D"], KVPages]:
    """The kernel also works out a lone new token's heads, and caches them. For a few, `cache_heads` does that first."""
    last_read = heads.query_heads + -(heads.query_heads // heads.kv_heads) % 8  # each group is read in eights
    terms = pad_to(heads.terms, (max(last_read, heads.terms.shape[3]), heads.size))
    q: Any
    q, (batch, tokens) = dataclasses.replace(heads, terms=terms, sinks=None), places.positions.shape
    if tokens > 1 or places.horizons is not None:
        q, pages = cache_heads(q, pages, places, _operand_dtype(heads.dtype, pages))
        q = lax.collapse(q, 0, 2)
    ahead = Prefetch.of(upcoming, batch * tokens) if target.is_hopper else None
    means, log_weights, pages = attend_shares(q, pages, *places.one_by_one(), heads.sinks, scoring, target, ahead)
    if log_weights is not None:
        means = merge_decoded(means, log_weights, heads.query_heads, heads.size, heads.dtype)
    return means.reshape(batch, tokens, -1, heads.size), pages


def _operand_dtype(dtype: jnp.dtype, pages: KVPages) -> jnp.dtype:
    return jnp.dtype(jnp.float16) if pages.format.dtype.itemsize == 1 else dtype


def _splits(streams: int, most_pages: int, head_size: int, target: Target) -> int:
    # Three blocks to a multiprocessor read long shares a fifth faster than four.
    # But a batch that is too large for that is still split in two, as long as four hold it.
    filling = max(3 * target.multiprocessors // streams, 2 if streams <= 2 * target.multiprocessors else 1)
    if is_wide(head_size):
        filling = target.multiprocessors // streams
    worthwhile = min(max(FEW_SPLITS, most_pages // PAGES_OF_A_LONG_SPLIT), MOST_SPLITS)
    return max(1, min(filling, most_pages, worthwhile))


def _room_for_pages(stored: KVFormat, size: int, queries: int, target: Target) -> int:
    """How many pages fit beside a block's queries, its weights, and any widened copy of an fp8 page."""
    widened = PAGE_SIZE * round_up(size, 64) * (stored.dtype.itemsize == 1)
    page = PAGE_SIZE * (size if stored.latent else size + round_up(size, 64)) * stored.dtype.itemsize
    return (target.shared_bytes - 2 * (queries * (size + PAGE_SIZE) + widened)) // page


def _in_bits(products: Float32[Array, "64 G"], k_scale: Any, scoring: Scoring) -> Float32[Array, "64 G"]:
    """The scores, as exponents of 2."""
    if scoring.soft_cap is None:
        return products * (k_scale * (scoring.scale * math.log2(math.e)))
    # tanh by way of an exponential, since the card's own has only 11 bits and the cap multiplies its error.
    doubled = products * (k_scale * (2 * scoring.scale / scoring.soft_cap * math.log2(math.e)))
    return (1 - 2 / (jnp.exp2(jnp.minimum(doubled, 64)) + 1)) * (scoring.soft_cap * math.log2(math.e))


def _value_slots(shape: tuple[int, int, int], dtype: jnp.dtype, head_size: int) -> Ref:
    """A copy's tiles must divide a cache row, and 128 bytes do not divide that of a head of 96 in fp8."""
    if 2 * head_size * dtype.itemsize % 128 == 0:
        return mosaic.swizzled(shape, dtype)
    return plgpu.SMEM(shape, dtype, transforms=mosaic.swizzle(dtype, 64))


@functools.partial(jax.jit, static_argnames=("scoring", "target"))
def attend_shares(
    q: Float[Array, "B groups G D"] | Heads,
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    sinks: Sinks,
    scoring: Scoring,
    target: Target,
    ahead: Prefetch | None = None,
) -> tuple[Float32[Array, "splits B groups G value_size"], Float32[Array, "splits B groups G"] | None, KVPages]:
    """For each share of the pages, its weighted mean of the values and log2 of its total weight. Then the pages.

    Where `Heads` have a single share it may give the result itself, and no weights, which spares a launch.
    """
    batch, kv_heads, size, dtype = len(lengths), pages.kv_heads, pages.head_size, _operand_dtype(q.dtype, pages)
    capacity, writes = page_table.shape[1] * PAGE_SIZE, isinstance(q, Heads)
    groups, group = (kv_heads, round_up(q.query_heads // kv_heads, 8)) if isinstance(q, Heads) else q.shape[1:3]
    splits = _splits(batch * groups, scoring.most_pages(page_table.shape[1]), size, target)
    stored, narrow, latent = pages.format.dtype, pages.format.dtype.itemsize == 1, pages.format.latent
    # wgmma's wide side is a multiple of 64, so a head of 32 or 96 brings the end of its key along, which is ignored.
    value_size = round_up(pages.value_size, 64)
    width = piece_width(value_size)
    # A third stage gains 3% where fp8 blocks follow one another on a multiprocessor, and nothing where all run at once.
    stages = 3 if narrow and size <= 128 and batch * kv_heads > 4 * target.multiprocessors else 2
    if is_wide(size) and not latent and not (narrow and group <= 16):  # there is no room for a second
        stages = 1
    room = stages if target.is_hopper else _room_for_pages(pages.format, size, group, target)
    stages, in_pieces, in_turn = max(1, min(stages, room)), room < 1 and narrow, room < 1 and not narrow
    cores, copies = mosaic if target.is_hopper else mma, 1 if latent or in_turn else 2
    least_rows = LEAST_ROWS if batch > 1 and target.has_tma and not is_wide(size) else PAGE_SIZE
    sharing = q.query_heads // groups if isinstance(q, Heads) else group
    marks_pages = target.has_tma and writes and batch >= LEAST_MARKED_BATCH
    is_final = writes and splits == 1 and size == value_size and sharing * size % 128 == 0

    rows = lax.bitcast_convert_type(pages.rows, stored)
    written_rows = jax.new_ref(rows) if writes else None

    def paged_attention(
        q_gmem: Ref, rows_gmem: Ref, scales_gmem: Ref, table_gmem: Ref, lengths_gmem: Ref, *refs: Ref
    ) -> None:
        sinks_gmem, ahead_gmem, mean_gmem, log_weight_gmem, *scratch = refs
        q_smem, k_smem, v_smem, wide_smem, p_smem, new_smem, result_smem, ready, q_ready = scratch
        rows_gmem = written_rows if writes else rows_gmem
        part, b, g = lax.axis_index("split"), lax.axis_index("sequence"), lax.axis_index("head")
        h = g if groups == kv_heads else lax.div(g, groups // kv_heads)
        full_length = lengths_gmem[b]
        scales = (None, None) if scales_gmem is None else (scales_gmem[h, 0], scales_gmem[h, 0 if latent else 1])
        k_scale, v_scale = (1.0 if scale is None else scale for scale in scales)
        length = cached = jnp.clip(full_length, 0, capacity)
        if writes:
            loaded, is_new = new_heads.load(q_gmem, b, 0, h, group), (full_length > 0) & (full_length <= capacity)
            cached, adds_new = length - is_new.astype(jnp.int32), is_new & (part == splits - 1)
        elif target.has_tma:
            plgpu.copy_gmem_to_smem(q_gmem.at[b, g], q_smem, q_ready)
        page_count = lax.div(length + PAGE_SIZE - 1, PAGE_SIZE)
        if scoring.window is None:
            first, count = streaming.share(page_count, part, splits)
        else:
            skipped = lax.div(jnp.maximum(length - scoring.window, 0), PAGE_SIZE)
            first, count = streaming.share(page_count - skipped, part, splits)
            first += skipped

        def page_at(index: Any) -> Ref:
            return rows_gmem.at[jnp.clip(table_gmem[b, index], 0, len(pages.rows) - 1), h]

        def fetch(index: Any, slot: Any) -> None:
            page, barrier = page_at(index), streaming.barrier_of(ready, slot)

            def first_rows(rows: int) -> None:
                with read_once(marks_pages):
                    streaming.copy(page.at[:rows, :size], k_smem.at[slot, :rows], barrier)
                    if copies == 2:
                        streaming.copy(page.at[:rows, 2 * size - value_size :], v_smem.at[slot, :rows], barrier)

            def at_most(rows: int) -> None:
                """As one `lax.switch`, this took the wrong way on the card, though its PTX was right."""
                if rows == least_rows:
                    return first_rows(rows)
                needs_all = cached - index * PAGE_SIZE > rows - least_rows
                lax.cond(needs_all, lambda: first_rows(rows), lambda: at_most(rows - least_rows))

            at_most(PAGE_SIZE)

        def widen(ref: Ref) -> Float[Array, "64 columns"]:
            return mosaic.load_fp8(ref, dtype, converts=target.converts_fp8)

        def written(index: Any, columns: int) -> Any:
            return plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, columns), 0, layout=WGMMA) < cached - index * PAGE_SIZE

        def visible(index: Any) -> Any:
            if scoring.window is None:
                return written(index, group)
            tokens = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, group), 0, layout=WGMMA) + index * PAGE_SIZE
            return (tokens < cached) & (tokens >= length - scoring.window)

        def add_values(index: Any, sums: Float32[Array, "width G"], values: Ref) -> Float32[Array, "width G"]:
            if in_pieces:
                streaming.commit(target.has_tma)
                wide_smem[...], values = jnp.where(written(index, width), widen(values), 0), wide_smem
                streaming.commit(target.has_tma)
            if is_wide(size) or not target.is_hopper:  # a wide head has no registers for a fresh accumulator
                return cores.multiply_onto(sums, values.T, p_smem.T)
            return sums + mosaic.multiply(values.T, p_smem.T)

        def consume(index: Any, slot: Any, carry: Any) -> Any:
            out, peak, weights = carry
            keys, values = k_smem.at[slot], (k_smem if copies == 1 else v_smem).at[slot]

            def widen_into(widened: Ref, piece: Ref) -> None:
                widened[...] = widen(piece)

            def clear(piece: Ref) -> None:
                """An earlier sequence may have left NaN there, which a weight of 0 would not hide."""
                piece[...] = jnp.where(written(index, width), plgpu.load(piece, layout=WGMMA), 0)

            def clear_values() -> None:
                pl.when((index + 1) * PAGE_SIZE > cached)(lambda: for_pieces(clear, values))

            if narrow and not in_pieces:
                for_pieces(widen_into, wide_smem, values)
                values = wide_smem
            if latent:
                keys, values = values, values.at[:, size - latent :]
            if room > 0:
                clear_values()
            if latent:
                streaming.commit(target.has_tma)
            if keys.dtype == dtype:
                scores = cores.multiply(keys, q_smem.T)
            else:
                pairs = zip(pieces(keys), pieces(q_smem), strict=True)
                scores = functools.reduce(operator.add, (cores.multiply(widen(k), q.T) for k, q in pairs))
            if in_turn:
                streaming.commit(target.has_tma)
                streaming.copy(page_at(index).at[:, size:], values, streaming.barrier_of(ready, slot))
                streaming.wait(ready, slot)
                clear_values()
            scores = jnp.where(visible(index), _in_bits(scores, k_scale, scoring), HIDDEN)
            new_peak = jnp.maximum(peak, scores.max(axis=0))
            decay = jnp.exp2(peak - new_peak)
            p = jnp.exp2(scores - along_columns(new_peak, PAGE_SIZE)).astype(dtype)
            p_smem.T[...] = mosaic.transposed(p)
            streaming.commit(target.has_tma)
            pairs = zip(out, pieces(values), strict=True)
            out = [add_values(index, sums * along_columns(decay, width), piece) for sums, piece in pairs]
            return out, new_peak, weights * along_columns(decay, PAGE_SIZE) + p.astype(jnp.float32)

        def nothing() -> Any:
            peak = plgpu.layout_cast(jnp.full((group,), HIDDEN, jnp.float32), mosaic.PER_COLUMN)
            return [mosaic.zeros((width, group))] * (value_size // width), peak, mosaic.zeros((PAGE_SIZE, group))

        def with_queries() -> Any:
            if target.has_tma:
                plgpu.barrier_wait(q_ready)
            else:
                mosaic.store(q_smem, plgpu.load(q_gmem.at[b, g], layout=new_heads.layout(size), optimized=False))
                streaming.commit(has_tma=False)
            return nothing()

        def with_new_token() -> Any:
            """The last share begins with it, straight from registers, so that no read waits for its write."""
            queries, key = new_heads.work_out(q_gmem, loaded)
            new_row = [new_heads.encoded(*each, stored) for each in zip((key, loaded.v), scales, strict=True)]
            key, value = (each.astype(dtype).astype(jnp.float32) for each in new_row)
            queries, (row_smem, products_smem, value_smem) = queries.astype(dtype), new_smem
            mosaic.store(row_smem, jnp.concatenate(new_row))
            mosaic.store(q_smem, queries)
            mosaic.store(products_smem, (queries.astype(jnp.float32) * along_columns(key, group)).sum(axis=1))
            mosaic.store(value_smem.at[value_size - size :], value)
            streaming.commit(target.has_tma)
            score = _in_bits(plgpu.load(products_smem, layout=mosaic.PER_COLUMN, optimized=False), k_scale, scoring)
            out = mosaic.along_rows(plgpu.load(value_smem, layout=mosaic.PER_ROW, optimized=False), group)
            is_first = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, group), 0, layout=WGMMA) == 0
            return lax.cond(adds_new, lambda: ([out], score, jnp.where(is_first, 1.0, 0.0)), nothing)

        start = with_new_token if writes else with_queries
        out, peak, weights = streaming.stream(first, count, ready, stages, fetch, consume, start, copies)
        if ahead is not None:  # any sooner, and the pages would wait behind it
            ahead_gmem.start((b * splits + part) * groups + g, batch * splits * groups)
        if writes:

            @pl.when(adds_new)
            def _() -> None:
                row = page_at(lax.div(cached, PAGE_SIZE)).at[lax.rem(cached, PAGE_SIZE)]
                mosaic.store(row, plgpu.load(new_smem[0], layout=new_heads.layout(size).reduce(0), optimized=False))

        total = jnp.maximum(weights.sum(axis=0), 1.0)  # the peak itself weighs 1, so this only lifts an empty share
        if sinks_gmem is not None:
            sink = plgpu.load(sinks_gmem.at[g], layout=mosaic.PER_COLUMN, optimized=False)
            peak, total, v_scale = with_sink(peak, total, v_scale, sink, part)
        if is_final:  # by way of shared memory, which leaves out the heads that are padding
            mean = out[0] * along_columns(v_scale / total, size)
            mosaic.store(result_smem.T, mosaic.transposed(mean.astype(q.dtype)))
            streaming.commit(target.has_tma)
            spread = plgpu.Layout.WG_STRIDED((sharing, size), vec_size=math.gcd(sharing * size // 128, 4))
            mosaic.store(mean_gmem.at[b, g], plgpu.load(result_smem.at[:sharing], layout=spread, optimized=False))
            return
        for sums, piece in zip(out, pieces(mean_gmem.at[part, b, g]), strict=True):
            mosaic.store(piece.T, mosaic.transposed(sums * along_columns(v_scale / total, width)))
        mosaic.store(log_weight_gmem.at[part, b, g], peak + jnp.log2(total))

    new_token_buffers = [plgpu.SMEM((2 * size,), stored), *(plgpu.SMEM((n,), jnp.float32) for n in (group, value_size))]
    shares = (splits, batch, groups, group)
    sinks = None if sinks is None else pad_to(sinks.reshape(groups, -1), (group,))
    results: Any = jax.ShapeDtypeStruct((*shares, value_size), jnp.float32), jax.ShapeDtypeStruct(shares, jnp.float32)
    if is_final:
        results = jax.ShapeDtypeStruct((batch, groups, sharing, size), q.dtype), None
    means, log_weights = plgpu.kernel(
        paged_attention,
        out_type=results,
        scratch_types=[
            mosaic.swizzled((group, size), dtype),
            mosaic.swizzled((stages, PAGE_SIZE, size), stored),
            None if copies == 1 else _value_slots((stages, PAGE_SIZE, value_size), stored, size),
            mosaic.swizzled((PAGE_SIZE, width if in_pieces else max(size, value_size)), dtype) if narrow else None,
            mosaic.swizzled((group, PAGE_SIZE), dtype),
            new_token_buffers if writes else None,
            plgpu.SMEM((group, size), q.dtype) if is_final else None,
            streaming.barriers(target, copies, stages),
            streaming.barriers(target, 1),
        ],
        grid=(batch, splits, groups),
        grid_names=("sequence", "split", "head"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, None if writes else rows, pages.format.scales, page_table, lengths, sinks, ahead)
    if written_rows is not None:
        pages = KVPages(lax.bitcast_convert_type(jax.freeze(written_rows), pages.rows.dtype), pages.format)
    return means, log_weights, pages
