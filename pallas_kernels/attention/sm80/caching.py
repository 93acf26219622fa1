"""Working out `Heads` and caching them in one launch, for the few tokens of a round of drafts. XLA takes two or more.

A block is one warpgroup, with one token and one head of the cache. It writes that key and value into their page in
place, and gives the head's queries as the decode kernel reads them. `Heads.value` and `write_tokens` are the reference.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.arrays.basics import round_up
from pallas_kernels.attention.heads import Heads
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.attention.places import Places
from pallas_kernels.attention.sm80 import new_heads
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref


@functools.partial(jax.jit, static_argnames="dtype")
def cache_heads(
    heads: Heads, pages: KVPages, places: Places, dtype: np.dtype
) -> tuple[Float[Array, "B T kv_heads G D"], KVPages]:
    """The queries, in groups that are padded to eights, and the pages."""
    (batch, tokens), group = places.positions.shape, round_up(heads.query_heads // heads.kv_heads, 8)
    stored, capacity = pages.format.dtype, places.table.shape[1] * PAGE_SIZE
    rows = jax.new_ref(lax.bitcast_convert_type(pages.rows, stored))

    def cache_new_heads(heads_gmem: Heads, scales_gmem: Ref, positions_gmem: Ref, table_gmem: Ref, q_gmem: Ref) -> None:
        b, t, h = lax.axis_index("sequence"), lax.axis_index("token"), lax.axis_index("head")
        position, loaded = positions_gmem[b, t], new_heads.load(heads_gmem, b, t, h, group)
        page = table_gmem[b, lax.div(jnp.clip(position, 0, capacity - 1), PAGE_SIZE)]
        scales = (None, None) if scales_gmem is None else (scales_gmem[h, 0], scales_gmem[h, 1])
        queries, key = new_heads.work_out(heads_gmem, loaded)
        mosaic.store(q_gmem.at[b, t, h], queries.astype(dtype))

        @pl.when((position >= 0) & (position < capacity))
        def _() -> None:
            row = rows.at[jnp.clip(page, 0, len(pages.rows) - 1), h, lax.rem(position, PAGE_SIZE)]
            both = [new_heads.encoded(*each, stored) for each in zip((key, loaded.v), scales, strict=True)]
            mosaic.store(row, jnp.concatenate(both))

    queries = plgpu.kernel(
        cache_new_heads,
        out_type=jax.ShapeDtypeStruct((batch, tokens, heads.kv_heads, group, heads.size), dtype),
        grid=(batch, tokens, heads.kv_heads),
        grid_names=("sequence", "token", "head"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(heads, pages.format.scales, places.positions, places.table)
    return queries, KVPages(lax.bitcast_convert_type(jax.freeze(rows), pages.rows.dtype), pages.format)
