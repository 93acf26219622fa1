"""Helpers that keep a host array on the host and a device array on its device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = jax.Array | np.ndarray


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def pad_to(array: Any, shape: tuple[int, ...], value: float = 0) -> Any:
    """Pad the last `len(shape)` axes at their ends."""
    target = array.shape[: array.ndim - len(shape)] + tuple(shape)
    if target == array.shape:
        return array
    widths = [(0, new - old) for old, new in zip(array.shape, target, strict=True)]
    return namespace(array).pad(array, widths, constant_values=np.asarray(value, array.dtype))
