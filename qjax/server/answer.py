"""Writes a generation as OpenAI's completions and chat completions are written: whole, or as server-sent events."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from starlette.types import Send

from qjax.server.choices import Choice, Part, choices_of
from qjax.server.errors import ApiError
from qjax.server.generation import Generation, Usage
from qjax.server.planning import Plan
from qjax.server.writing import Output, fragments, joined, to_json
from qjax.text.outputs import Piece

_EVENT_HEADERS = {
    b"content-type": b"text/event-stream; charset=utf-8",
    b"cache-control": b"no-cache",
    b"x-accel-buffering": b"no",
}


async def send_answer(generation: Generation, model_name: str, send: Send) -> int:
    is_chat, stream = generation.plan.chat is not None, generation.plan.reporting.stream
    envelope = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": ("chat.completion.chunk" if stream else "chat.completion") if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model_name,
    }
    choices = choices_of(generation.plan)
    if stream:
        return await _stream(generation, envelope, choices, Output(send, _EVENT_HEADERS))
    parts = (choice.whole(piece) for choice, piece in zip(choices, await generation.whole(), strict=True))
    document = _document(envelope | {"usage": _usage(generation.usage())}, parts)
    await Output(send, {b"content-type": b"application/json"}).write(document, is_last=True)
    return 200


async def _stream(generation: Generation, envelope: dict[str, Any], choices: Sequence[Choice], output: Output) -> int:
    events, status, last = _Events(generation.plan, envelope, choices), 200, None
    await output.write([])
    try:
        async for pieces in generation.pieces():
            await output.write(events.of(pieces))
        if generation.plan.reporting.include_usage:
            last = {**envelope, "choices": [], "usage": _usage(generation.usage())}
    except ApiError as error:
        status, last = error.status, error.body
    await output.write([f"data: {to_json(last)}\n\n" if last else "", "data: [DONE]\n\n"], is_last=True)
    return status


class _Events:
    def __init__(self, plan: Plan, envelope: dict[str, Any], choices: Sequence[Choice]) -> None:
        self._plan = plan
        self._envelope = envelope | ({"usage": None} if plan.reporting.include_usage else {})
        self._choices = choices
        self._tokens = [0] * len(choices)

    def of(self, pieces: Iterable[tuple[int, Piece]]) -> Iterator[str]:
        for index, piece in pieces:
            has_echo = self._plan.echoes and not self._tokens[index]
            self._tokens[index] += len(piece.token_ids)
            if (part := self._choices[index].part(piece)) is None:
                continue
            envelope = self._envelope
            if self._plan.reporting.continuous_usage:  # As in vLLM, it is that of this choice alone.
                request = self._plan.requests[index]
                usage = Usage(len(request.prompt_token_ids), request.reused_tokens, self._tokens[index])
                envelope = envelope | {"usage": _usage(usage)}
            yield "data: "
            yield from _document(envelope, [part]) if has_echo else [to_json({**envelope, "choices": [part]})]
            yield "\n\n"


def _document(envelope: dict[str, Any], parts: Iterable[Part]) -> Iterator[str]:
    return joined(f'{to_json(envelope).removesuffix("}")},"choices":[', map(fragments, parts), "]}")


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
    }
