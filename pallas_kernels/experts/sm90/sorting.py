"""Ranking a batch's experts and sorting its choices into tiles, in two launches where XLA takes eight.

In both a block is one warpgroup with one choice, and none waits for another. In the first, each warp holds the token's
keys, and strikes out the highest until that choice is left. In the second, the block counts every expert's choices for
itself, 64 experts at a time, and so finds its own row. `Ranking.highest` and `Dispatch.of` are the references.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.ranking import IDLE, Ranking
from pallas_kernels.experts.dispatch import Dispatch, tiles_for
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.vector import ranked

_COUNTED = 64
# Two counts share a word, and so a sum across the warps.
_HALF = 16


@jax.jit
def highest(ranking: Ranking) -> tuple[Int32[Array, "M k"], Float32[Array, "M k"]]:
    shape = len(ranking.keys), ranking.per_token

    def rank_experts(keys_gmem: Ref, chosen_gmem: Ref, shares_gmem: Ref) -> None:
        token, rank = lax.axis_index("token"), lax.axis_index("rank")
        keys = ranked.load_keys(keys_gmem.at[token])
        expert = ranked.at_rank(keys, rank)
        chosen_gmem[token, rank], shares_gmem[token, rank] = expert, jnp.exp(keys_gmem[token, expert] - keys.max())

    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.float32)]
    return tuple(plgpu.kernel(rank_experts, out_type=types, grid=shape, grid_names=("token", "rank"))(ranking.keys))


@jax.jit
def dispatch_of(chosen: Int32[Array, "M k"], ranking: Ranking) -> Dispatch:
    """`Dispatch.of(ranking.among_held(chosen), ranking.held)`, for a multiple of 8 choices."""
    choices, held = ranking.choices, ranking.held
    tiles, size = tiles_for(choices, held)

    def sort_choices(chosen_gmem: Ref, first: Ref, experts_gmem: Ref, tokens_gmem: Ref, rows_gmem: Ref) -> None:
        choice, among_held = lax.axis_index("choice"), dataclasses.replace(ranking, first=first).among_held
        wanted = among_held(plgpu.load(chosen_gmem, layout=mosaic.PER_COLUMN, optimized=False))
        expert, index = among_held(chosen_gmem[choice]), _iota(choices, mosaic.PER_COLUMN)

        def count_tiles(turn: Any, so_far: Int32[Array, " 64"]) -> Int32[Array, " 64"]:
            experts = turn * _COUNTED + _iota(_COUNTED, mosaic.PER_ROW)
            own = mosaic.along_columns(wanted, _COUNTED) == mosaic.along_rows(experts, choices)
            counts = plgpu.layout_cast(own.astype(jnp.int32), mosaic.WGMMA).sum(1)
            return so_far + _with_those(experts < expert, lax.div(counts + size - 1, size))

        nothing = plgpu.layout_cast(jnp.zeros(_COUNTED, jnp.int32), mosaic.PER_ROW)
        busy, tiles_before = _apart(lax.fori_loop(0, ceil_div(held, _COUNTED), count_tiles, nothing).sum())
        count, rank = _apart(_with_those(index < choice, (wanted == expert).astype(jnp.int32)).sum())
        row = tiles_before * size + rank
        rows_gmem[choice] = jnp.where(expert == IDLE, IDLE, row)

        def fill(start: Any, stop: Any) -> None:
            @pl.loop(start, stop)
            def _(each: Any) -> None:
                tokens_gmem[each] = lax.div(choice, ranking.per_token)

        @pl.when(expert != IDLE)
        def _own_row() -> None:
            tile = lax.div(row, size)
            fill(row, jnp.where(rank == count - 1, (tile + 1) * size, row + 1))  # the last one pads its tile

            @pl.when(row == tile * size)
            def _() -> None:
                experts_gmem[tile] = expert

        @pl.when((choice >= busy) & (choice < tiles))
        def _idle_tile() -> None:
            experts_gmem[choice] = jnp.int32(IDLE)
            fill(choice * size, (choice + 1) * size)

    types = [jax.ShapeDtypeStruct((count,), jnp.int32) for count in (tiles, tiles * size, choices)]
    sort = plgpu.kernel(sort_choices, out_type=types, grid=(choices,), grid_names=("choice",))
    tile_experts, row_tokens, rows = sort(chosen.ravel(), ranking.first)
    return Dispatch(tile_experts, row_tokens, rows.reshape(chosen.shape))


def _iota(size: int, layout: Any) -> Int32[Array, " size"]:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def _with_those(counted_again: Array, counts: Int32[Array, " N"]) -> Int32[Array, " N"]:
    return (counts << _HALF) + jnp.where(counted_again, counts, 0)


def _apart(both: Int32[Array, ""]) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    return both >> _HALF, both & 2**_HALF - 1
