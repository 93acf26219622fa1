"""Receives the bodies of requests, within limits on their size, their pace and their sum."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request

from qjax.server import limits
from qjax.server.errors import ApiError, too_busy


class Bodies:
    def __init__(self, max_bytes: int, patience: float) -> None:
        self._max_bytes = max_bytes
        self._patience = patience
        self._held_bytes = 0

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        # A page can post these to another site unasked. It can post a form too, but that is what `curl -d` claims.
        if request.headers.get("content-type", "").lower().startswith(("text/plain", "multipart/")):
            raise ApiError(415, "The body must be JSON. Send it with 'Content-Type: application/json'.")
        self._check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            await self._fill(data, request)
            yield data
        finally:
            self._held_bytes -= len(data)
            data.clear()  # An error's traceback may keep it.

    async def _fill(self, data: bytearray, request: Request) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + self._patience
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    data += chunk
                    self._held_bytes += len(chunk)
                    self._check_size(len(data))
                    deadline = min(deadline + len(chunk) / limits.MIN_BYTES_PER_SECOND, now() + self._patience)
                    timeout.reschedule(deadline)
        except TimeoutError:
            message = f"The body fell {self._patience:g} seconds behind {limits.MIN_BYTES_PER_SECOND} bytes a second."
            raise ApiError(408, message, headers={"Connection": "close"}) from None

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ApiError(413, f"The body is larger than this server's limit of {self._max_bytes} bytes.")
        if size > limits.SMALL_BODY_BYTES and self._held_bytes > limits.MAX_HELD_BODIES * self._max_bytes:
            raise too_busy("The server holds as many large requests as it can.")


def parse(data: bytearray) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body
