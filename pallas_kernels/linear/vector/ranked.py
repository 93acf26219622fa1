"""Finding a block's expert from a `Ranking`, which spares XLA's two launches. `Ranking.highest` is the reference.

Each warp of the first warpgroup holds all of a token's keys, as integers in the same order, of which one instruction
finds a warp's largest. It strikes out the highest until the block's own choice is left. The second meanwhile
finds the peak, for the share.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.arrays.ranking import Ranking
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.vector.threads import WARP_THREADS, WARPS

_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((WARP_THREADS,), (1,))), warp_dims=(plgpu.Replicated(WARPS),), lane_dims=(-2,), vector_dim=-1
)


def find_expert(
    ranking: Ranking, choice: Any, found: Ref, meet: Callable[[], None], tells: Any, chosen: Ref, shares: Ref
) -> Int32[Array, ""]:
    """By way of `found`. A block that `tells` also stores it, and its share. The ranking's leaves are references."""
    keys: Ref = ranking.keys.at[lax.div(choice, ranking.per_token)]
    group, loaded = lax.axis_index("group"), load_keys(keys)
    tells &= group == 1

    @pl.when(group == 0)
    def _() -> None:
        found[0] = at_rank(loaded, lax.rem(choice, ranking.per_token))

    peak = lax.cond(tells, loaded.max, lambda: jnp.float32(0))
    meet()
    expert = found[0]

    @pl.when(tells)
    def _() -> None:
        chosen[choice], shares[choice] = expert, jnp.exp(keys[expert] - peak)

    return expert


def load_keys(keys: Ref) -> Float32[Array, " experts"]:
    return plgpu.load(keys, layout=_IN_EACH_WARP, optimized=False)


def at_rank(keys: Float32[Array, " experts"], rank: Any) -> Int32[Array, ""]:
    bits = lax.bitcast_convert_type(jnp.where(keys == 0, 0.0, keys), jnp.int32)
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # a negative float's bits grow as it falls
    earliness = -plgpu.broadcasted_iota(jnp.int32, keys.shape, 0, layout=_IN_EACH_WARP)

    def best(order: Int32[Array, " experts"]) -> Int32[Array, ""]:
        return jnp.where(order == order.max(), earliness, -len(keys)).max()

    def strike(_: Any, order: Int32[Array, " experts"]) -> Int32[Array, " experts"]:
        return jnp.where(earliness == best(order), jnp.iinfo(jnp.int32).min, order)

    return -best(lax.fori_loop(0, rank, strike, order))
