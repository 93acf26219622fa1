"""Attention in plain XLA: the definition, and what every device but Hopper runs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.arrays import ceil_div, pad_to
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.kv_pages import PAGE_SIZE, KVPages

MOST_SCORES_AT_ONCE = 2**26


def visible_keys(positions: Int32[Array, "*batch T"], keys: int, window: int | None) -> Bool[Array, "*batch T S"]:
    index, own = jnp.arange(keys), positions[..., None]
    return index <= own if window is None else (index <= own) & (index > own - window)


def by_chunks(
    attend_some: Callable[[Array, Array], Array],
    q: Float[Array, "B T heads D"],
    positions: Int32[Array, "B T"],
    most: int,
) -> Float[Array, "B T heads D"]:
    """`attend_some(q, positions)`, for at most so many queries at a time."""
    batch, tokens, heads, size = q.shape
    count = ceil_div(tokens, most)
    chunk = ceil_div(tokens, count)
    queries = pad_to(q, (count * chunk, heads, size)).reshape(batch, count, chunk, heads, size)
    places = pad_to(positions, (count * chunk,)).reshape(batch, count, chunk)
    # A gradient works out each chunk's scores again, or it would hold them all.
    out = lax.map(jax.checkpoint(lambda each: attend_some(*each)), (queries.swapaxes(0, 1), places.swapaxes(0, 1)))
    return out.swapaxes(0, 1).reshape(batch, -1, heads, size)[:, :tokens]


def attend(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads D"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
    key_mask: Bool[Array, "B S"] | None = None,
) -> Float[Array, "B T heads D"]:
    """Query (b, t) sees the unmasked keys up to index `positions[b, t]`. One that sees none gives zeros."""
    batch, tokens, heads, size = q.shape
    chunk = max(1, MOST_SCORES_AT_ONCE // (batch * heads * k.shape[1]))
    if tokens > chunk:
        return by_chunks(lambda q, positions: attend(q, k, v, positions, scoring, key_mask), q, positions, chunk)

    visible = visible_keys(positions, k.shape[1], scoring.window)
    if key_mask is not None:
        visible &= key_mask[:, None]
    grouped = q.reshape(batch, tokens, k.shape[2], -1, size)
    scores = jnp.einsum("bthgd,bshd->bhgts", grouped, k, precision="highest", preferred_element_type=jnp.float32)
    scores *= scoring.scale
    if scoring.soft_cap is not None:
        scores = scoring.soft_cap * jnp.tanh(scores / scoring.soft_cap)
    weights = jax.nn.softmax(scores, where=visible[:, None, None]).astype(v.dtype)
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


class Gathered(NamedTuple):
    """`positions` are the queries' own, counted from the first of these keys."""

    k: Float[Array, "B S kv_heads D"]
    v: Float[Array, "B S kv_heads D"]
    positions: Int32[Array, "B T"]


def gather_visible(
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
    dtype: jnp.dtype,
) -> Gathered:
    """The pages that a run of queries at consecutive `positions` can see. A negative position is padding."""
    if scoring.window is not None:
        earliest = jnp.where(positions >= 0, positions, lengths[:, None]).min(axis=1)
        first = jnp.maximum(earliest - scoring.window + 1, 0) // PAGE_SIZE
        entries = first[:, None] + jnp.arange(scoring.most_pages(page_table.shape[1], positions.shape[1]))
        page_table = jnp.take_along_axis(page_table, entries, axis=1, mode="clip")
        lengths, positions = lengths - first * PAGE_SIZE, positions - first[:, None] * PAGE_SIZE
    return Gathered(*gather_pages(pages, page_table, lengths, dtype), positions)


def paged_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
    positions: Int32[Array, "B T"] | None = None,
) -> Float[Array, "B T heads D"]:
    """The queries are each sequence's last T tokens, unless `positions` places them. A negative one is padding."""
    if positions is None:
        positions = lengths[:, None] + jnp.arange(-q.shape[1], 0)
    return attend(q, *gather_visible(pages, page_table, lengths, positions, scoring, q.dtype), scoring)
