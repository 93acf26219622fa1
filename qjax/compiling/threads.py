"""Threads that still take work once the main thread has ended, when a `ThreadPoolExecutor` refuses any."""

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

_Tasks = queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None]


class Threads(concurrent.futures.Executor):
    """They start as work comes. They finish it and end when this is collected, or else before the interpreter does."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._tasks = _Tasks()
        self._threads: list[threading.Thread] = []
        weakref.finalize(self, _end, self._tasks, self._threads)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> concurrent.futures.Future[Any]:
        if len(self._threads) < self._most:
            thread = threading.Thread(target=_serve, args=(self._tasks,), name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        future = concurrent.futures.Future[Any]()
        self._tasks.put((future, lambda: function(*arguments, **named)))
        return future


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


def _end(tasks: _Tasks, threads: list[threading.Thread]) -> None:
    tasks.put(None)
    if not threading.main_thread().is_alive():  # XLA would crash if the interpreter went away under it.
        for thread in set(threads) - {threading.current_thread()}:
            thread.join()
