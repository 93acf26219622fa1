"""The delta rule for strips of tokens, on Hopper. It is the arithmetic of `strips.py`, in two kernels.

In the first, a block solves the triangular system of one strip and head. In the second, a block holds 64 rows of one
head's matrix in registers, and takes a row's strips in order while the next are on their way. Everything there is
transposed, so that the matrix and the corrections are wgmma's register operand and never pass through shared memory.

The matrix and all sums are float32, and operands float16. Where a key repeats, their rounding errors add up along a
strip, which in bfloat16 comes to over 1%. Only values and what is made of them can exceed 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.attention.places import STRIP
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.mosaic import PER_COLUMN, PER_ROW, WGMMA, Ref, along_columns, along_rows, multiply
from pallas_kernels.recurrent.tokens import CARRIED, Convolved, Matrices, Outputs, Route

ROWS, STAGES = 64, 2
# This leaves 1e-13, and keeps a strip's running sum small enough for its differences to be within 3e-4.
LEAST_LOG_DECAY = -30.0

Keys = Float[Array, "B T key_heads K"]
Gates = Float32[Array, "B strips heads 64"]
Squares = Float[Array, "B strips heads 64 64"]


@jax.jit
def advance(tokens: Convolved, matrices: Matrices, route: Route) -> tuple[Outputs, Matrices]:
    (batch, width, heads), updates = tokens.strength.shape, tokens.updates()
    q, k, v, log_decay, strength = (pad_to(each, (round_up(width, STRIP), *each.shape[2:])) for each in updates)
    q, k, v = (each.astype(jnp.float16) for each in (q, k, v))
    log_decay, strength = (each.reshape(batch, -1, STRIP, heads).swapaxes(2, 3) for each in (log_decay, strength))
    sums = jnp.maximum(log_decay, LEAST_LOG_DECAY).cumsum(axis=3)
    out, matrices = _scan(q, k, v, *_solve(q, k, sums, strength), sums, matrices, route)
    return out[:, :width], matrices


def _solve(q: Keys, k: Keys, sums: Gates, strength: Gates) -> tuple[Squares, Squares]:
    """What turns the tokens' errors into their corrections, and the queries' scores for those."""
    group, square, dtype = sums.shape[2] // k.shape[2], (STRIP, STRIP), k.dtype

    def delta_solve(q_gmem: Ref, k_gmem: Ref, sums_gmem: list[Ref], strength_gmem: Ref, *refs: Ref) -> None:
        solved_gmem, scores_gmem, q_smem, k_smem, lower_smem, inverse_smem, ready = refs
        own = b, strip, h = tuple(map(lax.axis_index, ("sequence", "strip", "head")))
        for source, slot in ((q_gmem, q_smem), (k_gmem, k_smem)):
            plgpu.copy_gmem_to_smem(source.at[b, pl.ds(strip * STRIP, STRIP), lax.div(h, group)], slot, ready)

        def by_row(ref: Ref) -> Float32[Array, "64 64"]:
            return along_rows(plgpu.load(ref.at[own], layout=PER_ROW, optimized=False), STRIP)

        def by_column(ref: Ref) -> Float32[Array, "64 64"]:
            return along_columns(plgpu.load(ref.at[own], layout=PER_COLUMN, optimized=False), STRIP)

        rows, columns = (plgpu.broadcasted_iota(jnp.int32, square, axis, layout=WGMMA) for axis in (0, 1))
        between = jnp.where(rows >= columns, jnp.exp(by_row(sums_gmem[0]) - by_column(sums_gmem[1])), 0)
        plgpu.barrier_wait(ready)
        mosaic.store(scores_gmem.at[own], (multiply(q_smem, k_smem.T) * between).astype(dtype))
        lower = jnp.where(rows > columns, multiply(k_smem, k_smem.T) * between * by_row(strength_gmem), 0)
        lower_smem[...] = lower.astype(dtype)

        def joining(size: Any, tile: Float32[Array, "64 64"]) -> Float32[Array, "64 64"]:
            """Its part that joins neighbouring blocks of the diagonal."""
            return jnp.where(((rows ^ columns) & -size) == size, tile, 0)

        def double(level: Any, inverse: Float32[Array, "64 64"]) -> Float32[Array, "64 64"]:
            inverse_smem[...] = rounded = inverse.astype(dtype)
            plgpu.commit_smem()
            return inverse - multiply(joining(1 << level, multiply(rounded, lower_smem)).astype(dtype), inverse_smem)

        # If this is unrolled, ptxas makes every wgmma wait for the last.
        inverse = lax.fori_loop(1, (STRIP - 1).bit_length(), double, jnp.where(rows == columns, 1, -joining(1, lower)))
        mosaic.store(solved_gmem.at[own], (inverse * by_column(strength_gmem)).astype(dtype))

    return plgpu.kernel(
        delta_solve,
        out_type=(jax.ShapeDtypeStruct((*sums.shape, STRIP), dtype),) * 2,
        scratch_types=[
            *[mosaic.swizzled((STRIP, k.shape[3]), dtype)] * 2,
            *[mosaic.swizzled(square, dtype)] * 2,
            plgpu.Barrier(num_arrivals=2),
        ],
        grid=sums.shape[:3],
        grid_names=("sequence", "strip", "head"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, k, [sums, sums], strength)  # Mosaic would merge two loads of one array, and then find no layout for both


def _scan(
    q: Keys,
    k: Keys,
    v: Float[Array, "B T heads V"],
    solved: Squares,
    scores: Squares,
    sums: Gates,
    matrices: Matrices,
    route: Route,
) -> tuple[Outputs, Matrices]:
    (batch, strips, heads, _), (value_size, key_size) = sums.shape, matrices.shape[2:]
    held, dtype = jax.new_ref(matrices), k.dtype

    def delta_scan(inputs: list[Ref], route_gmem: Route, out_gmem: Ref, slots: list[Ref], ready: Ref) -> None:
        part, h, b = map(lax.axis_index, ("part", "head", "sequence"))
        rows, key_head = pl.ds(part * ROWS, ROWS), lax.div(h, heads // k.shape[2])

        def fetch(strip: Any, slot: Any) -> None:
            tokens = pl.ds(strip * STRIP, STRIP)
            indices = *[(b, tokens, key_head)] * 2, (b, tokens, h, rows), *[(b, strip, h)] * 3
            for source, index, smem in zip(inputs, indices, slots, strict=True):
                plgpu.copy_gmem_to_smem(source.at[index], smem.at[slot], ready.at[slot])

        def consume(strip: Any, slot: Any, carried: Float32[Array, "64 K"]) -> Float32[Array, "64 K"]:
            q_smem, k_smem, v_smem, solved_smem, scores_smem, sums_smem = (each.at[slot] for each in slots)
            source, target = (each[b, strip] for each in route_gmem)
            matrix = lax.cond(source == CARRIED, lambda: carried, lambda: _load_rows(held, source, h, rows))
            whole = sums_smem[STRIP - 1]

            def decayed(tile: Float32[Array, "64 64"], *, to_the_end: bool = False) -> Float32[Array, "64 64"]:
                """From the strip's start to each token, or from there on."""
                own = plgpu.load(sums_smem, layout=PER_COLUMN, optimized=False)
                return tile * along_columns(jnp.exp(whole - own if to_the_end else own), ROWS)

            rounded = matrix.astype(dtype)
            known = decayed(multiply(rounded, k_smem.T)).astype(dtype)
            out = decayed(multiply(rounded, q_smem.T))
            corrections = mosaic.multiply_onto(multiply(v_smem.T, solved_smem.T), -known, solved_smem.T)
            lasting = decayed(corrections, to_the_end=True).astype(dtype)
            out = mosaic.multiply_onto(out, corrections.astype(dtype), scores_smem.T)
            mosaic.store(out_gmem.at[b, pl.ds(strip * STRIP, STRIP), h, rows].T, mosaic.transposed(out))
            matrix = mosaic.multiply_onto(matrix * jnp.exp(whole), lasting, k_smem)
            _store_rows(held, target, h, rows, matrix)
            return matrix

        streaming.stream(0, strips, ready, STAGES, fetch, consume, lambda: mosaic.zeros((ROWS, key_size)))

    slots = [mosaic.swizzled((STAGES, STRIP, size), dtype) for size in (key_size, key_size, ROWS, STRIP, STRIP)]
    slots.append(plgpu.SMEM((STAGES, STRIP), jnp.float32))
    out = plgpu.kernel(
        delta_scan,
        out_type=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        scratch_types=[slots, plgpu.Barrier(num_arrivals=len(slots), num_barriers=STAGES)],
        grid=(batch, heads, value_size // ROWS),
        grid_names=("sequence", "head", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )([q, k, v, solved, scores, sums], route)
    return out, jax.freeze(held)


def _load_rows(held: Ref, slot: Any, head: Any, rows: Any) -> Float32[Array, "64 K"]:
    """Zeros if there is no slot."""
    return lax.cond(
        slot >= 0,
        lambda: plgpu.load(held.at[slot, head, rows], layout=WGMMA, optimized=False),
        lambda: mosaic.zeros((ROWS, held.shape[3])),
    )


def _store_rows(held: Ref, slot: Any, head: Any, rows: Any, matrix: Float32[Array, "64 K"]) -> None:
    pl.when(slot >= 0)(lambda: mosaic.store(held.at[slot, head, rows], matrix))
