"""Paged attention with no kernel. Pages are gathered, but only as many as the longest sequence needs at run time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import ceil_div, pad_to
from pallas_kernels.attention import cudnn, reference
from pallas_kernels.attention.heads import Sinks
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.attention.places import Places
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.target import Target

BLOCK_PAGES = 4
WIDTHS = (8, 32, 128, 512)
MOST_PAGES_AT_ONCE = 2048
MOST_UNROLLED_GROUPS = 8
FEW_STRIPS = 4


def attend(
    backend: str,
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    table: Int32[Array, "B W"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
    target: Target,
    sinks: Sinks = None,
) -> Float[Array, "B T heads D"]:
    """Row b's queries see up to `positions[b]` of `table[b]`, which for cuDNN are consecutive. Padding is negative."""
    if scoring.window is not None:
        earliest = jnp.where(positions >= 0, positions, positions.max(axis=1, keepdims=True)).min(axis=1)
        first = jnp.maximum(earliest - scoring.window + 1, 0)[:, None] // PAGE_SIZE
        entries = first + jnp.arange(scoring.most_pages(table.shape[1], positions.shape[1]))
        table, positions = jnp.take_along_axis(table, entries, axis=1, mode="clip"), positions - first * PAGE_SIZE
    if target.is_cpu:
        return _in_blocks(q, pages, table, positions, scoring, sinks)
    library = cudnn.attend_cached if backend == "cudnn" else functools.partial(reference.attend_cached, sinks=sinks)
    return _at_one_width(library, q, pages, table, positions, scoring)


def attend_strips(
    backend: str,
    q: Float[Array, "T heads D"],
    pages: KVPages,
    chunks: Places,
    scoring: Scoring,
    target: Target,
    sinks: Sinks,
) -> Float[Array, "T heads D"]:
    """Each strip gathers its sequence's pages. If all are of one sequence, as in a long prompt, that is done once."""
    strips = chunks.strips
    assert strips is not None

    def in_rows(sequences: Int32[Array, " rows"]) -> Float[Array, "T heads D"]:
        rows = q.reshape(len(sequences), -1, *q.shape[1:]), pages, chunks.table[sequences]
        positions = chunks.positions.reshape(len(sequences), -1)
        return attend(backend, *rows, positions, scoring, target, sinks).reshape(*q.shape[:2], -1)

    if target.is_cpu or len(strips) <= FEW_STRIPS:
        return in_rows(strips)
    is_alone = ((strips < 0) | (strips == strips.max())).all()
    return lax.cond(is_alone, lambda: in_rows(strips.max(keepdims=True)), lambda: in_rows(strips))


def _in_blocks(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    table: Int32[Array, "B W"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
    sinks: Sinks,
) -> Float[Array, "B T heads D"]:
    """A loop over blocks of pages, whose one body compiles quickly."""
    if table.shape[1] <= BLOCK_PAGES:
        return reference.attend_cached(q, *_gather(pages, table, positions, q.dtype), positions, scoring, sinks)
    blocks = pad_to(table, (ceil_div(table.shape[1], BLOCK_PAGES) * BLOCK_PAGES,)).reshape(len(q), -1, BLOCK_PAGES)
    positions, keys = jnp.minimum(positions, table.shape[1] * PAGE_SIZE - 1), BLOCK_PAGES * PAGE_SIZE

    def share(block: Any) -> reference.Share:
        own = positions - block * keys
        return reference.attend_share(q, *_gather(pages, blocks[:, block], own, q.dtype), own, scoring)

    nothing = reference.Share.nothing(jax.eval_shape(share, 0))
    whole = lax.fori_loop(0, positions.max() // keys + 1, lambda block, sofar: sofar.joined(share(block)), nothing)
    return whole.mean(sinks).astype(q.dtype)


def _at_one_width(
    attend_cached: Callable[..., Array],
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    table: Int32[Array, "B W"],
    positions: Int32[Array, "B T"],
    scoring: Scoring,
) -> Float[Array, "B T heads D"]:
    """A choice among `WIDTHS`, since an accelerator waits for the host at each turn of an open loop.

    On an H100 the choice costs 30 us, which is a quarter of a lone token's layer. So that takes the table as it is.
    """
    widths = [width for width in WIDTHS if width < table.shape[1] and positions.size > 1] + [table.shape[1]]

    def through(width: int) -> Float[Array, "B T heads D"]:
        groups = min(len(q), ceil_div(len(q) * width, MOST_PAGES_AT_ONCE))
        size = ceil_div(len(q), groups)

        def grouped(rows: Array, fill: int = 0) -> Array:
            return pad_to(rows, (groups * size, *rows.shape[1:]), fill).reshape(groups, size, *rows.shape[1:])

        def of_group(_: None, own: tuple[Array, Array, Array]) -> tuple[None, Array]:
            return None, attend_cached(own[0], *_gather(pages, own[1], own[2], q.dtype), own[2], scoring)

        rows = grouped(q), grouped(table[:, :width]), grouped(positions, -1)
        out = lax.scan(of_group, None, rows, unroll=groups <= MOST_UNROLLED_GROUPS)[1]
        return out.reshape(-1, *out.shape[2:])[: len(q)]

    needed = positions.max() // PAGE_SIZE + 1
    choice = sum((needed > width).astype(jnp.int32) for width in widths[:-1])
    return lax.switch(choice, [functools.partial(through, width) for width in widths])


def _gather(
    pages: KVPages, table: Int32[Array, "B W"], positions: Int32[Array, "B T"], dtype: jnp.dtype
) -> tuple[Float[Array, "B S kv_heads D"], Float[Array, "B S kv_heads D"]]:
    """Each sequence's keys and values, and zeros past its end, where another sequence may have left anything."""
    rows = pages.rows.at[table].get(mode="clip").swapaxes(2, 3)
    rows = rows.reshape(len(table), -1, *rows.shape[3:])
    written = jnp.arange(rows.shape[1]) <= positions.max(axis=1, keepdims=True)
    return pages.format.decode(jnp.where(written[..., None, None], rows, 0), dtype)
