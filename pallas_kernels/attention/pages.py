"""The paged cache of keys and values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, UInt

from pallas_kernels.arrays.basics import straight_through
from pallas_kernels.attention.places import Places

PAGE_SIZE = 64
CACHE_DTYPES = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16, jnp.float16, jnp.float32)))


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVFormat:
    """How one layer's keys and values are stored: divided by their head's scale, then rounded to `dtype`.

    Attributes:
        latent: A key's last elements, so many, are also its value. Only the key is stored, under the keys' scale.
    """

    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    scales: Float32[Array, "heads 2"] | None = None  # for keys, then values
    latent: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def bits_dtype(self) -> np.dtype:
        """Pages hold integers, since XLA's CPU scatter widens a whole buffer of narrow floats."""
        return np.dtype(f"uint{8 * self.dtype.itemsize}")

    def encode(
        self, keys: Float[Array, "*B heads D"], values: Float[Array, "*B heads D"]
    ) -> UInt[Array, "*B heads 2D"]:
        both = (keys if self.latent else jnp.concatenate([keys, values], -1)).astype(jnp.float32)
        if self.scales is not None:
            both /= self._along_rows(self.scales, both.shape[-1])
        if self.dtype.itemsize == 1:
            largest = float(jnp.finfo(self.dtype).max)
            both = jnp.clip(both, -largest, largest)  # a cast to fp8 does not saturate
        return lax.bitcast_convert_type(both.astype(self.dtype), self.bits_dtype)

    def decode(
        self, rows: UInt[Array, "*B heads 2D"], dtype: DTypeLike
    ) -> tuple[Float[Array, "*B heads D"], Float[Array, "*B heads D"]]:
        both = lax.bitcast_convert_type(rows, self.dtype).astype(jnp.float32)
        if self.scales is not None:
            both *= self._along_rows(self.scales, rows.shape[-1])
        if self.latent:
            return both.astype(dtype), both[..., -self.latent :].astype(dtype)
        keys, values = jnp.split(both.astype(dtype), 2, axis=-1)
        return keys, values

    def as_stored(
        self, keys: Float[Array, "*B heads D"], values: Float[Array, "*B heads D"], dtype: DTypeLike
    ) -> tuple[Float[Array, "*B heads D"], Float[Array, "*B heads D"]]:
        """Keys and values as they would come back from the cache. Gradients pass straight through."""
        values = keys[..., -self.latent :] if self.latent else values
        if self.dtype == dtype and self.scales is None:
            return keys.astype(dtype), values.astype(dtype)

        def round_trip(both: tuple[Array, Array], stored: KVFormat) -> tuple[Array, Array]:
            # Without the barrier XLA may drop a narrowing that is undone at once.
            return stored.decode(lax.optimization_barrier(stored.encode(*both)), dtype)

        return straight_through(round_trip, (keys, values), self)

    def _along_rows(self, scales: Float32[Array, "heads 2"], width: int) -> Float32[Array, "heads #width"]:
        return scales[:, :1] if self.latent else jnp.repeat(scales, width // 2, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVPages:
    """One layer's cache. Its leaves are private.

    A row holds a token's key and then its value, so one scatter writes both and one copy fetches both.
    """

    rows: UInt[Array, "pages heads PAGE_SIZE 2D"]
    format: KVFormat

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.rows.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.rows.shape[1]

    @property
    def head_size(self) -> int:
        """Of a key."""
        return self.rows.shape[3] // (1 if self.format.latent else 2)

    @property
    def value_size(self) -> int:
        return self.format.latent or self.head_size


def init_kv_pages(
    num_pages: int,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
) -> KVPages:
    """An empty cache for one layer. Each scale is one number, or one for each head, and divides what is stored."""
    if np.dtype(dtype) not in CACHE_DTYPES:
        raise ValueError(f"a cache's dtype must be one of {[d.name for d in CACHE_DTYPES]}, not {np.dtype(dtype).name}")
    scales = None
    if k_scale is not None or v_scale is not None:
        scales = jnp.stack([jnp.full(kv_heads, 1 if s is None else s, jnp.float32) for s in (k_scale, v_scale)], 1)
    stored = KVFormat(np.dtype(dtype), scales)
    return KVPages(jnp.zeros((num_pages, kv_heads, PAGE_SIZE, 2 * head_size), stored.bits_dtype), stored)


def write_kv(
    pages: KVPages,
    keys: Float[Array, "B T heads D"],
    values: Float[Array, "B T heads D"],
    page_table: Int32[Array, "B W"],
    positions: Int32[Array, "B T"],
) -> KVPages:
    """Store token (b, t) at `positions[b, t]` of the sequence whose pages `page_table[b]` lists.

    A negative position marks padding, and nothing is written for it, nor for one beyond the table.
    """
    expected = (*positions.shape, pages.kv_heads, pages.head_size)
    if keys.shape != expected or values.shape != expected:
        raise ValueError(f"keys and values must have shape {expected}; got {keys.shape} and {values.shape}")
    return write_tokens(pages, keys, values, Places(jnp.asarray(positions), jnp.asarray(page_table)))


def write_tokens(
    pages: KVPages, keys: Float[Array, "B T heads D"], values: Float[Array, "B T heads D"], places: Places
) -> KVPages:
    flat, positions = pages.rows.reshape(-1, pages.rows.shape[-1]), places.positions
    page = places.table.at[places.sequences, positions // PAGE_SIZE].get(mode="clip")
    row = (page[..., None] * pages.kv_heads + jnp.arange(pages.kv_heads)) * PAGE_SIZE + positions[..., None] % PAGE_SIZE
    real = (positions >= 0) & (positions < places.table.shape[1] * PAGE_SIZE)
    row = jnp.where(real[..., None], row, len(flat))
    flat = flat.at[row].set(pages.format.encode(keys, values), mode="drop", unique_indices=True)
    return KVPages(flat.reshape(pages.rows.shape), pages.format)
