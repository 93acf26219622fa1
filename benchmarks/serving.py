"""A streaming client for the server's benchmarks, light enough that hundreds of them measure the server."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
_LAST_LINES = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete", b"event: message_stop")
_FAILURES = (b'data: {"error"', b"event: response.failed", b"event: error")


@dataclasses.dataclass
class Stream:
    """When a request was sent, and each part of the answer with its arrival. A part is a choice, or else an event."""

    sent: float
    parts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    arrivals: list[float] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0


async def stream(port: int, route: str, body: dict[str, Any], leave_after: int | None = None) -> Stream:
    """With `leave_after`, it disconnects once it has that many parts."""
    result = Stream(time.perf_counter())
    usage = {"stream_options": {"include_usage": True}} if route in (COMPLETIONS, CHAT) else {}
    async with _response(port, f"POST {route}", json.dumps({**body, "stream": True, **usage}).encode()) as reader:
        # No event spans two of HTTP's chunks, so the lines that frame them can be passed over.
        while len(result.parts) != leave_after and not (line := await reader.readline()).startswith(_LAST_LINES):
            if not line or line.startswith(_FAILURES):
                raise RuntimeError(f"The stream broke off: {line!r}")
            if line.startswith(b"data: "):
                event = json.loads(line[6:])
                if usage and event["usage"]:
                    result.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
                else:
                    result.parts += event.get("choices", [event])
                    result.arrivals.append(time.perf_counter())
        if leave_after is None:
            await reader.read()  # Or the server could count it as a disconnect.
    return result


def stream_together(
    port: int, bodies: Sequence[dict[str, Any]], routes: Sequence[str] = (), leave_after: Sequence[Any] = ()
) -> list[Stream]:
    async def run() -> list[Stream]:
        plans = zip(routes or [COMPLETIONS] * len(bodies), bodies, leave_after or [None] * len(bodies), strict=True)
        return await asyncio.gather(*(stream(port, *plan) for plan in plans))

    return asyncio.run(run())


def metrics(port: int) -> dict[str, float]:
    """A labelled sample's name ends in its label's value, as in `qjax_requests_total 499`."""

    async def read() -> str:
        async with _response(port, "GET /metrics", b"") as reader:
            return (await reader.read()).decode()

    samples = (sample for family in text_string_to_metric_families(asyncio.run(read())) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


@contextlib.asynccontextmanager
async def _response(port: int, request: str, data: bytes) -> AsyncIterator[asyncio.StreamReader]:
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        head = f"{request} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write(head.encode() + data)
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server refused {request}: {await reader.read()!r}")
        yield reader
    finally:
        writer.close()
