"""Sizes the KV cache before any of it is allocated."""

import dataclasses
import os
import sys

import jax
from rich.filesize import decimal

from pallas_kernels.kv_pages import PAGE_SIZE
from qjax.engine.buckets import pages_for

_ACCELERATOR_MAX_NUM_SEQS = 256
_HOST_MAX_NUM_SEQS = 32
# By default the cache leaves most of an accelerator to a second model and the user's own arrays.
_DEFAULT_SHARE_OF_FREE = 0.25
# Even on request it leaves some for the activations.
_MAX_SHARE_OF_FREE = 0.9
_DEFAULT_HOST_BYTES = 512 * 2**20
_MIN_DEFAULT_CONTEXT = 4096


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What the engine can hold. One sequence of `max_model_len` tokens always fits."""

    num_pages: int
    max_model_len: int
    max_num_seqs: int


@dataclasses.dataclass(frozen=True)
class Memory:
    """A device's room for a cache: the bytes that it takes by default, and the most that it may be asked to."""

    default_bytes: int
    max_bytes: int
    default_max_num_seqs: int

    @classmethod
    def of(cls, device: jax.Device, *, take_free: bool = False) -> "Memory":
        stats = device.memory_stats()
        max_num_seqs = _HOST_MAX_NUM_SEQS if device.platform == "cpu" else _ACCELERATOR_MAX_NUM_SEQS
        if stats and stats.get("bytes_limit"):
            free = stats["bytes_limit"] - stats["bytes_in_use"]
            share = _MAX_SHARE_OF_FREE if take_free else _DEFAULT_SHARE_OF_FREE
            return cls(int(free * share), int(free * _MAX_SHARE_OF_FREE), max_num_seqs)
        total = sys.maxsize if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return cls(_DEFAULT_HOST_BYTES, total, max_num_seqs)


def plan_capacity(
    memory: Memory,
    *,
    page_bytes: int,
    model_context: int,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_cache_bytes: int | None = None,
) -> Capacity:
    max_num_seqs = max_num_seqs or memory.default_max_num_seqs
    if kv_cache_bytes is None:
        room, limit = memory.max_bytes // page_bytes, f"the device has room for {decimal(memory.max_bytes)}"
        wanted = max(memory.default_bytes // page_bytes, pages_for(max_model_len or _MIN_DEFAULT_CONTEXT))
        num_pages = min(wanted, room, max_num_seqs * pages_for(max_model_len or model_context))
    elif kv_cache_bytes > memory.max_bytes:
        raise ValueError(
            f"kv_cache_bytes={kv_cache_bytes} does not fit: the device has room for {decimal(memory.max_bytes)}."
        )
    else:
        num_pages, limit = kv_cache_bytes // page_bytes, f"kv_cache_bytes is {kv_cache_bytes}"

    if num_pages == 0:
        raise ValueError(f"One page of the KV cache ({PAGE_SIZE} tokens) takes {page_bytes} bytes, but {limit}.")
    longest = num_pages * PAGE_SIZE
    if max_model_len is not None and max_model_len > longest:
        raise ValueError(
            f"max_model_len={max_model_len} needs a KV cache of {decimal(pages_for(max_model_len) * page_bytes)}, but "
            f"{limit}. Use max_model_len={longest} or less, or an 8-bit cache (kv_cache_dtype='fp8')."
        )
    return Capacity(num_pages, max_model_len or min(model_context, longest), max_num_seqs)
