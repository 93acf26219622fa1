"""Self-attention, with or without a cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32, UInt

from pallas_kernels.attention.api import (
    causal_attention,
    choose_chunk,
    choose_first_chunk,
    chunk_attention,
    paged_attention,
)
from pallas_kernels.kv_pages import PAGE_SIZE, KVFormat, KVPages, write_kv
from qjax.model.layers import Norm
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.rotary import Rotation, rotate

LayerCache = UInt[Array, "pages kv_heads PAGE_SIZE 2D"]


class Context(NamedTuple):
    """Where a batch's tokens stand. It is the same for every layer."""

    # With a cache, a negative position marks padding.
    positions: Int32[Array, "B T"]
    rotation: Rotation | None = None
    key_mask: Bool[Array, "B T"] | None = None
    page_table: Int32[Array, "B W"] | None = None
    # Given when the tokens continue sequences that are already cached. Otherwise they see only each other.
    lengths: Int32[Array, " B"] | None = None
    # For the layers with a window, if they rotate differently.
    window_rotation: Rotation | None = None


class Attention(nnx.Module):
    """Each device has some of the heads, and `kv_heads` counts its own."""

    def __init__(
        self,
        qkv: ColumnParallel,
        out: RowParallel,
        *,
        q_norm: Norm | None,
        k_norm: Norm | None,
        kv_heads: int,
        head_size: int,
        scale: float | None,
        window: int | None,
        soft_cap: float | None,
        kv_format: KVFormat,
        prefill_backend: str,
        decode_backend: str,
    ) -> None:
        self.qkv = qkv
        self.out = out
        self.q_norm = nnx.data(q_norm)
        self.k_norm = nnx.data(k_norm)
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.scale = scale
        self.window = window
        self.soft_cap = soft_cap
        self.kv_format = nnx.data(kv_format)
        self.prefill_backend = prefill_backend
        self.decode_backend = decode_backend

    def cache_type(self, num_pages: int) -> jax.ShapeDtypeStruct:
        shape = (num_pages, self.kv_heads, PAGE_SIZE, 2 * self.head_size)
        return jax.ShapeDtypeStruct(shape, self.kv_format.bits_dtype)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "B T width"], context: Context, cache: LayerCache | None
    ) -> tuple[Float[Array, "B T width"], LayerCache | None]:
        mixed, cache = self.mix(self.qkv(x), context, cache)
        return self.out(mixed), cache

    def mix(
        self, x: Float[Array, "B T qkv"], context: Context, cache: LayerCache | None
    ) -> tuple[Float[Array, "B T mixed"], LayerCache | None]:
        """All that lies between the two projections."""
        heads = x.reshape(*x.shape[:2], -1, self.head_size)
        q, k, v = jnp.split(heads, [heads.shape[2] - 2 * self.kv_heads, heads.shape[2] - self.kv_heads], axis=2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        rotation = context.window_rotation if self.window and context.window_rotation else context.rotation
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q = q.astype(x.dtype)
        scoring: dict[str, Any] = {"scale": self.scale, "window": self.window, "soft_cap": self.soft_cap}

        if cache is not None and context.page_table is not None:
            pages = write_kv(KVPages(cache, self.kv_format), k, v, context.page_table, context.positions)
            cache = pages.rows
            if context.lengths is None and choose_first_chunk(self.decode_backend, self.prefill_backend) == "pallas":
                context = context._replace(lengths=context.positions.max(axis=1) + 1)
        if context.page_table is not None and context.lengths is not None:
            cached = pages, context.page_table, context.lengths
            if x.shape[1] == 1:
                mixed = paged_attention(q, *cached, **scoring, backend=self.decode_backend)
            else:
                backend = choose_chunk(self.decode_backend, self.prefill_backend)
                mixed = chunk_attention(q, *cached, context.positions, **scoring, backend=backend)
        else:
            k, v = self.kv_format.as_stored(k, v, x.dtype)
            mixed = causal_attention(q, k, v, key_mask=context.key_mask, **scoring, backend=self.prefill_backend)
        return mixed.reshape(*x.shape[:2], -1), cache
