"""Attention in plain XLA: the definition, and what every device but Hopper runs."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.arrays import ceil_div, pad_to
from pallas_kernels.kv_pages import KVPages

MOST_SCORES_AT_ONCE = 2**26


def attend(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads D"],
    positions: Int32[Array, "B T"],
    scale: float,
    key_mask: Bool[Array, "B S"] | None = None,
) -> Float[Array, "B T heads D"]:
    """Query (b, t) sees the unmasked keys up to index `positions[b, t]`. One that sees none gives zeros."""
    batch, tokens, heads, size = q.shape
    chunk = max(1, MOST_SCORES_AT_ONCE // (batch * heads * k.shape[1]))
    if tokens > chunk:
        count = ceil_div(tokens, chunk)
        chunk = ceil_div(tokens, count)
        queries = pad_to(q, (count * chunk, heads, size)).reshape(batch, count, chunk, heads, size)
        places = pad_to(positions, (count * chunk,)).reshape(batch, count, chunk)
        chunks = queries.swapaxes(0, 1), places.swapaxes(0, 1)
        out = lax.map(lambda each: attend(each[0], k, v, each[1], scale, key_mask), chunks)
        return out.swapaxes(0, 1).reshape(batch, -1, heads, size)[:, :tokens]

    visible = jnp.arange(k.shape[1]) <= positions[..., None]
    if key_mask is not None:
        visible &= key_mask[:, None]
    grouped = q.reshape(batch, tokens, k.shape[2], -1, size)
    scores = jnp.einsum("bthgd,bshd->bhgts", grouped, k, precision="highest", preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * scale, where=visible[:, None, None]).astype(v.dtype)
    out = jnp.einsum("bhgts,bshd->bhgtd", weights, v, precision="highest", preferred_element_type=jnp.float32)
    return out.transpose(0, 3, 1, 2, 4).reshape(q.shape).astype(q.dtype)


def gather_pages(
    pages: KVPages, page_table: Int32[Array, "B W"], lengths: Int32[Array, " B"], dtype: jnp.dtype
) -> tuple[Float[Array, "B S kv_heads D"], Float[Array, "B S kv_heads D"]]:
    """Each sequence's keys and values, and zeros past its end, where another sequence may have left anything."""
    rows = pages.rows.at[page_table].get(mode="clip").swapaxes(2, 3)
    rows = rows.reshape(len(page_table), -1, *rows.shape[3:])
    written = jnp.arange(rows.shape[1]) < lengths[:, None]
    return pages.format.decode(jnp.where(written[..., None, None], rows, 0), dtype)


def paged_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scale: float,
    positions: Int32[Array, "B T"] | None = None,
) -> Float[Array, "B T heads D"]:
    """The queries are each sequence's last T tokens, unless `positions` places them. A negative one is padding."""
    if positions is None:
        positions = lengths[:, None] + jnp.arange(-q.shape[1], 0)
    return attend(q, *gather_pages(pages, page_table, lengths, q.dtype), positions, scale)
