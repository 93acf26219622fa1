"""The attention functions, and the choice of what runs them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import mapped_as, pad_to, round_up
from pallas_kernels.attention import cudnn, gathering, reference
from pallas_kernels.attention.heads import Heads, Sinks
from pallas_kernels.attention.pages import PAGE_SIZE, KVFormat, KVPages, write_tokens
from pallas_kernels.attention.places import STRIP, Places, Texts
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.target import BACKENDS, Target, dtype_obstacle

KERNEL_HEAD_SIZES = (32, 64, 96, 128, 256, 512)
KERNEL_LATENT = 576, 512  # a key, and its part that is the value
# The decode kernel works out and caches a new token's heads of up to this size.
WIDEST_NEW_HEAD = 256
# If it rotates only a part of each, that must be a multiple of this, so that a thread holds both of each pair.
ROTATED_RUN = 64
# The decode kernel reads the cache once for each query token, so longer runs of queries go to the kernel for chunks.
MOST_DECODE_TOKENS = 8
# A step's table is as wide as the longest context, so its chunks are shared out as if they saw this many pages.
USUAL_PAGES = 32


class AttentionChoice(NamedTuple):
    """What attends to pages from `single` tokens and from `chunks`, and within `texts` that have no cache.

    Attributes:
        notes: Sentences on why something quicker does not.
        lone_pages: A lone token pays for all of its table, so it is worth compiling for these widths as well.
    """

    single: str
    chunks: str
    texts: str
    notes: tuple[str, ...]
    lone_pages: tuple[int, ...] = ()


def explain_attention(
    dtype: DTypeLike, stored: KVFormat, head_size: int, soft_cap: float | None, target: Target, *, sinks: bool = False
) -> AttentionChoice:
    asked = target.backend if target.attention_backend == "auto" else target.attention_backend
    unusual = "sinks" if sinks else "latent cache" if stored.latent else None
    no_cudnn = cudnn.obstacle(dtype, head_size, soft_cap, target) or (unusual and f"cuDNN attention has no {unusual}")
    if asked == "cudnn":
        if no_cudnn:
            raise ValueError(f"attention_backend='cudnn' cannot run: {no_cudnn}. Use 'auto' or 'xla'.")
        note = "Decode attention is not on its kernel: cuDNN was asked for."
        return AttentionChoice(asked, asked, asked, (note,), gathering.WIDTHS)
    sizes = f"the attention kernel takes head sizes {KERNEL_HEAD_SIZES}, not {head_size}"
    fits = head_size in KERNEL_HEAD_SIZES
    if stored.latent:
        fits = (head_size, stored.latent) == KERNEL_LATENT
        sizes = f"the attention kernel takes latent keys and values of {KERNEL_LATENT}, not {head_size, stored.latent}"
    types = f"the attention kernel takes an fp8 cache or one in the queries' dtype, not {stored.dtype.name}"
    no_kernel = dataclasses.replace(target, backend=asked).why_no_kernel(
        dtype_obstacle(dtype),
        None if fits else sizes,
        None if stored.dtype.itemsize == 1 or stored.dtype == dtype else types,
        operation="attention",
    )
    texts = "xla" if no_cudnn or target.attention_backend == "xla" else "cudnn"
    notes = [f"Decode attention is not on its kernel: {no_kernel}."] if no_kernel else []
    if no_cudnn and target.capability and target.attention_backend != "xla":
        notes.append(f"Attention with no cache, as in llm.model(ids), runs on XLA: {no_cudnn}.")
    if no_kernel:
        return AttentionChoice("xla", texts, texts, tuple(notes), () if target.is_cpu else gathering.WIDTHS)
    return AttentionChoice(target.kernel_name, "pallas" if target.is_hopper else texts, texts, tuple(notes))


def paged_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str | Target = "auto",
) -> Float[Array, "B T heads D"]:
    """Causal attention of each sequence's last T tokens to its pages.

    Args:
        q: The queries. Consecutive groups of heads share a head of the cache.
        pages: The cache, with these T tokens already written.
        page_table: Each sequence's page numbers, in order. Entries past its length are ignored.
        lengths: The tokens in each sequence, these T included. A sequence of length 0 gives zeros.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        window: A token sees only this many: itself and those just before it. Earlier pages are not read.
        soft_cap: Turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`.
        backend: "auto", "pallas", "mma", "xla" or "cudnn".
    """
    page_table, lengths = jnp.asarray(page_table, jnp.int32), jnp.asarray(lengths, jnp.int32)
    if q.ndim != 4 or q.shape[2] % pages.kv_heads or q.shape[3] != pages.head_size:
        raise ValueError(f"q must be [batch, tokens, a multiple of {pages.kv_heads}, {pages.head_size}], not {q.shape}")
    if page_table.ndim != 2 or len(page_table) != len(q) or lengths.shape != (len(q),):
        raise ValueError(f"page_table {page_table.shape} and lengths {lengths.shape} must each have q's {len(q)} rows")
    if not isinstance(backend, Target) and backend not in (known := (*BACKENDS, "cudnn")):
        raise ValueError(f"backend must be one of {known}, not {backend!r}")
    target = Target.of(attention_backend="cudnn") if backend == "cudnn" else Target.of(backend)
    target = dataclasses.replace(target, attention_backend="xla") if backend == "xla" else target
    places = Places(lengths[:, None] + jnp.arange(-q.shape[1], 0), page_table)
    return read_pages(q, pages, places, Scoring.of(q.shape[3], scale, window, soft_cap), target)


def attend_texts(
    heads: Heads, stored: KVFormat, texts: Texts, scoring: Scoring, target: Target, lender: Heads | None = None
) -> Float[Array, "B T heads D"]:
    """Attention with no cache. It sees keys and values, its own or its `lender`'s, as a cache would store them."""
    q, k, v = heads.value()
    k, v = stored.as_stored(*((k, v) if lender is None else lender.value()[1:]), heads.dtype)
    choice = explain_attention(q.dtype, stored, heads.size, scoring.soft_cap, target, sinks=heads.sinks is not None)
    if choice.texts == "cudnn":
        return cudnn.attend_texts(q, k, v, texts, scoring.over(q.shape[1]))
    return reference.attend_texts(q, k, v, texts, scoring.over(q.shape[1]), heads.sinks)


def attend(
    heads: Heads, pages: KVPages, places: Places, scoring: Scoring, target: Target, upcoming: Sequence[Any] = ()
) -> tuple[Float[Array, "B T heads D"], KVPages]:
    """Caches new tokens and attends from them. For a single token of each sequence, that is one kernel.

    That may prefetch the `upcoming` weights, which change no result.
    """

    def in_turn(heads: Heads, pages: KVPages, places: Places, _: Any = ()) -> tuple[Array, KVPages]:
        q, k, v = heads.value()
        pages = write_tokens(pages, k, v, places) if heads.kv_heads else pages
        return read_pages(q, pages, places, scoring, target, heads.sinks), pages

    has_sinks = heads.sinks is not None
    choice = explain_attention(heads.dtype, pages.format, heads.size, scoring.soft_cap, target, sinks=has_sinks)
    rotated = heads.size if heads.rotation is None else heads.rotation.sines.shape[-1]
    is_plain = heads.kv_heads and heads.size <= WIDEST_NEW_HEAD and (rotated == heads.size or not rotated % ROTATED_RUN)
    can_round = pages.format.dtype.itemsize > 1 or target.converts_fp8
    if choice.single != target.kernel_name or not can_round or not _is_decoded(places) or not is_plain:
        return in_turn(heads, pages, places)
    from pallas_kernels.attention.sm80.decode import decode_step

    at_once = functools.partial(decode_step, scoring=scoring.over(places.table.shape[1] * PAGE_SIZE), target=target)
    return mapped_as(at_once, in_turn)(heads, pages, places, upcoming)  # one that writes in place cannot be mapped


def read_pages(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    places: Places,
    scoring: Scoring,
    target: Target,
    sinks: Sinks = None,
) -> Float[Array, "B T heads D"]:
    """Attention to pages that already hold the queries' own tokens. Padding gives zeros."""
    choice = explain_attention(q.dtype, pages.format, q.shape[3], scoring.soft_cap, target, sinks=sinks is not None)
    scoring, (batch, tokens, *head) = scoring.over(places.table.shape[1] * PAGE_SIZE), q.shape
    if places.strips is not None:
        return _mixed(q[0], pages, places, choice, scoring, target, sinks)[None]
    is_causal = places.horizons is None
    table, positions = places.table, places.positions if places.horizons is None else places.horizons
    if choice.single == target.kernel_name and _is_decoded(places):
        from pallas_kernels.attention.sm80.decode import decode_attention

        each = q.reshape(-1, *head), pages, *places.one_by_one()
        return decode_attention(*each, scoring, target, sinks).reshape(*q.shape[:3], -1)
    if choice.chunks != "pallas":
        backend = choice.single if tokens == 1 else choice.chunks if is_causal else "xla"
        return gathering.attend(backend, q, pages, table, positions, scoring, target, sinks)
    from pallas_kernels.attention.sm90 import chunk

    padded = round_up(tokens, STRIP)
    strips = jnp.arange(batch, dtype=jnp.int32).repeat(padded // STRIP)
    places = Places(pad_to(positions, (padded,), -1).reshape(1, -1), table, strips)
    extent = chunk.Extent(batch, batch, scoring.most_pages(table.shape[1], tokens))
    flat = pad_to(q, (padded, *head)).reshape(-1, *head)
    out = chunk.chunk_attention(flat, pages, places, scoring, extent, target, sinks)
    return out.reshape(batch, padded, *out.shape[1:])[:, :tokens]


def _is_decoded(places: Places) -> bool:
    return places.strips is None and (places.positions.shape[1] <= MOST_DECODE_TOKENS or places.horizons is not None)


def _mixed(
    q: Float[Array, "T heads D"],
    pages: KVPages,
    places: Places,
    choice: AttentionChoice,
    scoring: Scoring,
    target: Target,
    sinks: Sinks,
) -> Float[Array, "T heads D"]:
    """Chunks and single tokens each take their own way, in which the others are padding."""
    assert places.strips is not None
    table, strips, is_chunk = places.table, places.strips, places.strips.repeat(STRIP) >= 0
    chunks = Places(jnp.where(is_chunk, places.positions, -1), table, strips)
    if choice.chunks == "pallas":
        from pallas_kernels.attention.sm90 import chunk

        extent = chunk.Extent(1, len(strips), min(USUAL_PAGES, scoring.most_pages(table.shape[1], len(q))))
        out = chunk.chunk_attention(q, pages, chunks, scoring, extent, target, sinks)
    else:
        out = gathering.attend_strips(choice.chunks, q, pages, chunks, scoring, target, sinks)
    if not (most := places.most_singles):
        return out
    singles = Places(jnp.where(is_chunk, -1, places.positions[0])[:most, None], table[:most])
    from_singles = read_pages(q[:most, None], pages, singles, scoring, target, sinks)[:, 0]
    out = jax.lax.optimization_barrier(out)  # or XLA fails as it tries to fuse the update with the kernel
    return out.at[:most].set(jnp.where(is_chunk[:most, None, None], out[:most], from_singles))
