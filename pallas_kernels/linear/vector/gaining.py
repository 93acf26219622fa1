"""A few tokens' `Sum`s times their RMS norm's weight, on Hopper. The product that takes them divides by the root.

So no block needs a whole row, and a few tokens fill the card. A block is one warpgroup, with a piece of one token. It
adds the terms and the residual, and stores that sum, its share of the mean square, and the gained piece in the order of
the weights' words. Only bfloat16 has the range for rows that are not yet divided. `Sum.value` is the reference.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.arrays.sums import Sum
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import LANE_COLUMNS, LANES, STEP
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.plan import chunk_for


@functools.partial(jax.jit, static_argnames=("padded_tokens", "interleaved"))
def gained_rows(
    rows: Sum, padded_tokens: int, *, interleaved: bool
) -> tuple[BFloat16[Array, "padded K"], Float32[Array, "pieces padded"], Float32[Array, "M K"]]:
    """The gained rows; for each, terms whose sum's root is to divide it; and `rows.total()`."""
    (tokens,), width, norm = rows.tokens, rows.width, rows.norm
    assert norm is not None
    spans = row_work.Spans(chunk_for(width), width)
    pieces = width // spans.size

    def gain_rows(rows: Any, gained_gmem: Ref, squares_gmem: Ref, total_gmem: Ref) -> None:
        piece, place = lax.axis_index("piece"), lax.axis_index("token")
        token, span = jnp.minimum(place, tokens - 1), pl.ds(piece * spans.size, spans.size)
        residual = None if rows.residual is None else rows.residual.at[token]
        loaded = row_work.load(
            dataclasses.replace(rows, terms=rows.terms.at[:, token], residual=residual), spans, piece
        )
        total = loaded.total()
        pl.when(place < tokens)(lambda: mosaic.store(total_gmem.at[token, span], total))
        gained = (total * loaded.gain(norm)).astype(rows.dtype)
        if interleaved:
            column = threads.iota(spans.size)
            lane, index = (column & STEP - 1) >> 5, column & LANE_COLUMNS - 1
            threads.store_at(gained_gmem.at[place, span], (column & -STEP) + index * LANES + lane, gained)
        else:
            mosaic.store(gained_gmem.at[place, span], gained)
        squares_gmem[piece, place] = (total * total).sum() * (1 / width) + norm.eps / pieces

    return plgpu.kernel(
        gain_rows,
        out_type=(
            jax.ShapeDtypeStruct((padded_tokens, width), rows.dtype),
            jax.ShapeDtypeStruct((pieces, padded_tokens), jnp.float32),
            jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        ),
        grid=(padded_tokens, pieces),
        grid_names=("token", "piece"),
    )(rows)
