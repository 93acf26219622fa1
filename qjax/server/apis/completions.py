"""OpenAI's completions and chat completions, whole or as server-sent events."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from starlette.types import Send

from qjax.server import fields
from qjax.server.apis.choices import Choice, Part, about_prompt, choices_of
from qjax.server.errors import ApiError
from qjax.server.fields import Ignore
from qjax.server.generation import Generation, Usage, Write
from qjax.server.parameters import CHAT, TEXT, Parameters, read_parameters
from qjax.server.planning import Plan
from qjax.server.writing import EVENT_HEADERS, JSON_HEADERS, Output, fragments, joined, members, to_json
from qjax.text.outputs import Piece


def read_chat(body: Mapping[str, Any], ignore: Ignore) -> tuple[Parameters, Write]:
    return read_parameters(fields.take(body, CHAT, ignore), ignore), _send_answer


def read_text(body: Mapping[str, Any], ignore: Ignore) -> tuple[Parameters, Write]:
    return read_parameters(fields.take(body, TEXT, ignore), ignore, is_chat=False), _send_answer


async def _send_answer(generation: Generation, send: Send) -> None:
    plan = generation.plan
    is_chat, stream = plan.chat is not None, plan.reporting.stream
    envelope: dict[str, Any] = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{generation.record.id}",
        "object": ("chat.completion.chunk" if stream else "chat.completion") if is_chat else "text_completion",
        "created": int(time.time()),
        "model": plan.model,
    }
    choices = choices_of(plan)
    if stream:
        return await _stream(generation, envelope, choices, Output(send, EVENT_HEADERS))
    parts = (choice.whole(piece) for choice, piece in zip(choices, await generation.whole(), strict=True))
    envelope |= {"usage": _usage(generation.usage())} | (about_prompt(plan, 0) if is_chat else {})
    await Output(send, JSON_HEADERS).write(_document(envelope, parts), is_last=True)


async def _stream(generation: Generation, envelope: dict[str, Any], choices: Sequence[Choice], output: Output) -> None:
    events, last = _Events(generation.plan, envelope, choices), None
    await output.write([])
    try:
        async for pieces in generation.pieces():
            await output.write(events.of(pieces))
        if generation.plan.reporting.include_usage:
            last = {**envelope, "choices": [], "usage": _usage(generation.usage())}
    except ApiError as error:
        generation.record.error, last = error, error.for_openai()
    await output.write([f"data: {to_json(last)}\n\n" if last else "", "data: [DONE]\n\n"], is_last=True)


class _Events:
    def __init__(self, plan: Plan, envelope: dict[str, Any], choices: Sequence[Choice]) -> None:
        self._plan = plan
        self._envelope = envelope | ({"usage": None} if plan.reporting.include_usage else {})
        self._choices = choices
        self._tokens = [0] * len(choices)

    def of(self, pieces: Iterable[tuple[int, Piece]]) -> Iterator[str]:
        for index, piece in pieces:
            is_first = not self._tokens[index]
            self._tokens[index] += len(piece.token_ids)
            if (part := self._choices[index].part(piece)) is None:
                continue
            envelope = (
                self._envelope | about_prompt(self._plan, index) if is_first and self._plan.chat else self._envelope
            )
            if self._plan.reporting.continuous_usage:  # As in vLLM, it is that of this choice alone.
                request = self._plan.requests[index]
                usage = Usage.of([request], 1, self._tokens[index])
                envelope = envelope | {"usage": _usage(usage)}
            yield "data: "
            yield from _document(envelope, [part]) if is_first else [to_json({**envelope, "choices": [part]})]
            yield "\n\n"


def _document(envelope: dict[str, Any], parts: Iterable[Part]) -> Iterator[str]:
    yield from joined("{", members(envelope), ",")
    yield from joined('"choices":[', map(fragments, parts), "]}")


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
        "completion_tokens_details": usage.drafts,
    }
