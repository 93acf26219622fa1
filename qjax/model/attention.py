"""Self-attention, with or without a cache."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32, UInt

from pallas_kernels.attention.api import (
    causal_attention,
    choose_chunk,
    choose_first_chunk,
    chunk_attention,
    decode_step,
)
from pallas_kernels.attention.heads import Heads, Rotation
from pallas_kernels.kv_pages import PAGE_SIZE, KVFormat, KVPages, write_kv
from qjax.model.layers import Norm
from qjax.model.projections import ColumnParallel, RowParallel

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
        if q_norm is not None and not q_norm.is_rms:
            raise ValueError("queries and keys can only have an RMS norm, with no bias")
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

    def mix(
        self, terms: Float[Array, "terms B T qkv"], dtype: np.dtype, context: Context, cache: LayerCache | None
    ) -> tuple[Float[Array, "B T mixed"], LayerCache | None]:
        """All that lies between the two projections. The first one's result is the sum of `terms`, in `dtype`."""
        heads, (batch, tokens) = self._heads(terms, dtype, context), terms.shape[1:3]
        scoring: dict[str, Any] = {"scale": self.scale, "window": self.window, "soft_cap": self.soft_cap}
        table, lengths, positions = context.page_table, context.lengths, context.positions
        if cache is not None and table is not None:
            pages = KVPages(cache, self.kv_format)
            if tokens == 1 and lengths is not None:
                mixed, pages = decode_step(heads, pages, table, lengths, **scoring, backend=self.decode_backend)
                return mixed.reshape(batch, tokens, -1), pages.rows
            if lengths is None and choose_first_chunk(self.decode_backend, self.prefill_backend) == "pallas":
                lengths = positions.max(axis=1) + 1
        q, k, v = heads.value()
        if cache is not None and table is not None:
            pages = write_kv(pages, k, v, table, positions)
            cache = pages.rows
        if table is not None and lengths is not None:
            backend = choose_chunk(self.decode_backend, self.prefill_backend)
            mixed = chunk_attention(q, pages, table, lengths, positions, **scoring, backend=backend)
        else:
            k, v = self.kv_format.as_stored(k, v, dtype)
            mixed = causal_attention(q, k, v, key_mask=context.key_mask, **scoring, backend=self.prefill_backend)
        return mixed.reshape(batch, tokens, -1), cache

    def _heads(self, terms: Float[Array, "terms B T qkv"], dtype: np.dtype, context: Context) -> Heads:
        rotation = context.window_rotation if self.window and context.window_rotation else context.rotation
        terms = terms.reshape(*terms.shape[:3], -1, self.head_size)
        heads = Heads(terms, terms.shape[3] - 2 * self.kv_heads, self.kv_heads, np.dtype(dtype), rotation)
        if (q_norm := self.q_norm) is None or self.k_norm is None:
            return heads
        gains = q_norm.weight, self.k_norm.weight
        return dataclasses.replace(heads, gains=gains, eps=q_norm.eps, adds_one=q_norm.adds_one)
