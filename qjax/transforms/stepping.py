"""A cache and the two steps that fill it, for writing your own decoding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int, Int32

from pallas_kernels import pages_for
from qjax import checks
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.mesh import on_each_device
from qjax.model.state import State
from qjax.transforms.arguments import check_batch, check_model, compiled, per_row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """What the layers remember of a batch of sequences, as a pytree. Every leaf has the batch in front.

    Attributes:
        lengths: The tokens that each sequence holds.
        max_length: The most that each can hold.
    """

    lengths: Int32[Array, " B"]
    max_length: int = dataclasses.field(metadata={"static": True})
    _state: State

    def take(self, rows: Int[ArrayLike, " R"]) -> "Cache":
        """A cache of the listed sequences, which may repeat, as in a beam search.

        A trace cannot raise, so a row that is not there gets logits of NaN.
        """
        count = np.size(self.lengths)
        if any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(self)):
            raise ValueError("This cache was cut other than by rows, so its leaves differ in their first axis.")
        if np.ndim(rows) != 1 or not np.size(rows):
            raise ValueError(f"rows must be a list of row numbers, and not empty; got shape {np.shape(rows)}")
        expected = f"integers from 0 to {count - 1}"
        return _taken(self, per_row("rows", rows, np.size(rows), jnp.int32, lambda n: (n >= 0) & (n < count), expected))

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, max_length={self.max_length})"


@jax.jit
def _taken(cache: Cache, rows: Int32[Array, " R"]) -> Cache:
    def taken(leaf: Array, fill: int) -> Array:
        """Along a mesh's explicit axes, JAX must be told how to cut the result: as before, if the rows divide."""
        typed = jax.typeof(leaf).sharding
        if not any(typed.spec):
            return leaf.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
        divides = len(rows) % (len(leaf) // typed.shard_shape(leaf.shape)[0]) == 0
        cut = NamedSharding(typed.mesh, typed.spec if divides else PartitionSpec(None, *typed.spec[1:]))
        with jax.sharding.use_abstract_mesh(typed.mesh):
            return leaf.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False, out_sharding=cut)

    state = jax.tree.map(lambda leaf: taken(leaf, 0), cache._state)
    return Cache(taken(cache.lengths, cache.max_length), cache.max_length, state)


def init_cache(model: Decoder, batch_size: int, max_length: int) -> Cache:
    """An empty cache for `batch_size` sequences of up to `max_length` tokens."""
    check_model(model)
    batch_size = checks.integer("batch_size", batch_size, minimum=1)
    max_length = checks.integer("max_length", max_length, minimum=1)
    if max_length > (context := model.config.max_position_embeddings):
        raise checks.refusal("max_length", f"at most this model's context of {context}", max_length)
    lengths, state = _empty(model, jnp.zeros(batch_size, jnp.int32), None, max_length=max_length)
    return Cache(lengths, max_length, state)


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


def state_of_rows(model: Decoder, rows: int, max_length: int) -> State:
    """On one device."""
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), _types_of_rows(model, rows, max_length))


def batch_of_rows(
    model: Decoder, state: State, token_ids: Int32[Array, "B T"], starts: Int32[Array, " B"], counts: Int32[Array, " B"]
) -> Batch:
    """The first `counts` tokens of each row follow the `starts` that it has cached. The last of them is wanted."""
    (rows, width), index = token_ids.shape, jnp.arange(token_ids.shape[1])
    held = zip(model.layers, state, strict=True)
    pages = {block.mixer.pool: leaf.shape[1] for block, own in held for leaf in jax.tree.leaves(own)}
    tables = {count: jnp.arange(rows * count, dtype=jnp.int32).reshape(rows, -1) for count in {*pages.values()}}
    positions = jnp.where(index < counts[:, None], starts[:, None] + index, -1)
    wanted = None if width == 1 else jnp.arange(rows) * width + jnp.maximum(counts - 1, 0)
    return Batch(token_ids, positions, tables=tuple(tables[pages[pool]] for pool in sorted(pages)), wanted=wanted)


def _types_of_rows(model: Decoder, rows: int, max_length: int) -> State:
    """A group of pages for each row, and a slot."""
    return model.state_types([1 if pool.recurrent else pages_for(max_length) for pool in model.pools], rows)


def _advance(
    model: Decoder, cache: Cache, token_ids: ArrayLike, lengths: ArrayLike | None, *, continues: bool
) -> tuple[Float32[Array, "B vocab"], Cache]:
    if not isinstance(cache, Cache):
        raise ValueError(f"cache must come from qjax.init_cache; got a {type(cache).__name__}")
    token_ids, lengths = check_batch(model, token_ids, 0 if lengths is None else lengths)
    if jnp.shape(cache.lengths) != (len(token_ids),):
        made_for = " x ".join(map(str, jnp.shape(cache.lengths))) or "none"
        raise ValueError(f"token_ids has {len(token_ids)} rows, but the cache was made for {made_for}")
    found, expected = map(jax.tree.leaves, (cache._state, _types_of_rows(model, len(token_ids), cache.max_length)))
    if [(each.shape, each.dtype) for each in found] != [(each.shape, each.dtype) for each in expected]:
        raise ValueError("This cache was made for another model, or was cut other than by rows. Use cache.take(rows).")
    starts = cache.lengths if continues else jnp.zeros_like(lengths)
    (logits, ends), state = _compiled_step(model, cache._state, token_ids, lengths, starts, max_length=cache.max_length)
    return logits, Cache(ends, cache.max_length, state)


@on_each_device(cuts_batch=True)
def _empty(
    model: Decoder, lengths: Int32[Array, " B"], state: None, *, max_length: int
) -> tuple[Int32[Array, " B"], State]:
    """Made where a step's results are, so that it is cut as they will be."""
    return lengths, state_of_rows(model, len(lengths), max_length)


@on_each_device(cuts_batch=True)
def _step(
    model: Decoder,
    state: State,
    token_ids: Int32[Array, "B T"],
    lengths: Int32[Array, " B"],
    starts: Int32[Array, " B"],
    *,
    max_length: int,
) -> tuple[tuple[Float32[Array, "B vocab"], Int32[Array, " B"]], State]:
    logits, state = model.step(batch_of_rows(model, state, token_ids, starts, lengths), state)
    ends = starts + lengths
    return (jnp.where(ends[:, None] > max_length, jnp.nan, logits), ends), state


_compiled_step = compiled(_step, "max_length")
