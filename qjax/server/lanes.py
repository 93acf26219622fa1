"""The threads that prepare requests, arranged so that a cheap request never waits behind a costly one."""

import asyncio
import collections
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# The largest body of each lane but the last.
_SIZES = (2**12, 2**14, 2**16, 2**18, 2**20)
# More would only take the GIL from the engine's thread.
_THREADS_IN_A_LANE = 4
_THREADS_FOR_A_CLIENT = 2


class Lanes:
    """Bodies of about one size share a lane, and each slow `kind` of work has lanes apart. No client can fill one."""

    def __init__(self) -> None:
        self._threads: dict[Hashable, ThreadPoolExecutor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(_THREADS_IN_A_LANE, "qjax-preparation")
        )
        self._turns: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, work: Callable[[], Result], client: Hashable, size: int, kind: str = "") -> Result:
        """If this is cancelled before the work has begun, it never does."""
        lane, loop = (sum(size > each for each in _SIZES), kind), asyncio.get_running_loop()
        turn = self._turns.setdefault((client, lane), asyncio.Semaphore(_THREADS_FOR_A_CLIENT))
        await turn.acquire()
        future = self._threads[lane].submit(work)
        # A thread cannot be stopped, so hanging up does not end the client's turn.
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(turn.release))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)
