"""Paged attention for one new token a sequence, on Hopper.

A block is one warpgroup, with one sequence, one head of the cache and a share of its pages, which it
streams into shared memory itself. Everything is transposed (scores are K q^T, the output is V^T p), so a
page's 64 tokens are wgmma's wide side and the few query heads that share them its narrow one. fp8 pages
are widened to float16, keys in registers and values through shared memory, so tensor cores never sum in
fp8. When there are too few sequences to fill the card, their pages are split among blocks, and XLA
weighs the partial results together. With a window, only the pages that reach into it are shared out.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.kv_pages import PAGE_SIZE, KVPages
from pallas_kernels.mosaic import WGMMA, Ref, along_columns

HIDDEN = -1e30  # a finite score, so that an empty share gives no NaN
FEW_SPLITS, MOST_SPLITS = 16, 64
# More than a few splits take longer to merge, so each must have this many pages.
PAGES_OF_A_LONG_SPLIT = 8


def decode_attention(
    q: Float[Array, "B heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
) -> Float[Array, "B heads D"]:
    batch, heads, size = q.shape
    group = heads // pages.kv_heads
    most_pages = scoring.most_pages(page_table.shape[1])
    worthwhile = min(max(FEW_SPLITS, most_pages // PAGES_OF_A_LONG_SPLIT), MOST_SPLITS)
    splits = max(1, min(4 * mosaic.multiprocessors() // (batch * pages.kv_heads), most_pages, worthwhile))
    grouped = q.reshape(batch, pages.kv_heads, group, size)
    grouped = pad_to(
        grouped.astype(jnp.float16 if pages.format.dtype.itemsize == 1 else q.dtype), (round_up(group, 8), size)
    )
    means, log_weights = attend_shares(grouped, pages, page_table, lengths, scoring, splits)
    return merge_shares(means[..., :group, -size:], log_weights[..., :group, None]).reshape(q.shape).astype(q.dtype)


def merge_shares(
    means: Float32[Array, "splits *heads D"], log_weights: Float32[Array, "splits *heads 1"]
) -> Float32[Array, "*heads D"]:
    """A few are written element by element, which XLA makes one launch, where reductions are three."""
    if len(means) > FEW_SPLITS:
        return (means * jax.nn.softmax(log_weights * math.log(2), axis=0)).sum(0)
    peak = functools.reduce(jnp.maximum, log_weights)
    weights = [jnp.exp2(each - peak) for each in log_weights]
    return functools.reduce(operator.add, map(operator.mul, means, weights)) / functools.reduce(operator.add, weights)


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


@functools.partial(jax.jit, static_argnames=("scoring", "splits", "stages"))
def attend_shares(
    q: Float[Array, "B kv_heads G D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
    splits: int,
    stages: int = 2,
) -> tuple[Float32[Array, "splits B kv_heads G value_size"], Float32[Array, "splits B kv_heads G"]]:
    """For each share of the pages, its weighted mean of the values, and log2 of its total weight."""
    batch, kv_heads, group, size = q.shape
    stored, narrow = pages.format.dtype, pages.format.dtype.itemsize == 1
    # wgmma's wide side is a multiple of 64, so a head of 32 or 96 brings the end of its key along, which is ignored.
    value_size = round_up(size, 64)

    def paged_attention(
        q_gmem: Ref, rows_gmem: Ref, scales_gmem: Ref, table_gmem: Ref, lengths_gmem: Ref, *refs: Ref
    ) -> None:
        mean_gmem, log_weight_gmem, q_smem, k_smem, v_smem, wide_smem, p_smem, ready, q_ready = refs
        part, b, h = lax.axis_index("split"), lax.axis_index("sequence"), lax.axis_index("head")
        plgpu.copy_gmem_to_smem(q_gmem.at[b, h], q_smem, q_ready)
        length = jnp.clip(lengths_gmem[b], 0, page_table.shape[1] * PAGE_SIZE)
        k_scale, v_scale = (1.0, 1.0) if scales_gmem is None else (scales_gmem[h, 0], scales_gmem[h, 1])
        page_count = lax.div(length + PAGE_SIZE - 1, PAGE_SIZE)
        if scoring.window is None:
            first, count = mosaic.share(page_count, part, splits)
        else:
            skipped = lax.div(jnp.maximum(length - scoring.window, 0), PAGE_SIZE)
            first, count = mosaic.share(page_count - skipped, part, splits)
            first += skipped

        def fetch(index: Any, slot: Any) -> None:
            page = rows_gmem.at[jnp.clip(table_gmem[b, index], 0, len(pages.rows) - 1), h]
            plgpu.copy_gmem_to_smem(page.at[:, :size], k_smem.at[slot], ready.at[slot])
            plgpu.copy_gmem_to_smem(page.at[:, 2 * size - value_size :], v_smem.at[slot], ready.at[slot])

        def widen(ref: Ref) -> Float[Array, "64 columns"]:
            return plgpu.layout_cast(plgpu.load(ref, layout=plgpu.Layout.WGMMA_UPCAST_2X), WGMMA).astype(q.dtype)

        def written(index: Any, columns: int) -> Any:
            return plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, columns), 0, layout=WGMMA) < length - index * PAGE_SIZE

        def visible(index: Any) -> Any:
            if scoring.window is None:
                return written(index, group)
            tokens = plgpu.broadcasted_iota(jnp.int32, (PAGE_SIZE, group), 0, layout=WGMMA) + index * PAGE_SIZE
            return (tokens < length) & (tokens >= length - scoring.window)

        def consume(index: Any, slot: Any, carry: Any) -> Any:
            out, peak, weights = carry
            values = wide_smem if narrow else v_smem.at[slot]
            if narrow:
                values[...] = widen(v_smem.at[slot])

            @pl.when((index + 1) * PAGE_SIZE > length)
            def _() -> None:  # an earlier sequence may have left NaN there, which a weight of 0 would not hide
                values[...] = jnp.where(written(index, value_size), plgpu.load(values, layout=WGMMA), 0)

            scores = mosaic.multiply(widen(k_smem.at[slot]) if narrow else k_smem.at[slot], q_smem.T)
            scores = jnp.where(visible(index), _in_bits(scores, k_scale, scoring), HIDDEN)
            new_peak = jnp.maximum(peak, scores.max(axis=0))
            decay = jnp.exp2(peak - new_peak)
            p = jnp.exp2(scores - along_columns(new_peak, PAGE_SIZE)).astype(q.dtype)
            p_smem.T[...] = mosaic.transposed(p)
            plgpu.commit_smem()
            out = out * along_columns(decay, value_size) + mosaic.multiply(values.T, p_smem.T)
            return out, new_peak, weights * along_columns(decay, PAGE_SIZE) + p.astype(jnp.float32)

        start = (
            mosaic.zeros((value_size, group)),
            plgpu.layout_cast(jnp.full((group,), HIDDEN, jnp.float32), mosaic.PER_COLUMN),
            mosaic.zeros((PAGE_SIZE, group)),
        )
        plgpu.barrier_wait(q_ready)
        out, peak, weights = mosaic.stream(first, count, ready, stages, fetch, consume, start)
        total = jnp.maximum(weights.sum(axis=0), 1.0)  # the peak itself weighs 1, so this only lifts an empty share
        mosaic.store(mean_gmem.at[part, b, h].T, mosaic.transposed(out * along_columns(v_scale / total, value_size)))
        mosaic.store(log_weight_gmem.at[part, b, h], peak + jnp.log2(total))

    shares = (splits, batch, kv_heads, group)
    return plgpu.kernel(
        paged_attention,
        out_type=(jax.ShapeDtypeStruct((*shares, value_size), jnp.float32), jax.ShapeDtypeStruct(shares, jnp.float32)),
        scratch_types=[
            mosaic.swizzled((group, size), q.dtype),
            mosaic.swizzled((stages, PAGE_SIZE, size), stored),
            _value_slots((stages, PAGE_SIZE, value_size), stored, size),
            mosaic.swizzled((PAGE_SIZE, value_size), q.dtype) if narrow else None,
            mosaic.swizzled((group, PAGE_SIZE), q.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(),
        ],
        grid=(batch, splits, kv_heads),
        grid_names=("sequence", "split", "head"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, lax.bitcast_convert_type(pages.rows, stored), pages.format.scales, page_table, lengths)
