"""Paged causal attention for runs of new tokens, on Hopper.

A strip is 64 queries of one head. A block takes a tile of two or three strips that share a head of the cache, and the
latest tiles, which see the most keys, start first. The block's last warpgroup copies keys and values into two rings of
slots. It widens fp8 to float16 on the way, so tensor cores never sum in fp8, and clears the values past a sequence's
end. Each of the others loads a strip and attends with it, and works out its softmax while the tensor cores serve
the rest. When there are too few tiles to fill the card, their pages are split among blocks, and XLA weighs the partial
results together.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import mosaic
from pallas_kernels.arrays import ceil_div, pad_to, round_up
from pallas_kernels.attention.hopper_merge import merge_shares
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.kv_pages import PAGE_SIZE, KVPages
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref, along_rows

STRIP = 64
STAGES = 2
# The copying warpgroup works on this many rows at a time, which is what its registers have room for.
BAND = 32
LOWEST_PEAK = -1e30  # finite, so that a query that has seen no key yet gives no NaN
MOST_SPLITS = 16
# What starting and finishing a block is assumed to cost, in steps.
OVERHEAD_STEPS = 4
# A step's relative time, for each count of strips. A third fills gaps that two leave on the tensor cores.
STEP_TIME = {2: 5, 3: 6}

Scores = Float32[Array, "64 keys"]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block has so many `strips` and one of `splits` shares of their pages, `step_pages` at a time."""

    strips: int
    step_pages: int
    splits: int

    @classmethod
    def of(cls, head_size: int, cache_heads: int, strips_each: int, most_pages: int) -> "Tiling":
        """The one that should finish first, given how its blocks fill the card."""
        # A head of 256 leaves registers for neither a third strip nor a second page.
        strip_counts, step_pages = ((2, 3), 2) if head_size <= 128 else ((2,), 1)
        steps = ceil_div(most_pages, step_pages)

        def waves(tiling: Tiling) -> int:
            blocks = cache_heads * ceil_div(strips_each, tiling.strips) * tiling.splits
            return ceil_div(blocks, mosaic.multiprocessors())

        def time(tiling: Tiling) -> float:
            return waves(tiling) * (steps / tiling.splits + OVERHEAD_STEPS) * STEP_TIME[tiling.strips]

        most_splits = max(1, min(steps // OVERHEAD_STEPS, MOST_SPLITS))
        tilings = (cls(strips, step_pages, splits + 1) for strips in strip_counts for splits in range(most_splits))
        # Partial results are float32, so only a little work is worth splitting.
        return min((each for each in tilings if each.splits == 1 or waves(each) <= 2), key=time)


class Ring(NamedTuple):
    """Slots for keys, or for values. A copy that needs work arrives on `landed`, and fp8 waits in `raw`."""

    slots: Ref
    ready: Ref
    free: Ref
    raw: Ref
    landed: Ref


def chunk_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
    positions: Int32[Array, "B T"],
) -> Float[Array, "B T heads D"]:
    batch, tokens, heads, size = q.shape
    kv_heads, group = pages.kv_heads, heads // pages.kv_heads
    if scoring.scale <= 0:  # the kernel finds the largest score before it scales
        q, scoring = -q if scoring.scale else 0 * q, dataclasses.replace(scoring, scale=-scoring.scale or 1.0)
    lengths = jnp.clip(lengths, 0, page_table.shape[1] * PAGE_SIZE)
    positions = jnp.minimum(positions, lengths[:, None] - 1)
    rows, padded = tokens * group, round_up(tokens * group, STRIP)
    tiling = Tiling.of(size, batch * kv_heads, padded // STRIP, scoring.most_pages(page_table.shape[1], tokens))
    if tokens % STRIP == 0:
        return attend_strips(q, pages, page_table, lengths, positions, scoring, tiling)
    # A group's heads become queries of one head, so that only its last strip is padded.
    folded = q.reshape(batch, tokens, kv_heads, group, size).swapaxes(2, 3).reshape(batch, rows, kv_heads, size)
    folded = pad_to(folded, (padded, kv_heads, size))
    positions = jnp.pad(positions.repeat(group, axis=1), ((0, 0), (0, padded - rows)), constant_values=-1)
    out = attend_strips(folded, pages, page_table, lengths, positions, scoring, tiling)
    return out[:, :rows].reshape(batch, tokens, group, kv_heads, size).swapaxes(2, 3).reshape(q.shape)


def _tile_bounds(
    positions: Int32[Array, "B T"], group: int, strips: int
) -> tuple[Int32[Array, "B tiles"], Int32[Array, "B tiles"]]:
    """Each tile's earliest and latest position. The latest is negative if it is all padding."""
    each = positions.reshape(len(positions), -1, STRIP).repeat(group, axis=1)
    each = jnp.pad(each, ((0, 0), (0, -each.shape[1] % strips), (0, 0)), constant_values=-1)
    each = each.reshape(len(positions), -1, strips * STRIP)
    return jnp.where(each >= 0, each, 2**30).min(axis=2), each.max(axis=2)


def _tanh(x: Scores, factor: Any) -> Scores:
    """`tanh(x * factor)` by way of an exponential, since the card's own has only 11 bits."""
    return 1 - 2 / (jnp.exp2(jnp.minimum(x * (factor * (2 * math.log2(math.e))), 64)) + 1)


def _halved(combine: Callable[[Array, Array], Array], tile: Scores) -> Float32[Array, "64 8"]:
    """The part of a reduction along rows that needs no other thread, as a tree, where Mosaic's own is a chain."""
    while (half := tile.shape[1] // 2) >= 8:
        tile = combine(tile[:, :half], tile[:, half:])
    return tile


def _eight_in_a_row(size: int) -> Any:
    """A layout in which a thread has 8 neighbouring columns, and so widens and stores them with no shuffle."""
    columns = math.gcd(size, 128)
    rows = 32 * 8 // columns
    tiling = plgpu.Tiling(((4 * rows, columns), (rows, columns), (8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _widen(raw_smem: Ref, slot_smem: Ref) -> None:
    for start in range(0, raw_smem.shape[0], BAND):
        band = plgpu.load(raw_smem.at[start : start + BAND], layout=_eight_in_a_row(raw_smem.shape[1]), optimized=False)
        mosaic.store(slot_smem.at[start : start + BAND], band.astype(slot_smem.dtype))


def _clear_after(written: Any, slot_smem: Ref) -> None:
    """An earlier sequence may have left NaN in the other rows, which a weight of 0 would not hide."""
    layout = _eight_in_a_row(slot_smem.shape[1])

    @pl.loop(lax.div(jnp.minimum(written, slot_smem.shape[0]), BAND), slot_smem.shape[0] // BAND)
    def _(index: Any) -> None:
        band = slot_smem.at[pl.ds(index * BAND, BAND)]
        kept = plgpu.broadcasted_iota(jnp.int32, band.shape, 0, layout=layout) < written - index * BAND
        mosaic.store(band, jnp.where(kept, plgpu.load(band, layout=layout, optimized=False), 0))


@functools.partial(jax.jit, static_argnames=("scoring", "tiling"))
def attend_strips(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
    tiling: Tiling,
) -> Float[Array, "B T heads D"]:
    """T is a multiple of 64, and every position is below its sequence's length."""
    batch, tokens, heads, size = q.shape
    kv_heads, group, stored = pages.kv_heads, heads // pages.kv_heads, pages.format.dtype
    narrow = stored.itemsize == 1
    dtype = jnp.dtype(jnp.float16) if narrow else q.dtype
    strips, splits, step_pages = tiling.strips, tiling.splits, tiling.step_pages
    step_keys, all_strips = step_pages * PAGE_SIZE, tokens // STRIP * group
    tiles = ceil_div(all_strips, strips)

    def paged_chunk_attention(
        q_gmem: Ref, rows_gmem: Ref, scales_gmem: Ref, table_gmem: Ref, lengths_gmem: Ref, *refs: Ref
    ) -> None:
        positions_gmem, bounds_gmem, out_gmem, log_weight_gmem, q_smem, q_ready, keys, values = refs
        role, index = lax.axis_index("role"), lax.axis_index("block")
        index, h = lax.div(index, kv_heads), lax.rem(index, kv_heads)
        index, part = lax.div(index, splits), lax.rem(index, splits)
        tile, b = tiles - 1 - lax.div(index, batch), lax.rem(index, batch)
        earliest, latest = (each[b, tile] for each in bounds_gmem)
        first_page = 0 if scoring.window is None else lax.div(jnp.maximum(earliest - scoring.window + 1, 0), PAGE_SIZE)
        all_steps = lax.div(jnp.maximum(latest - first_page * PAGE_SIZE + step_keys, 0), step_keys)
        skipped, steps = mosaic.share(all_steps, part, splits)
        first_page += skipped * step_pages

        def first_key(step: Any) -> Any:
            return first_page * PAGE_SIZE + step * step_keys

        def fetch(ring: Ring, step: Any, slot_smem: Ref, barrier: Ref) -> None:
            for i in range(step_pages):
                # A step that runs past the last page takes that page again, and no query sees the copy.
                entry = jnp.minimum(first_page + step * step_pages + i, lax.div(latest, PAGE_SIZE))
                page = rows_gmem.at[jnp.clip(table_gmem[b, entry], 0, len(pages.rows) - 1), h]
                half = page.at[:, :size] if ring is keys else page.at[:, size:]
                plgpu.copy_gmem_to_smem(half, slot_smem.at[pl.ds(i * PAGE_SIZE, PAGE_SIZE)], barrier)

        def fetch_raw(ring: Ring, step: Any) -> None:
            pl.when(step < steps)(lambda: fetch(ring, step, ring.raw, ring.landed))

        def fill_from_fp8(ring: Ring, step: Any, written: Any) -> None:
            slot = lax.rem(step, STAGES)
            plgpu.barrier_wait(ring.landed)
            plgpu.barrier_wait(ring.free.at[slot])
            _widen(ring.raw, ring.slots.at[slot])
            if ring is values:
                _clear_after(written, ring.slots.at[slot])
            plgpu.commit_smem()
            plgpu.barrier_arrive(ring.ready.at[slot])
            fetch_raw(ring, step + 1)

        def fill_directly(ring: Ring, step: Any, written: Any) -> None:
            slot = lax.rem(step, STAGES)
            fetch_whole = functools.partial(fetch, ring, step, ring.slots.at[slot], ring.ready.at[slot])

            def fetch_and_clear() -> None:
                fetch(ring, step, ring.slots.at[slot], ring.landed)
                plgpu.barrier_wait(ring.landed)
                _clear_after(written, ring.slots.at[slot])
                plgpu.commit_smem()
                for _ in range(step_pages):  # in the copies' place
                    plgpu.barrier_arrive(ring.ready.at[slot])

            plgpu.barrier_wait(ring.free.at[slot])
            if ring is values:
                lax.cond(written < step_keys, fetch_and_clear, fetch_whole)
            else:
                fetch_whole()

        def copy() -> None:
            length = lengths_gmem[b]

            def fill(ring: Ring, step: Any) -> None:
                (fill_from_fp8 if narrow else fill_directly)(ring, step, length - first_key(step))

            if narrow:
                fetch_raw(keys, 0)
                fetch_raw(values, 0)

            @pl.loop(0, steps + 1)
            def _(step: Any) -> None:  # keys run a step ahead of values
                pl.when(step < steps)(lambda: fill(keys, step))
                pl.when(step > 0)(lambda: fill(values, step - 1))

        def attend() -> None:
            strip = jnp.minimum(tile * strips + role, all_strips - 1)  # a warpgroup that has none repeats the last
            my_tokens, head = pl.ds(lax.div(strip, group) * STRIP, STRIP), h * group + lax.rem(strip, group)
            # Queries stay in shared memory. As wgmma's register operand in a loop, ptxas may overwrite them.
            queries = q_smem.at[role]
            plgpu.copy_gmem_to_smem(q_gmem.at[b, my_tokens, head], queries, q_ready.at[role])
            own = plgpu.load(positions_gmem.at[b, my_tokens], layout=PER_ROW, optimized=False)
            k_scale, v_scale = (1.0, 1.0) if scales_gmem is None else (scales_gmem[h, 0], scales_gmem[h, 1])
            scale = k_scale * scoring.scale
            to_bits = (scale if scoring.soft_cap is None else scoring.soft_cap) * math.log2(math.e)
            plgpu.barrier_wait(q_ready.at[role])
            if dtype != q.dtype:
                bits = plgpu.load(queries, layout=WGMMA)
                queries[...] = lax.bitcast_convert_type(bits, q.dtype).astype(jnp.float32).astype(dtype)
                plgpu.commit_smem()

            def masked(step: Any, scores: Scores) -> Scores:
                start = first_key(step)

                def hide(scores: Scores) -> Scores:
                    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=WGMMA)
                    visible = column <= along_rows(own - start, step_keys)
                    if scoring.window is not None:
                        visible &= column > along_rows(own - start - scoring.window, step_keys)
                    return jnp.where(visible, scores, -jnp.inf)

                on_edge = start + step_keys - 1 > earliest
                if scoring.window is not None:
                    on_edge |= start <= latest - scoring.window
                return lax.cond(on_edge, hide, lambda scores: scores, scores)

            def advance(step: Any, carry: Any) -> Any:
                out, peak, total = carry
                slot = lax.rem(step, STAGES)
                plgpu.barrier_wait(keys.ready.at[slot])
                scores = mosaic.multiply(queries, keys.slots.at[slot].T)
                plgpu.barrier_arrive(keys.free.at[slot])

                scores = masked(step, scores if scoring.soft_cap is None else _tanh(scores, scale / scoring.soft_cap))
                new_peak = jnp.maximum(peak, _halved(jnp.maximum, scores).max(axis=1) * to_bits)
                decay = jnp.exp2(peak - new_peak)
                weights = jnp.exp2(scores * to_bits - along_rows(new_peak, step_keys))
                total = total * along_rows(decay, 8) + _halved(jnp.add, weights)
                out, weights = out * along_rows(decay, size), weights.astype(dtype)

                plgpu.barrier_wait(values.ready.at[slot])
                out = pl.run_state(lambda sums: plgpu.wgmma(sums, weights, values.slots.at[slot]))(plgpu.ACC.init(out))
                plgpu.barrier_arrive(values.free.at[slot])
                return out, new_peak, total

            no_peak = plgpu.layout_cast(jnp.full(STRIP, LOWEST_PEAK, jnp.float32), PER_ROW)
            start = mosaic.zeros((STRIP, size)), no_peak, mosaic.zeros((STRIP, 8))
            out, peak, total = lax.fori_loop(0, steps, advance, start)

            @pl.when(tile * strips + role < all_strips)
            def _() -> None:
                weight = jnp.maximum(total.sum(axis=1), 0.5)  # the peak weighs 1, so this only lifts an empty share
                mean = jnp.where(along_rows(own, size) >= 0, out * along_rows(v_scale / weight, size), 0)
                if splits == 1:
                    queries[...] = lax.bitcast_convert_type(mean.astype(q.dtype), dtype)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(queries, out_gmem.at[part, b, my_tokens, head])
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                else:
                    mosaic.store(out_gmem.at[part, b, my_tokens, head], mean)
                    log_weight = jnp.where(own >= 0, peak + jnp.log2(weight), 0)
                    mosaic.store(log_weight_gmem.at[part, b, my_tokens, head], log_weight)

        free_slots = [ring.free.at[slot] for ring in (keys, values) for slot in range(STAGES)]

        @pl.when(role == strips)
        def _copy() -> None:
            plgpu.set_max_registers(40 if strips == 2 else 32, action="decrease")
            copy()
            for free in free_slots:  # every arrival must be waited for
                plgpu.barrier_wait(free)

        @pl.when(role < strips)
        def _attend() -> None:
            plgpu.set_max_registers(232 if strips == 2 else 160, action="increase")
            for free in free_slots:
                plgpu.barrier_arrive(free)
            attend()

    ring = Ring(
        slots=mosaic.swizzled((STAGES, step_keys, size), dtype),
        ready=plgpu.Barrier(num_arrivals=1 if narrow else step_pages, num_barriers=STAGES),
        free=plgpu.Barrier(num_arrivals=strips, num_barriers=STAGES),
        raw=mosaic.swizzled((step_keys, size), stored) if narrow else None,
        landed=plgpu.Barrier(num_arrivals=step_pages),
    )
    means, log_weights = plgpu.kernel(
        paged_chunk_attention,
        out_type=(
            jax.ShapeDtypeStruct((splits, *q.shape), dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, batch, tokens, heads), jnp.float32),
        ),
        scratch_types=[
            mosaic.swizzled((strips, STRIP, size), dtype),
            plgpu.Barrier(num_barriers=strips),
            ring,
            ring,
        ],
        grid=(tiles * batch * splits * kv_heads,),
        grid_names=("block",),
        num_threads=strips + 1,
        thread_name="role",
        # A thread rewrites only what it read or wrote itself, and commits order the rest.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(
        lax.bitcast_convert_type(q, dtype),  # only the bits, which the kernel converts in place
        lax.bitcast_convert_type(pages.rows, stored),
        pages.format.scales,
        page_table,
        lengths,
        positions,
        _tile_bounds(positions, group, strips),
    )
    if splits == 1:
        return lax.bitcast_convert_type(means[0], q.dtype)
    return merge_shares(means, log_weights[..., None]).astype(q.dtype)
