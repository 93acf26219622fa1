"""Working out `Heads` in a block of a kernel: one token's key and value for one head, and its queries.

Each head lies within one warp, so norms and scores need no shared memory, and a thread holds both of a rotated pair.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.heads import Heads
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, along_columns, along_rows


class Loaded(NamedTuple):
    """`q` is padded to G rows with the heads that follow."""

    q: Float32[Array, "G D"]
    k: Float32[Array, " D"]
    v: Float32[Array, " D"]
    rotation: list[Float32[Array, " rotated"]]
    gains: list[Float32[Array, " D"]]


def layout(size: int) -> Any:
    """Of 8 heads, each half warp has one, in pairs of elements. If half a head is too short for it, threads double."""
    lanes = math.gcd(16, size // 4)
    tiling = plgpu.Tiling(((8, 2 * lanes), (2, 2 * lanes), (2,)))
    lane_dims = (-3, -2) if lanes == 16 else (-3, plgpu.Replicated(16 // lanes), -2)
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=lane_dims, vector_dim=-1)


def load(heads: Heads, sequence: Any, token: Any, head: Any, rows: int) -> Loaded:
    """The leaves of `heads` are references."""
    terms: Ref = heads.terms
    tiled, keys = layout(heads.size), heads.query_heads + head

    def read(ref: Ref) -> Float32[Array, "*G D"]:
        return plgpu.load(ref, layout=tiled if ref.ndim == 2 else tiled.reduce(0), optimized=False).astype(jnp.float32)

    def total(which: Any) -> Float32[Array, "*G D"]:
        parts = (read(terms.at[term, sequence, token, which]) for term in range(terms.shape[0]))
        return functools.reduce(operator.add, parts).astype(heads.dtype).astype(jnp.float32)

    return Loaded(
        q=total(pl.ds(head * (heads.query_heads // heads.kv_heads), rows)),
        k=total(keys),
        v=total(keys + heads.kv_heads),
        rotation=[read(ref.at[sequence, token, 0]) for ref in heads.rotation or ()],
        gains=[read(norm.weight) for norm in heads.norms or ()],
    )


def work_out(heads: Heads, loaded: Loaded) -> tuple[Float[Array, "G D"], Float32[Array, " D"]]:
    """The queries and the key."""
    q, k, _, rotation, gains = loaded
    rows = len(q)
    if norms := heads.norms:
        q_gain, k_gain = (gain + 1 if norm.adds_one else gain for gain, norm in zip(gains, norms, strict=True))
        q *= along_rows(_inverse_rms(q, norms[0].eps), heads.size) * along_columns(q_gain, rows)
        k *= _inverse_rms(k, norms[1].eps) * k_gain
    if rotation:
        q, k = _rotated(q, *(along_columns(each, rows) for each in rotation)), _rotated(k, *rotation)
    return q.astype(heads.dtype), k


def encoded(x: Float32[Array, " D"], scale: Any, stored: jnp.dtype) -> Float[Array, " D"]:
    """As `KVFormat.encode` rounds it."""
    x = x if scale is None else mosaic.divide(x, scale)
    if stored.itemsize == 1:
        x = jnp.clip(x, -float(jnp.finfo(stored).max), float(jnp.finfo(stored).max))
    return x.astype(stored)


def _rotated(
    x: Float32[Array, "*G D"], cosines: Float32[Array, "*G rotated"], sines: Float32[Array, "*G rotated"]
) -> Float32[Array, "*G D"]:
    size = cosines.shape[-1]
    if size < x.shape[-1]:
        return jnp.concatenate([_rotated(x[..., :size], cosines, sines), x[..., size:]], axis=-1)
    return x * cosines + jnp.concatenate([x[..., size // 2 :], x[..., : size // 2]], axis=-1) * sines


def _inverse_rms(x: Float32[Array, "*G D"], eps: float) -> Float32[Array, "*G"]:
    return lax.rsqrt((x * x).sum(axis=-1) * (1 / x.shape[-1]) + eps)
