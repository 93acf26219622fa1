"""The attention functions, and the choice of what runs them."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels import backends
from pallas_kernels.arrays import mapped_as
from pallas_kernels.attention import cudnn, reference
from pallas_kernels.attention.heads import Heads
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.kv_pages import PAGE_SIZE, KVPages, write_kv

ATTENTION_BACKENDS = (*backends.BACKENDS, "cudnn")
KERNEL_HEAD_SIZES = (32, 64, 96, 128, 256)
# The decode kernel reads the cache once for each query token, so longer runs of queries go to the kernel for chunks.
MOST_DECODE_TOKENS = 8


def choose_paged(
    backend: str, dtype: DTypeLike, cache_dtype: DTypeLike, head_size: int, soft_cap: float | None = None
) -> tuple[str, str | None]:
    """What attends to pages, and why if that is not the kernel."""
    if backend == "cudnn":
        return choose_causal(backend, dtype, head_size, soft_cap), "backend='cudnn' was asked for"
    sizes = f"the attention kernel takes head sizes {KERNEL_HEAD_SIZES}, not {head_size}"
    types = f"the attention kernel takes an fp8 cache or one in the queries' dtype, not {jnp.dtype(cache_dtype).name}"
    reason = backends.why_not_pallas(
        backend,
        backends.dtype_obstacle(dtype),
        None if head_size in KERNEL_HEAD_SIZES else sizes,
        None if jnp.dtype(cache_dtype).itemsize == 1 or jnp.dtype(cache_dtype) == dtype else types,
    )
    return "xla" if reason else "pallas", reason


def choose_causal(backend: str, dtype: DTypeLike, head_size: int, soft_cap: float | None = None) -> str:
    """What attends within a whole prompt: "cudnn" or "xla"."""
    obstacle = cudnn.obstacle(dtype, head_size, soft_cap)
    if obstacle and backend == "cudnn":
        raise ValueError(f"attention_backend='cudnn' cannot run: {obstacle}. Use 'auto' or 'xla'.")
    return "xla" if obstacle or backend == "xla" else "cudnn"


def choose_first_chunk(paged: str, causal: str) -> str:
    """What attends to a prompt's first chunk as it is cached. The kernel takes what cuDNN cannot."""
    return paged if paged == "pallas" and causal == "xla" else causal


def choose_chunk(paged: str, causal: str) -> str:
    """What attends to a chunk that follows cached tokens, given those two choices."""
    return paged if paged == "pallas" else causal


def paged_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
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
        backend: "auto", "pallas", "xla" or "cudnn".
    """
    page_table, lengths = jnp.asarray(page_table, jnp.int32), jnp.asarray(lengths, jnp.int32)
    if q.ndim != 4 or q.shape[2] % pages.kv_heads or q.shape[3] != pages.head_size:
        raise ValueError(f"q must be [batch, tokens, a multiple of {pages.kv_heads}, {pages.head_size}], not {q.shape}")
    batch, tokens, heads, size = q.shape
    if page_table.ndim != 2 or len(page_table) != batch or lengths.shape != (batch,):
        raise ValueError(f"page_table {page_table.shape} and lengths {lengths.shape} must each have q's {batch} rows")
    scoring = Scoring.of(size, page_table.shape[1] * PAGE_SIZE, scale, window, soft_cap)
    chosen, _ = choose_paged(backend, q.dtype, pages.format.dtype, size, soft_cap)
    if chosen == "xla":
        return reference.paged_attention(q, pages, page_table, lengths, scoring)
    if tokens > MOST_DECODE_TOKENS:
        return _attend_chunk(chosen, q, pages, page_table, lengths, scoring, lengths[:, None] + jnp.arange(-tokens, 0))
    if chosen == "cudnn":
        decode = cudnn.decode_attention
    else:
        from pallas_kernels.attention.hopper import decode_attention as decode
    # Each query token is a sequence of its own, which ends at that token.
    ends = jnp.maximum(lengths[:, None] + jnp.arange(1 - tokens, 1), 0).reshape(-1) if tokens > 1 else lengths
    return decode(q.reshape(-1, heads, size), pages, page_table.repeat(tokens, axis=0), ends, scoring).reshape(q.shape)


def decode_step(
    heads: Heads,
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
) -> tuple[Float[Array, "B 1 heads D"], KVPages]:
    """Caches one new token of each sequence, which `lengths` counts, and attends from it. On Hopper, in one kernel."""

    def in_turn(heads: Heads, pages: KVPages, page_table: Array, lengths: Array) -> tuple[Array, KVPages]:
        q, k, v = heads.value()
        pages = write_kv(pages, k, v, page_table, lengths[:, None] - 1)
        options: dict[str, Any] = {"scale": scale, "window": window, "soft_cap": soft_cap, "backend": backend}
        return paged_attention(q, pages, page_table, lengths, **options), pages

    chosen, _ = choose_paged(backend, heads.dtype, pages.format.dtype, heads.size, soft_cap)
    if chosen != "pallas" or (heads.rotation is not None and heads.rotation.sines.shape[-1] < heads.size):
        return in_turn(heads, pages, page_table, lengths)
    from pallas_kernels.attention import hopper

    scoring = Scoring.of(heads.size, page_table.shape[1] * PAGE_SIZE, scale, window, soft_cap)
    # A kernel that writes in place cannot be mapped.
    return mapped_as(functools.partial(hopper.decode_step, scoring=scoring), in_turn)(heads, pages, page_table, lengths)


def chunk_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    positions: Int32[Array, "B T"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str = "xla",
) -> Float[Array, "B T heads D"]:
    """Attention of a run of new tokens to their sequence's pages. A negative position marks padding."""
    scoring = Scoring.of(q.shape[-1], page_table.shape[1] * PAGE_SIZE, scale, window, soft_cap)
    paged, _ = choose_paged(backend, q.dtype, pages.format.dtype, q.shape[-1], soft_cap)
    chosen = choose_chunk(paged, choose_causal(backend, q.dtype, q.shape[-1], soft_cap))
    return _attend_chunk(chosen, q, pages, page_table, lengths, scoring, positions)


def _attend_chunk(chosen: str, *arguments: Any) -> Float[Array, "B T heads D"]:
    if chosen == "pallas":
        from pallas_kernels.attention import hopper_chunk

        return hopper_chunk.chunk_attention(*arguments)
    return (cudnn.chunk_attention if chosen == "cudnn" else reference.paged_attention)(*arguments)


def causal_attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    *,
    key_mask: Bool[Array, "B T"] | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
) -> Float[Array, "B T heads D"]:
    """Attention within whole sequences, with no cache. Keys where `key_mask` is false are hidden."""
    scoring = Scoring.of(q.shape[-1], q.shape[1], scale, window, soft_cap)
    if choose_causal(backend, q.dtype, q.shape[-1], soft_cap) == "cudnn":
        return cudnn.causal_attention(q, k, v, scoring, key_mask)
    return reference.attend(q, k, v, jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2]), scoring, key_mask)
