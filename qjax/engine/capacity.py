"""Sizes the KV cache before any of it is allocated."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence

from rich.filesize import decimal

from pallas_kernels import PAGE_SIZE, pages_for
from qjax.engine.memory import Memory
from qjax.engine.pools import window_pages
from qjax.engine.shapes import HOST_SIZES, Shapes, Sizes
from qjax.model.state import Pool

_MIN_DEFAULT_CONTEXT = 4096
# Beyond its sequences' windows, a pool has room for this much of a chunk, if memory allows.
_CHUNK_PAGES = 16
# A sequence has use for its own recurrent state, its prompt's, its answer's latest, and one to move on to.
_STATES_PER_SEQUENCE = 4


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What the engine can hold. One sequence of `max_model_len` tokens always fits.

    Attributes:
        pages: In each of the model's pools.
    """

    pools: tuple[Pool, ...]
    pages: tuple[int, ...]
    max_model_len: int
    max_num_seqs: int
    sizes: Sizes = HOST_SIZES
    reuses_prefixes: bool = True

    @property
    def num_pages(self) -> int:
        return sum(self.pages)

    @property
    def nbytes(self) -> int:
        """On each device."""
        return _bytes(self.pools, self.pages)

    @functools.cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.sizes, self.max_num_seqs, self.max_model_len)

    def sequences_at_once(self, length: int) -> int:
        fitting = (pages // _held(pool, pages_for(length)) for pool, pages in zip(self.pools, self.pages, strict=True))
        return min(self.max_num_seqs, *fitting)


def bytes_to_hold(pools: Sequence[Pool], length: int) -> int:
    """The least cache in which one sequence can reach this length."""
    return _bytes(pools, [_held(pool, pages_for(length)) for pool in pools])


def plan_capacity(
    memory: Memory,
    pools: Sequence[Pool],
    *,
    model_context: int,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_cache_bytes: int | None = None,
    fp8_pools: Sequence[Pool] | None = None,
) -> Capacity:
    """`fp8_pools` let a refusal say whether an 8-bit cache would fit."""
    sequences = max_num_seqs or memory.default_max_num_seqs
    state_bytes = sum(pool.page_bytes for pool in pools if pool.recurrent)
    token_bytes = sum(pool.page_bytes for pool in pools) - state_bytes

    def states_within(nbytes: int) -> int:
        return max(1, min(nbytes // max(state_bytes, 1), _STATES_PER_SEQUENCE * sequences))

    if kv_cache_bytes is None:
        room, limit = memory.max_bytes, f"the device has room for {decimal(memory.max_bytes)} beside the weights"
        states = max(states_within(memory.default_bytes // 2), _STATES_PER_SEQUENCE)
        least = bytes_to_hold(pools, max_model_len or _MIN_DEFAULT_CONTEXT) + (states - 1) * state_bytes
        budget = min(max(memory.default_bytes, least), room)
        states = states if least <= budget else states_within(budget // 2)
    elif kv_cache_bytes > memory.max_bytes:
        raise ValueError(
            f"kv_cache_bytes={kv_cache_bytes} does not fit: the device has room for {decimal(memory.max_bytes)} beside "
            f"the weights. Use kv_cache_bytes={memory.max_bytes} or less, or leave it out."
        )
    else:
        room, budget, limit = kv_cache_bytes, kv_cache_bytes, f"kv_cache_bytes is {kv_cache_bytes}"
        states = states_within(budget // 2)
    if (page_bytes := bytes_to_hold(pools, 1)) > budget:
        raise ValueError(f"One page of the KV cache ({PAGE_SIZE} tokens) takes {page_bytes} bytes, but {limit}.")

    def most(pages_of: Callable[[Pool, int], int], up_to: int) -> int:
        """The largest count for which every pool's pages fit."""
        return bisect.bisect_right(
            range(1, up_to + 1), budget, key=lambda n: _bytes(pools, [pages_of(p, n) for p in pools])
        )

    if max_model_len is not None and (needed := bytes_to_hold(pools, max_model_len)) > budget:
        options = [f"max_model_len={most(_held, pages_for(max_model_len)) * PAGE_SIZE} or less"]
        if needed <= memory.max_bytes:
            options.append(f"kv_cache_bytes={needed} or more")
        if fp8_pools is not None and bytes_to_hold(fp8_pools, max_model_len) <= room:
            options.append("kv_cache_dtype='fp8'")
        raise ValueError(
            f"max_model_len={max_model_len} needs a KV cache of {decimal(needed)}, but {limit}. "
            f"Use {', or '.join(options)}."
        )

    def beside_short_ones(pool: Pool, count: int) -> int:
        """A context that nobody asked for leaves windows half of an even share, for batches, and the `states`."""
        if pool.recurrent:
            return min(states, states_within(budget - token_bytes))
        return min(count, max(own := _held(pool, count), min(budget // token_bytes // 2, sequences * own)))

    context = max_model_len or min(model_context, most(beside_short_ones, pages_for(model_context)) * PAGE_SIZE)

    def filled_to(pool: Pool, count: int) -> int:
        """Short sequences take as many pages of one pool as of another. Recurrent states get as many bytes."""
        if pool.recurrent:
            return states_within(count * (token_bytes or state_bytes))
        own = _held(pool, pages_for(context))
        useful = min(sequences * own + _CHUNK_PAGES, sequences * pages_for(context))
        takes_all = kv_cache_bytes is not None and (pool.window is None or len(pools) == 1)
        return max(own, count if takes_all else min(count, useful))

    level = most(filled_to, budget // min(pool.page_bytes for pool in pools))
    pages = tuple(filled_to(pool, level) for pool in pools)
    at_once = min([sequences, *(count for pool, count in zip(pools, pages, strict=True) if pool.recurrent)])
    return Capacity(tuple(pools), pages, context, at_once, memory.sizes)


def _held(pool: Pool, pages: int) -> int:
    """By one sequence whose tokens fill so many."""
    if pool.recurrent:
        return 1
    return pages if pool.window is None else min(pages, window_pages(pool.window))


def _bytes(pools: Sequence[Pool], pages: Sequence[int]) -> int:
    return sum(pool.page_bytes * count for pool, count in zip(pools, pages, strict=True))
