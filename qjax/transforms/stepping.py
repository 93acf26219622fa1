"""A cache and the two steps that fill it, for writing your own decoding."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int, Int32

from pallas_kernels.arrays import ceil_div
from pallas_kernels.kv_pages import PAGE_SIZE
from qjax import checks
from qjax.model import Decoder
from qjax.model import decoder as _decoder
from qjax.model.mesh import on_each_device
from qjax.transforms.arguments import check_batch, check_model, compiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """The keys and values of a batch of sequences, as a pytree.

    Attributes:
        lengths: The tokens that each sequence holds.
        max_length: The most that each can hold.
    """

    lengths: Int32[Array, " B"]
    max_length: int = dataclasses.field(metadata={"static": True})
    _pages: _decoder.Cache

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, max_length={self.max_length})"


def init_cache(model: Decoder, batch_size: int, max_length: int) -> Cache:
    """An empty cache for `batch_size` sequences of up to `max_length` tokens."""
    check_model(model)
    batch_size = checks.integer("batch_size", batch_size, minimum=1)
    max_length = checks.integer("max_length", max_length, minimum=1)
    if max_length > (context := model.config.max_position_embeddings):
        raise checks.refusal("max_length", f"at most this model's context of {context}", max_length)
    lengths, pages = _empty(model, jnp.zeros(batch_size, jnp.int32), None, pages=ceil_div(max_length, PAGE_SIZE))
    return Cache(lengths, max_length, pages)


def prefill(
    model: Decoder, cache: Cache, token_ids: Int[ArrayLike, "B T"], lengths: Int[ArrayLike, " B"]
) -> tuple[Float32[Array, "B vocab"], Cache]:
    """Starts each sequence afresh with a prompt, padded on the right. Gives the logits after its last token."""
    return _advance(model, cache, token_ids, lengths, continues=False)


def step(
    model: Decoder, cache: Cache, token_ids: Int[ArrayLike, "B *T"], lengths: Int[ArrayLike, " B"] | None = None
) -> tuple[Float32[Array, "B vocab"], Cache]:
    """Adds a token to each sequence, or a run of them, and gives the logits after the last.

    Args:
        token_ids: [B], or [B, T] padded on the right.
        lengths: How many of each row's tokens to add. By default all. A row that adds none has meaningless logits.

    A trace cannot raise, so a sequence that outgrows `max_length` gets logits of NaN.
    """
    token_ids = jnp.asarray(token_ids)
    token_ids = token_ids[:, None] if token_ids.ndim == 1 else token_ids
    if lengths is None and token_ids.ndim == 2:
        lengths = jnp.full(len(token_ids), token_ids.shape[1], jnp.int32)
    return _advance(model, cache, token_ids, lengths, continues=True)


def own_pages(cache: _decoder.Cache, batch_size: int) -> Int32[Array, "B W"]:
    """The page table of one device's cache, in which each row has a run of pages."""
    return jnp.arange(len(cache[0]), dtype=jnp.int32).reshape(batch_size, -1)


def _advance(
    model: Decoder, cache: Cache, token_ids: ArrayLike, lengths: ArrayLike | None, *, continues: bool
) -> tuple[Float32[Array, "B vocab"], Cache]:
    if not isinstance(cache, Cache):
        raise ValueError(f"cache must come from qjax.init_cache; got a {type(cache).__name__}")
    token_ids, lengths = check_batch(model, token_ids, 0 if lengths is None else lengths)
    if len(token_ids) != len(cache.lengths):
        raise ValueError(f"token_ids has {len(token_ids)} rows, but the cache was made for {len(cache.lengths)}")
    if [(pages.shape[1:], pages.dtype) for pages in cache._pages] != [
        (each.shape[1:], each.dtype) for each in model.cache_types(1)
    ]:
        raise ValueError("This cache was made for another model.")
    starts = cache.lengths if continues else None
    (logits, ends), pages = _compiled_step(model, cache._pages, token_ids, lengths, starts, max_length=cache.max_length)
    return logits, Cache(ends, cache.max_length, pages)


@on_each_device(cuts_batch=True)
def _empty(
    model: Decoder, lengths: Int32[Array, " B"], cache: None, *, pages: int
) -> tuple[Int32[Array, " B"], _decoder.Cache]:
    """Made where a step's results are, so that it is cut as they will be."""
    return lengths, model.init_cache(len(lengths) * pages)


@on_each_device(cuts_batch=True)
def _step(
    model: Decoder,
    cache: _decoder.Cache,
    token_ids: Int32[Array, "B T"],
    lengths: Int32[Array, " B"],
    starts: Int32[Array, " B"] | None,
    *,
    max_length: int,
) -> tuple[tuple[Float32[Array, "B vocab"], Int32[Array, " B"]], _decoder.Cache]:
    logits, cache = model.prefill(token_ids, lengths, cache, own_pages(cache, len(token_ids)), starts)
    ends = lengths if starts is None else starts + lengths
    return (jnp.where(ends[:, None] > max_length, jnp.nan, logits), ends), cache


_compiled_step = compiled(_step, "max_length")
