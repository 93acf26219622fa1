"""Drops connections that send no request or read no answer. To the app that is a disconnect, which frees the pages."""

import asyncio
import contextlib
import sys
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from qjax.server.limits import MAX_CONNECTIONS


def connection_limit() -> int:
    """Lets the process open twice as many files as it has connections, or has fewer connections."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted // 2


class Connection(H11Protocol):
    def __init__(self, *arguments: Any, patience: float, max_connections: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._patience = patience
        self._max_connections = max_connections
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)
        self._expect_request()
        if len(self.connections) > self._max_connections:
            # Refusing the newest would let idle ones lock everyone out.
            idle: list[Any] = [each for each in self.connections if isinstance(each, Connection) and each._is_idle]
            oldest = min(idle, key=lambda each: each._expecting_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_reading(sys.maxsize)

    def resume_writing(self) -> None:
        self._timers["reading"].cancel()
        super().resume_writing()

    @property
    def _is_idle(self) -> bool:
        """Whether the server has no whole request of its to answer, and nothing left to send."""
        is_unasked = self.cycle is None or self.cycle.response_complete or self.cycle.more_body
        return is_unasked and not self.transport.get_write_buffer_size()

    def _expect_request(self) -> None:
        """uvicorn's own timer starts only after an answer, and any byte stops it, even one of a refused body."""
        if "request" in self._timers:
            self._timers["request"].cancel()
        self._expecting_since = time.perf_counter()
        self._timers["request"] = self.loop.call_later(self._patience, self._close_unless_asked)

    def _close_unless_asked(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _drop_unless_reading(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        else:
            self._timers["reading"] = self.loop.call_later(self._patience, self._drop_unless_reading, unsent)
