"""Copying arrays out of mapped files, so that what is read outlives any change to its file."""

import mmap
from typing import Any, TypeVar

import jax
import numpy as np

Arrays = TypeVar("Arrays")

# On a CPU, JAX adopts memory that is aligned like this, and copies any other.
ALIGNMENT = 64


def owned(arrays: Arrays) -> Arrays:
    """The pytree, with a copy for each array that views a file. Those that a conversion made are left as they are."""
    return jax.tree.map(lambda array: _aligned_copy(array) if _views_a_file(array) else array, arrays)


def _views_a_file(array: Any) -> bool:
    while getattr(array, "base", None) is not None:
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy
