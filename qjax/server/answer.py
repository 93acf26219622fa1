"""Writes a plan's response, whole or as server-sent events, and ends its generation if the client leaves."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

from starlette.types import Receive, Scope, Send

from qjax.server.choices import Part
from qjax.server.errors import ApiError, json_response
from qjax.server.metrics import Metrics
from qjax.server.planning import Plan
from qjax.server.worker import Job, Worker

DISCONNECTED = 499

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Answer:
    def __init__(self, plan: Plan, worker: Worker, model_name: str, metrics: Metrics, arrival: float) -> None:
        self._plan = plan
        self._worker = worker
        self._scoring = Job([each.request for each in plan.scorings if len(each.request.prompt_token_ids) > 1])
        self._generating = Job(plan.requests)
        self._cancelled = False
        self._metrics = metrics
        self._arrival = arrival
        self._generated_tokens = 0
        is_chat, stream = plan.parameters.is_chat, plan.parameters.stream
        self._envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if stream else "chat.completion") if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def send(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns the status to count. Raises only before anything is sent."""
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._plan.parameters.stream:
                return await self._stream(send)
            body = await self._whole()
            if body is None:
                return DISCONNECTED
            await json_response(body)(scope, receive, send)
            return 200
        finally:
            watcher.cancel()
            self._cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        self._cancelled = True
        self._scoring.cancel()
        self._generating.cancel()

    async def _parts(self) -> AsyncIterator[list[Part]]:
        if self._plan.scorings:
            async for _ in self._worker.run(self._scoring):
                pass
            if self._cancelled:
                return
            await asyncio.to_thread(lambda: [scoring.tabulate() for scoring in self._plan.scorings])
        choices, pieces_by_step = self._plan.choices, self._worker.run(self._generating)
        yield [part for choice in choices if (part := choice.opening())]
        async for pieces in pieces_by_step:
            if not self._generated_tokens:
                self._metrics.first_token.observe(time.perf_counter() - self._arrival)
            self._generated_tokens += len(pieces)
            yield [part for index, piece in pieces if (part := choices[index].part(piece))]
        if not self._cancelled:
            self._metrics.duration.observe(time.perf_counter() - self._arrival)

    async def _whole(self) -> dict[str, Any] | None:
        gathered: list[list[Part]] = [[] for _ in self._plan.choices]
        async for parts in self._parts():
            for part in parts:
                gathered[part["index"]].append(part)
        if self._cancelled:
            return None
        choices = [choice.join(parts) for choice, parts in zip(self._plan.choices, gathered, strict=True)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    async def _stream(self, send: Send) -> int:
        async def write(events: Iterable[Any], ending: str = "") -> None:
            if text := "".join(f"data: {_to_json(event)}\n\n" for event in events) + ending:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not ending})

        include_usage = self._plan.parameters.include_usage
        envelope = self._envelope | ({"usage": None} if include_usage else {})
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for parts in self._parts():
                await write({**envelope, "choices": [part]} for part in parts)
        except ApiError as error:
            await write([error.body], "data: [DONE]\n\n")
            return error.status
        if self._cancelled:
            return DISCONNECTED
        await write([{**envelope, "choices": [], "usage": self._usage()}] if include_usage else [], "data: [DONE]\n\n")
        return 200

    def _usage(self) -> dict[str, Any]:
        reused = sum(request.reused_tokens for request in self._plan.requests[:: self._plan.parameters.n])
        return {
            "prompt_tokens": self._plan.prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._plan.prompt_tokens + self._generated_tokens,
            "prompt_tokens_details": {"cached_tokens": reused},
        }
