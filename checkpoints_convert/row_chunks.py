"""Converting a large matrix a few rows at a time."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

Arrays = TypeVar("Arrays")

# Temporaries this small stay in the CPU's cache, yet numpy's calls are long enough for threads to run side by side.
CHUNK_BYTES = 2**20


def by_rows(convert: Callable[[slice], Arrays], rows: int, row_bytes: int, multiple: int = 1) -> Arrays:
    """What `convert(slice(0, rows))` would give: a pytree of arrays with `rows` rows. Cuts fall on `multiple`s."""
    step = max(1, CHUNK_BYTES // (row_bytes * multiple)) * multiple
    whole = None
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        parts, structure = jax.tree.flatten(convert(chunk))
        whole = whole or [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
        for target, part in zip(whole, parts, strict=True):
            target[chunk] = part
    return jax.tree.unflatten(structure, whole or [])
