"""Sizes the KV cache before any of it is allocated."""

import dataclasses

from rich.filesize import decimal

from pallas_kernels.kv_pages import PAGE_SIZE
from qjax.engine.buckets import pages_for
from qjax.engine.memory import HOST_CHUNK_SIZE, Memory

_MIN_DEFAULT_CONTEXT = 4096


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What the engine can hold. One sequence of `max_model_len` tokens always fits.

    Attributes:
        chunk_size: The most tokens of one prompt that a step takes.
        run_length: The decode steps that one launch may make.
    """

    num_pages: int
    max_model_len: int
    max_num_seqs: int
    chunk_size: int = HOST_CHUNK_SIZE
    run_length: int = 1
    reuses_prefixes: bool = True


def plan_capacity(
    memory: Memory,
    *,
    page_bytes: int,
    model_context: int,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_cache_bytes: int | None = None,
    fp8_page_bytes: int | None = None,
) -> Capacity:
    """`fp8_page_bytes` lets a refusal say whether an 8-bit cache would fit."""
    max_num_seqs = max_num_seqs or memory.default_max_num_seqs
    if kv_cache_bytes is None:
        room, limit = memory.max_bytes, f"the device has room for {decimal(memory.max_bytes)} beside the weights"
        wanted = max(memory.default_bytes // page_bytes, pages_for(max_model_len or _MIN_DEFAULT_CONTEXT))
        num_pages = min(wanted, room // page_bytes, max_num_seqs * pages_for(max_model_len or model_context))
    elif kv_cache_bytes > memory.max_bytes:
        raise ValueError(
            f"kv_cache_bytes={kv_cache_bytes} does not fit: the device has room for {decimal(memory.max_bytes)} beside "
            f"the weights. Use kv_cache_bytes={memory.max_bytes} or less, or leave it out."
        )
    else:
        room, limit = kv_cache_bytes, f"kv_cache_bytes is {kv_cache_bytes}"
        num_pages = room // page_bytes

    if num_pages == 0:
        raise ValueError(f"One page of the KV cache ({PAGE_SIZE} tokens) takes {page_bytes} bytes, but {limit}.")
    longest = num_pages * PAGE_SIZE
    if max_model_len is not None and max_model_len > longest:
        needed, options = pages_for(max_model_len) * page_bytes, [f"max_model_len={longest} or less"]
        if needed <= memory.max_bytes:
            options.append(f"kv_cache_bytes={needed} or more")
        if fp8_page_bytes is not None and pages_for(max_model_len) * fp8_page_bytes <= room:
            options.append("kv_cache_dtype='fp8'")
        raise ValueError(
            f"max_model_len={max_model_len} needs a KV cache of {decimal(needed)}, but {limit}. "
            f"Use {', or '.join(options)}."
        )
    context = max_model_len or min(model_context, longest)
    return Capacity(num_pages, context, max_num_seqs, memory.chunk_size, memory.run_length)
