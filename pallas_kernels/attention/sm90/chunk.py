"""Paged causal attention for runs of new tokens, on Hopper.

A block takes a tile of two or three strips of 64 queries, which share a sequence and a head of the cache: see
`chunk_tiles`. The block's last warpgroup copies keys and values into two rings of
slots. It widens fp8 to float16 on the way, so tensor cores never sum in fp8, and clears the values past a sequence's
end. Each of the others loads a strip and attends with it, and works out its softmax while the tensor cores serve
the rest. When there are too few tiles to fill the card, their pages are split among blocks, and XLA weighs the partial
results together.

A wide head's tile is one strip. Two warpgroups both work out its scores, and each sums half of the values' columns. A
latent cache has one ring, whose slots are keys and values at once.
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

from pallas_kernels.attention.heads import Sinks
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.attention.places import STRIP, Places
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80.merge import merge_shares, with_sink
from pallas_kernels.attention.sm80.wide import for_pieces, is_wide
from pallas_kernels.attention.sm90.chunk_tiles import Extent, Tile, Tiling, list_tiles
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.mosaic import PER_ROW, WGMMA, Ref, along_rows
from pallas_kernels.target import Target

STAGES = 2
# The copying warpgroup works on this many rows at a time, which is what its registers have room for.
BAND = 32
# For each count of strips, those of a thread that attends and of one that copies.
REGISTERS = {1: (224, 56), 2: (232, 40), 3: (160, 32)}
LOWEST_PEAK = -1e30  # finite, so that a query that has seen no key yet gives no NaN

Scores = Float32[Array, "64 keys"]


class Ring(NamedTuple):
    """Slots for keys, or for values. A copy that needs work arrives on `landed`, and fp8 waits in `raw`."""

    slots: Ref
    ready: Ref
    free: Ref
    raw: Ref
    landed: Ref


def chunk_attention(
    q: Float[Array, "T heads D"],
    pages: KVPages,
    places: Places,
    scoring: Scoring,
    extent: Extent,
    target: Target,
    sinks: Sinks,
) -> Float[Array, "T heads D"]:
    """For the chunks of a mixed step. All its other tokens must be padding."""
    group = q.shape[1] // pages.kv_heads
    if scoring.scale <= 0:  # the kernel finds the largest score before it scales
        q, scoring = -q if scoring.scale else 0 * q, dataclasses.replace(scoring, scale=-scoring.scale or 1.0)
    places = dataclasses.replace(places, positions=jnp.minimum(places.positions, places.table.shape[1] * PAGE_SIZE - 1))
    tiling = Tiling.of(q.shape[2], pages.kv_heads, len(q) // STRIP * group, extent, target)
    tiles = list_tiles(places, group, tiling.strips, extent.most_chunks)
    return attend_tiles(q, pages, places.table, places.positions[0], tiles, sinks, scoring, tiling)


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

    @pl.loop(lax.div(jnp.minimum(written, slot_smem.shape[0]), BAND), slot_smem.shape[0] // BAND)
    def _(index: Any) -> None:
        def clear(band: Ref) -> None:
            layout = _eight_in_a_row(band.shape[1])
            kept = plgpu.broadcasted_iota(jnp.int32, band.shape, 0, layout=layout) < written - index * BAND
            mosaic.store(band, jnp.where(kept, plgpu.load(band, layout=layout, optimized=False), 0))

        for_pieces(clear, slot_smem.at[pl.ds(index * BAND, BAND)])


@functools.partial(jax.jit, static_argnames=("scoring", "tiling"))
def attend_tiles(
    q: Float[Array, "T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "sequences W"],
    positions: Int32[Array, " T"],
    tiles: Int32[Array, "tiles fields"],
    sinks: Sinks,
    scoring: Scoring,
    tiling: Tiling,
) -> Float[Array, "T heads D"]:
    tokens, heads, size = q.shape
    kv_heads, group, stored = pages.kv_heads, heads // pages.kv_heads, pages.format.dtype
    narrow = stored.itemsize == 1
    dtype = jnp.dtype(jnp.float16) if narrow else q.dtype
    strips, splits, step_pages = tiling.strips, tiling.splits, tiling.step_pages
    step_keys, latent, wide = step_pages * PAGE_SIZE, pages.format.latent, is_wide(size)
    takers, columns = (2, pages.value_size // 2) if wide else (strips, size)
    taker_registers, copier_registers = REGISTERS[strips]
    # Wide heads leave room for three slots, queries included, and for one page of fp8.
    stages, shares_raw = 1 if wide and (narrow or not latent) else STAGES, wide and narrow and not latent

    def paged_chunk_attention(q_gmem: Ref, rows_gmem: Ref, scales_gmem: Ref, table_gmem: Ref, *refs: Ref) -> None:
        positions_gmem, tiles_gmem, sinks_gmem, out_gmem, log_weight_gmem, q_smem, q_ready, rings = refs
        if shares_raw:
            rings = [rings[0], rings[1]._replace(raw=rings[0].raw)]
        keys, values = rings[0], rings[-1]
        role, index = lax.axis_index("role"), lax.axis_index("block")
        index, h = lax.div(index, kv_heads), lax.rem(index, kv_heads)
        index, part = lax.div(index, splits), lax.rem(index, splits)
        tile = Tile(*(tiles_gmem[index, field] for field in range(len(Tile._fields))))
        b, earliest, latest = tile.sequence, tile.earliest, tile.latest
        first_page = 0 if scoring.window is None else lax.div(jnp.maximum(earliest - scoring.window + 1, 0), PAGE_SIZE)
        all_steps = lax.div(jnp.maximum(latest - first_page * PAGE_SIZE + step_keys, 0), step_keys)
        skipped, steps = streaming.share(all_steps, part, splits)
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
            slot = lax.rem(step, stages)
            plgpu.barrier_wait(ring.landed)
            plgpu.barrier_wait(ring.free.at[slot])
            for_pieces(_widen, ring.raw, ring.slots.at[slot])
            if ring is values:
                _clear_after(written, ring.slots.at[slot])
            plgpu.commit_smem()
            plgpu.barrier_arrive(ring.ready.at[slot])
            if shares_raw and ring is keys:
                fetch_raw(values, step)
            else:
                fetch_raw(keys if shares_raw else ring, step + 1)

        def fill_directly(ring: Ring, step: Any, written: Any) -> None:
            slot = lax.rem(step, stages)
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
            def fill(ring: Ring, step: Any) -> None:
                (fill_from_fp8 if narrow else fill_directly)(ring, step, tile.length - first_key(step))

            if narrow:
                for ring in rings[:1] if shares_raw else rings:
                    fetch_raw(ring, 0)

            def in_turn(step: Any) -> None:
                for ring in rings:
                    fill(ring, step)

            def keys_ahead(step: Any) -> None:
                pl.when(step < steps)(lambda: fill(keys, step))
                pl.when(step > 0)(lambda: fill(values, step - 1))

            pl.loop(0, steps if wide else steps + 1)(in_turn if wide else keys_ahead)

        def own_columns(ref: Ref) -> Ref:
            return ref.at[:, pl.ds(ref.shape[-1] - pages.value_size + role * columns, columns)] if wide else ref

        def once_a_strip(work: Callable[[], None]) -> None:
            pl.when(role == 0 if wide else True)(work)

        def attend() -> None:
            seat = 0 if wide else role
            strip = tile.first + jnp.where(seat < tile.strips, seat, 0)  # a warpgroup that has none repeats the first
            my_tokens, head = pl.ds(lax.div(strip, group) * STRIP, STRIP), h * group + lax.rem(strip, group)
            # Queries stay in shared memory. As wgmma's register operand in a loop, ptxas may overwrite them.
            queries = q_smem.at[seat]
            once_a_strip(lambda: plgpu.copy_gmem_to_smem(q_gmem.at[my_tokens, head], queries, q_ready.at[seat]))
            own = plgpu.load(positions_gmem.at[my_tokens], layout=PER_ROW, optimized=False)
            k_scale, v_scale = (1.0, 1.0) if scales_gmem is None else (scales_gmem[h, 0], scales_gmem[h, 1])
            scale, v_scale = k_scale * scoring.scale, k_scale if latent else v_scale
            to_bits = (scale if scoring.soft_cap is None else scoring.soft_cap) * math.log2(math.e)
            plgpu.barrier_wait(q_ready.at[seat])
            if dtype != q.dtype and not wide:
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
                slot = lax.rem(step, stages)
                plgpu.barrier_wait(keys.ready.at[slot])
                scores = mosaic.multiply(queries, keys.slots.at[slot].T)
                if not latent:
                    plgpu.barrier_arrive(keys.free.at[slot])

                scores = masked(step, scores if scoring.soft_cap is None else _tanh(scores, scale / scoring.soft_cap))
                new_peak = jnp.maximum(peak, _halved(jnp.maximum, scores).max(axis=1) * to_bits)
                decay = jnp.exp2(peak - new_peak)
                weights = jnp.exp2(scores * to_bits - along_rows(new_peak, step_keys))
                total = total * along_rows(decay, 8) + _halved(jnp.add, weights)
                out, weights = out * along_rows(decay, columns), weights.astype(dtype)

                if not latent:
                    plgpu.barrier_wait(values.ready.at[slot])
                out = mosaic.multiply_onto(out, weights, own_columns(values.slots.at[slot]))
                plgpu.barrier_arrive(values.free.at[slot])
                return out, new_peak, total

            no_peak = plgpu.layout_cast(jnp.full(STRIP, LOWEST_PEAK, jnp.float32), PER_ROW)
            start = mosaic.zeros((STRIP, columns)), no_peak, mosaic.zeros((STRIP, 8))
            out, peak, total = lax.fori_loop(0, steps, advance, start)

            @pl.when(seat < tile.strips)
            def _() -> None:
                weight = jnp.maximum(total.sum(axis=1), 0.5)  # the peak weighs 1, so this only lifts an empty share
                top, factor = peak, v_scale
                if sinks_gmem is not None:
                    top, weight, factor = with_sink(peak, weight, v_scale, sinks_gmem[head], part)
                mean = jnp.where(along_rows(own, columns) >= 0, out * along_rows(factor / weight, columns), 0)
                if splits == 1 and not wide:
                    queries[...] = lax.bitcast_convert_type(mean.astype(q.dtype), dtype)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(queries, out_gmem.at[part, my_tokens, head])
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                else:
                    mosaic.store(own_columns(out_gmem.at[part, my_tokens, head]), mean.astype(out_gmem.dtype))
                if splits > 1:
                    log_weight = jnp.where(own >= 0, top + jnp.log2(weight), 0)
                    once_a_strip(lambda: mosaic.store(log_weight_gmem.at[part, my_tokens, head], log_weight))

        free_slots = [ring.free.at[slot] for ring in rings for slot in range(stages)]

        @pl.when(role == takers)
        def _copy() -> None:
            plgpu.set_max_registers(copier_registers, action="decrease")
            copy()
            for free in free_slots:  # every arrival must be waited for
                plgpu.barrier_wait(free)

        @pl.when(role < takers)
        def _attend() -> None:
            plgpu.set_max_registers(taker_registers, action="increase")
            for free in free_slots:
                plgpu.barrier_arrive(free)
            attend()

    ring = Ring(
        slots=mosaic.swizzled((stages, step_keys, size), dtype),
        ready=plgpu.Barrier(num_arrivals=1 if narrow else step_pages, num_barriers=stages),
        free=plgpu.Barrier(num_arrivals=takers, num_barriers=stages),
        raw=mosaic.swizzled((step_keys, size), stored) if narrow else None,
        landed=plgpu.Barrier(num_arrivals=step_pages),
    )
    out_dtype = jnp.float32 if splits > 1 else q.dtype if wide else dtype  # the last are bits, from the queries' slot
    means, log_weights = plgpu.kernel(
        paged_chunk_attention,
        out_type=(
            jax.ShapeDtypeStruct((splits, tokens, heads, pages.value_size), out_dtype),
            jax.ShapeDtypeStruct((splits, tokens, heads), jnp.float32),
        ),
        scratch_types=[
            mosaic.swizzled((strips, STRIP, size), dtype),
            plgpu.Barrier(num_barriers=strips),
            [ring] if latent else [ring, ring._replace(raw=None) if shares_raw else ring],
        ],
        grid=(len(tiles) * splits * kv_heads,),
        grid_names=("block",),
        num_threads=takers + 1,
        thread_name="role",
        # A thread rewrites only what it read or wrote itself, and commits order the rest.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(
        q.astype(dtype) if wide else lax.bitcast_convert_type(q, dtype),  # bits, which the kernel converts in place
        lax.bitcast_convert_type(pages.rows, stored),
        pages.format.scales,
        page_table,
        positions,
        tiles,
        sinks,
    )
    if splits == 1:
        return lax.bitcast_convert_type(means[0], q.dtype)
    return merge_shares(means, log_weights[..., None]).astype(q.dtype)
