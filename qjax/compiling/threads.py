"""Threads that still take work once the main thread has ended, when a `ThreadPoolExecutor` refuses any."""

import atexit
import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

_Tasks = queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None]

_unfinished: set[concurrent.futures.Future[Any]] = set()


class Threads(concurrent.futures.Executor):
    """They start at once, and end when this is collected. If none can start, whoever submits work does it."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks = _Tasks()
        threads = [threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True) for _ in range(count)]
        self._has_threads = any(list(map(try_to_start, threads)))
        # Not at the exit, where a later handler may still have work for them.
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> concurrent.futures.Future[Any]:
        future = concurrent.futures.Future[Any]()
        task = future, lambda: function(*arguments, **named)
        if self._has_threads:
            self._tasks.put(task)
            _unfinished.add(future)
            future.add_done_callback(_unfinished.discard)
        else:
            _fulfil(*task)
        return future


def try_to_start(thread: threading.Thread) -> bool:
    """Python 3.12 starts none while it shuts down, which in its first releases is once the main thread has ended."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        _fulfil(*task)
        del task  # which may hold a model's weights
    tasks.put(None)  # for the next thread


def _fulfil(future: concurrent.futures.Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _finish() -> None:
    """XLA would crash if the interpreter went away under it."""
    concurrent.futures.wait(_unfinished.copy())
