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


@dataclasses.dataclass
class Stream:
    """When a request was sent, and each token's part of the answer with its arrival."""

    sent: float
    parts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    arrivals: list[float] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0


async def stream(port: int, body: dict[str, Any], leave_after: int | None = None) -> Stream:
    """Posts to /v1/completions. With `leave_after`, it disconnects once it has that many tokens."""
    result = Stream(time.perf_counter())
    data = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}}).encode()
    async with _response(port, "POST /v1/completions", data) as reader:
        # No event spans two of HTTP's chunks, so the lines that frame them can be passed over.
        while len(result.parts) != leave_after and (line := await reader.readline()) != b"data: [DONE]\n":
            if not line or line.startswith(b'data: {"error"'):
                raise RuntimeError(f"The stream broke off: {line!r}")
            if line.startswith(b"data: "):
                event = json.loads(line[6:])
                if event["usage"]:
                    result.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
                else:
                    result.parts += event["choices"]
                    result.arrivals.append(time.perf_counter())
    return result


def stream_together(port: int, bodies: Sequence[dict[str, Any]], leave_after: Sequence[Any] = ()) -> list[Stream]:
    async def run() -> list[Stream]:
        plans = zip(bodies, leave_after or [None] * len(bodies), strict=True)
        return await asyncio.gather(*(stream(port, body, count) for body, count in plans))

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
