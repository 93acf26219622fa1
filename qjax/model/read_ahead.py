"""Reading the next few tensors in threads, while the current one is arranged on the device."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from checkpoints_convert.checkpoint import StoredTensor

# Enough to keep a fast card fed, and few enough that converted tensors do not pile up on the host.
MOST_AHEAD = 12


class ReadAhead:
    """Gives each tensor once. `order` is a guess at when each is wanted, and only speed depends on it."""

    def __init__(self, tensors: Mapping[str, StoredTensor], order: Sequence[str]) -> None:
        self._tensors = tensors
        self._unstarted = dict.fromkeys(order)
        self._started: dict[str, Future[Any]] = {}
        self._depth = min(MOST_AHEAD, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def take(self, name: str) -> Any:
        self._unstarted.pop(name, None)
        wanted = self._started.pop(name, None) or self._pool.submit(self._tensors[name].read)
        while self._unstarted and len(self._started) < self._depth:
            upcoming = next(iter(self._unstarted))
            del self._unstarted[upcoming]
            self._started[upcoming] = self._pool.submit(self._tensors[upcoming].read)
        return wanted.result()
