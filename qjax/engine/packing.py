"""A launch's small inputs as one array of words, since each upload costs the host more than copying them does."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

# The name and shape of each array of int32.
Layout = Mapping[str, tuple[int, ...]]


def size_of(layout: Layout) -> int:
    return sum(map(math.prod, layout.values()))


def unpack(words: Any, layout: Layout) -> dict[str, Any]:
    """Of a NumPy array these are views, which can be filled in."""
    arrays, start = {}, 0
    for name, shape in layout.items():
        arrays[name] = words[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return arrays


def blank(layout: Layout) -> tuple[Int32[np.ndarray, " words"], dict[str, Int32[np.ndarray, "..."]]]:
    words = np.zeros(size_of(layout), np.int32)
    return words, unpack(words, layout)


def held_still(arrays: Any) -> Any:
    """Copies of uploaded integers, which lie in the program's scratch memory.

    On a GPU a step is a CUDA graph. XLA patches it wherever a buffer has moved since the last launch, which takes the
    host longer than the step takes the device, and an upload is a new buffer. A loop is never part of a graph, so one
    that does nothing keeps the copying out of the step's.
    """
    zero = jax.lax.optimization_barrier(np.uint8(0))
    return jax.lax.fori_loop(0, 2, lambda _, own: jax.tree.map(lambda each: each + zero, own), arrays)
