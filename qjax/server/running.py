"""Runs the app under uvicorn: the socket and signals."""

import asyncio
import ctypes
import functools
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI

from qjax.server.connections import Connection, connection_limit
from qjax.server.limits import Limits

# Left to itself, the kernel would take megabytes for a client that reads nothing.
_SEND_BUFFER_BYTES = 128 * 2**10
_LAST_WORDS_SECONDS = 1.0


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, so that a mistake shows before the model loads. Connections are refused until it serves."""
    listener = None
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def make_server(app: FastAPI, limits: Limits) -> uvicorn.Server:
    """Its `run([listener])` serves until SIGTERM or SIGINT, then drains the requests that it has and returns."""
    protocol: Any = functools.partial(Connection, patience=limits.stall_timeout, max_connections=connection_limit())
    # With `proxy_headers`, a local client could claim any address.
    config = uvicorn.Config(app, http=protocol, ws="none", lifespan="on", log_level="warning", proxy_headers=False)
    return _Server(config, limits.drain_timeout, app.state.give_up)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, drain_timeout: float, give_up: Callable[[], None]) -> None:
        super().__init__(config)
        self._drain_timeout = drain_timeout
        self._give_up = give_up

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc would keep most of the memory that loading and compiling have freed.
        await super().startup(sockets)
        if self.started and sockets:
            print(f"Serving on {_url_of(sockets[0])}", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own limit would cancel tasks, and leave their clients no error."""
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_timeout, self._give_up)
        loop.call_later(self._drain_timeout + _LAST_WORDS_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this never cancels tasks or raises the signal again, so every stop is a clean one."""
        if self.should_exit and sig == signal.SIGINT:
            self._drop_connections()
        self.should_exit = True

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
