"""Keeps the processes of a mesh in step. Each makes the same calls, so each must reach the same decisions."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int64

_NUMBERS_PER_EXCHANGE = 512


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def for_a_call(array: np.ndarray, placement: jax.sharding.Sharding) -> Any:
    """A call uploads a host array by itself. Across processes it would first compare their values."""
    if placement.is_fully_addressable:
        return array
    return jax.make_array_from_callback(array.shape, placement, array.__getitem__)


def gather(mesh: Mesh | None, numbers: Int64[np.ndarray, " N"]) -> Int64[np.ndarray, "copies N"]:
    """Every process's `numbers`, in the same order for all. Their count must be the same, and causes no compile."""
    if mesh is None or not spans_processes(mesh):
        return numbers[None]
    padded = np.pad(numbers.astype(np.int64), (0, -len(numbers) % _NUMBERS_PER_EXCHANGE))
    # As pairs of words, since JAX would narrow int64.
    parts = [_exchange(mesh, part.view(np.uint32)) for part in padded.reshape(-1, _NUMBERS_PER_EXCHANGE)]
    return np.concatenate(parts, axis=1).view(np.int64)[:, : len(numbers)]


def _exchange(mesh: Mesh, words: np.ndarray) -> np.ndarray:
    line = Mesh(mesh.devices.reshape(-1), ("devices",))
    sharding = NamedSharding(line, PartitionSpec("devices"))
    rows = jax.make_array_from_callback((line.size, len(words)), sharding, lambda _: words[None])
    return np.asarray(_replicated(rows, line))


@functools.partial(jax.jit, static_argnames="mesh")
def _replicated(rows: Array, mesh: Mesh) -> Array:
    return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, PartitionSpec()))
