"""Reading the next few tensors in threads, while the current one is arranged on the device."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp

from checkpoints_convert import StoredTensor
from pallas_kernels import default_device

# Enough to keep a fast card fed, and few enough that converted tensors do not pile up.
MOST_AHEAD = 12


class ReadAhead:
    """Puts each tensor on the default device or keeps it on the host, guessing that they are wanted in their order."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], on_tensor: Callable[[], object] | None, *, on_host: bool
    ) -> None:
        self._on_tensor = on_tensor
        self._on_host = on_host
        self._tensors = tensors
        self._unstarted = dict.fromkeys(tensors)
        self._device = default_device()
        self._started: dict[str, Future[Any]] = {}
        self._depth = min(MOST_AHEAD, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def take(self, name: str) -> Any:
        self._unstarted.pop(name, None)
        wanted = self._started.pop(name, None) or self._pool.submit(self._read, name)
        while self._unstarted and len(self._started) < self._depth:
            upcoming = next(iter(self._unstarted))
            del self._unstarted[upcoming]
            self._started[upcoming] = self._pool.submit(self._read, upcoming)
        tensor = wanted.result()
        if self._on_tensor is not None:
            self._on_tensor()
        return tensor

    def place(self, tensor: Any) -> Any:
        return jax.device_get(tensor) if self._on_host else jax.device_put(tensor)

    def _read(self, name: str) -> Any:
        with jax.default_device(self._device):  # each thread has its own default
            return jax.block_until_ready(self.place(self._tensors[name].read()))


class Outlines:
    """Stands in for `ReadAhead` under a trace, with zeros."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors

    def take(self, name: str) -> Any:
        def zeros(path: Any, leaf: Any) -> Any:
            is_order = jax.tree_util.keystr(path) == ".column_order"  # which is compared, so it must be known
            return leaf if is_order else jnp.zeros(leaf.shape, leaf.dtype)

        outline = self._tensors[name].outline
        assert outline is not None
        return jax.tree.map_with_path(zeros, outline())

    def place(self, tensor: Any) -> Any:
        return tensor
