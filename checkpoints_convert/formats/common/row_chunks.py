"""Converting a large matrix a few rows at a time, in threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

Arrays = TypeVar("Arrays")

# Temporaries this small stay in the CPU's cache, yet numpy's calls are long enough for threads to run side by side.
CHUNK_BYTES = 4 * 2**20
_threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), thread_name_prefix="qjax-rows")


def by_rows(convert: Callable[[slice], Arrays], rows: int, row_bytes: int, multiple: int = 1) -> Arrays:
    """What `convert(slice(0, rows))` would give: a pytree of arrays with `rows` rows. Cuts fall on `multiple`s."""
    step = max(1, CHUNK_BYTES // (row_bytes * multiple)) * multiple
    first, *rest = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    parts, structure = jax.tree.flatten(convert(first))
    whole = [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]

    def store(chunk: slice, parts: list[np.ndarray]) -> None:
        for target, part in zip(whole, parts, strict=True):
            target[chunk] = part

    store(first, parts)
    list(_threads.map(lambda chunk: store(chunk, jax.tree.leaves(convert(chunk))), rest))
    return jax.tree.unflatten(structure, whole)
