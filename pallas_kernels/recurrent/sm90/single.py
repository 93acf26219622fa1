"""The delta rule for one new token a sequence, on Hopper.

A block is one warpgroup, with 64 rows of one head's matrix. It loads them straight into registers, and writes them back
in place. A row lies within one warp, so nothing needs shared memory. All of it is float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import PER_COLUMN, PER_ROW, WGMMA, Ref, along_columns, along_rows
from pallas_kernels.recurrent.tokens import Matrices, Outputs, Route, Updates

ROWS = 64


def load_rows(held: Ref, slot: Any, head: Any, rows: Any) -> Float32[Array, "64 K"]:
    """Zeros if there is no slot."""
    return lax.cond(
        slot >= 0,
        lambda: plgpu.load(held.at[slot, head, rows], layout=WGMMA, optimized=False),
        lambda: mosaic.zeros((ROWS, held.shape[3])),
    )


def store_rows(held: Ref, slot: Any, head: Any, rows: Any, matrix: Float32[Array, "64 K"]) -> None:
    pl.when(slot >= 0)(lambda: mosaic.store(held.at[slot, head, rows], matrix))


@jax.jit
def advance(updates: Updates, matrices: Matrices, route: Route) -> tuple[Outputs, Matrices]:
    _, heads, value_size, key_size = matrices.shape
    held = jax.new_ref(matrices)

    def delta_token(updates_gmem: Updates, route_gmem: Route, out_gmem: Ref) -> None:
        part, h, b = map(lax.axis_index, ("part", "head", "sequence"))
        rows, key_head = pl.ds(part * ROWS, ROWS), lax.div(h, updates.group)

        def of_key_head(ref: Ref) -> Float32[Array, "64 K"]:
            return along_columns(plgpu.load(ref.at[b, 0, key_head], layout=PER_COLUMN, optimized=False), ROWS)

        q, k = of_key_head(updates_gmem.q), of_key_head(updates_gmem.k)
        values_gmem: Ref = updates_gmem.v
        v = plgpu.load(values_gmem.at[b, 0, h, rows], layout=PER_ROW, optimized=False)
        decay, strength = jnp.exp(updates_gmem.log_decay[b, 0, h]), updates_gmem.strength[b, 0, h]
        matrix = load_rows(held, route_gmem.sources[b, 0], h, rows) * decay
        matrix += along_rows((v - (matrix * k).sum(axis=1)) * strength, key_size) * k
        store_rows(held, route_gmem.targets[b, 0], h, rows, matrix)
        mosaic.store(out_gmem.at[b, 0, h, rows], (matrix * q).sum(axis=1))

    out = plgpu.kernel(
        delta_token,
        out_type=jax.ShapeDtypeStruct(updates.v.shape, jnp.float32),
        grid=(len(updates.v), heads, value_size // ROWS),
        grid_names=("sequence", "head", "part"),
    )(updates, route)
    return out, jax.freeze(held)
