"""Sends JSON of any size a block at a time, so that it is never whole in memory, and never holds up the event loop."""

import asyncio
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from starlette.types import Send

JSON_HEADERS = {b"content-type": b"application/json"}
TEXT_HEADERS = {b"content-type": b"text/plain; charset=utf-8"}
EVENT_HEADERS = {
    b"content-type": b"text/event-stream; charset=utf-8",
    b"cache-control": b"no-cache",
    b"x-accel-buffering": b"no",
}

_BLOCK_BYTES = 2**16
_ITEMS_AT_ONCE = 64
# Between blocks. A loop that never rests keeps the GIL from the engine's thread.
_PAUSE_SECONDS = 0.001

# An iterator stands for a list that is made only as it is written.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def fragments(value: Any) -> Iterator[str]:
    """`to_json` in small steps, for dicts that hold long iterators."""
    if isinstance(value, dict):
        yield from joined("{", members(value), "}")
    elif isinstance(value, Iterator):
        batches = iter(lambda: list(itertools.islice(value, _ITEMS_AT_ONCE)), [])
        yield from joined("[", ([to_json(batch)[1:-1]] for batch in batches), "]")
    else:
        yield to_json(value)


def members(value: Mapping[str, Any]) -> Iterator[Iterator[str]]:
    return (itertools.chain([f"{to_json(key)}:"], fragments(value[key])) for key in value)


def joined(opening: str, items: Iterable[Iterable[str]], closing: str) -> Iterator[str]:
    yield opening
    for index, item in enumerate(items):
        yield "," if index else ""
        yield from item
    yield closing


class Output:
    """A response with status 200. One that ends in its first block states its length."""

    def __init__(self, send: Send, headers: Mapping[bytes, bytes]) -> None:
        self._send = send
        self._headers = dict(headers)
        self._has_started = False

    async def write(self, texts: Iterable[str], *, is_last: bool = False) -> None:
        block = bytearray()
        for text in texts:
            block += text.encode()
            if len(block) >= _BLOCK_BYTES:
                await self._send_block(bytes(block), is_last=False)
                block.clear()
                await asyncio.sleep(_PAUSE_SECONDS)
        await self._send_block(bytes(block), is_last=is_last)

    async def _send_block(self, block: bytes, *, is_last: bool) -> None:
        if not self._has_started:
            self._has_started = True
            headers = self._headers | ({b"content-length": b"%d" % len(block)} if is_last else {})
            await self._send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
        if block or is_last:
            await self._send({"type": "http.response.body", "body": block, "more_body": not is_last})
