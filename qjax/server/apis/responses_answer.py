"""Writes a generation as OpenAI's Responses API does."""

import itertools
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from starlette.types import Send

from qjax.server.apis.blocks import Block, Reply, event, send_blocks
from qjax.server.errors import ApiError
from qjax.server.generation import Generation
from qjax.server.writing import to_json


class Callee(NamedTuple):
    """A tool as its client knows it. A custom one takes plain text, which the model writes as `{"input": text}`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class _Form(NamedTuple):
    """A type of item: how its id starts, what its events are called, and the field in which they end with its text."""

    type: str
    prefix: str
    events: str
    key: str


_REASONING = _Form("reasoning", "rs", "reasoning_text", "text")
_MESSAGE = _Form("message", "msg", "output_text", "text")
_FUNCTION = _Form("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM = _Form("custom_tool_call", "ctc", "custom_tool_call_input", "input")

_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# As much of a JSON string as is whole characters. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|(?ai:\\ud[89ab][0-9a-f]{2}\\u|\\u(?!d[89ab]))[0-9a-fA-F]{4})*')


async def send_response(echo: str, callees: Mapping[str, Callee], generation: Generation, send: Send) -> None:
    """`echo` is the JSON of what a response repeats of its request."""
    await send_blocks(generation, _ResponseWriter(generation, echo, callees), send)


class _ResponseWriter:
    def __init__(self, generation: Generation, echo: str, callees: Mapping[str, Callee]) -> None:
        self._generation = generation
        self._echo = echo
        self._callees = callees
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._input = _InputReader()

    def opening(self) -> Iterator[str]:
        yield self._response_event("created", self._response("in_progress"))
        yield from self.ping()

    def start(self, block: Block) -> Iterator[str]:
        self._input, item = _InputReader(), self._item(block, "in_progress")
        if block.kind == "call":
            yield self._event("output_item.added", output_index=block.index, item=item)
        else:
            yield self._event("output_item.added", output_index=block.index, item=item | {"content": []})
            yield self._item_event("content_part.added", block, part=item["content"][0])

    def delta(self, block: Block, fragment: str) -> Iterator[str]:
        form = self._form(block)
        if text := self._input.push(fragment) if form is _CUSTOM else fragment:
            yield self._item_event(f"{form.events}.delta", block, delta=text, **_no_logprobs(form))

    def stop(self, block: Block) -> Iterator[str]:
        form, item = self._form(block), self._item(block)
        holder = item if block.kind == "call" else item["content"][0]
        yield self._item_event(f"{form.events}.done", block, **{form.key: holder[form.key]}, **_no_logprobs(form))
        if block.kind != "call":
            yield self._item_event("content_part.done", block, part=holder)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ping(self) -> Iterator[str]:
        yield self._response_event("in_progress", self._response("in_progress"))

    def closing(self, reply: Reply) -> Iterator[str]:
        yield self._response_event("incomplete" if reply.finish_reason == "length" else "completed", self.whole(reply))

    def failure(self, error: ApiError) -> Iterator[str]:
        reason = {"code": "server_error", "message": str(error)}
        yield self._response_event("failed", self._response("failed", error=reason))

    def whole(self, reply: Reply) -> str:
        counts, is_cut = self._generation.usage(), reply.finish_reason == "length"
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens, **counts.drafts},
            "total_tokens": counts.prompt_tokens + counts.generated_tokens,
        }
        return self._response(
            "incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=list(map(self._item, reply.blocks)),
            usage=usage,
        )

    def _response(self, status: str, **outcome: Any) -> str:
        response = {"id": f"resp_{self._generation.record.id}", "object": "response", "created_at": self._created}
        response |= {"model": self._generation.plan.model, "status": status, "store": False, "output": []}
        response |= dict.fromkeys(("error", "incomplete_details", "usage")) | outcome
        return f"{to_json(response)[:-1]},{self._echo[1:]}"

    def _form(self, block: Block) -> _Form:
        if block.kind == "call":
            return _CUSTOM if self._callee(block).is_custom else _FUNCTION
        return _REASONING if block.kind == "reasoning" else _MESSAGE

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _item_id(self, block: Block) -> str:
        return f"{self._form(block).prefix}_{self._generation.record.id}{block.index}"

    def _item(self, block: Block, status: str | None = None) -> dict[str, Any]:
        form, text = self._form(block), block.text
        status = status or ("completed" if block.is_complete else "incomplete")
        item: dict[str, Any] = {"id": self._item_id(block), "type": form.type, "status": status}
        if form is _REASONING:
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if form is _MESSAGE:
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        name, namespace, is_custom = self._callee(block)
        item |= {"call_id": block.call_id, "name": name, form.key: _input_of(block) if is_custom else text}
        return item | ({"namespace": namespace} if namespace else {})

    def _event(self, kind: str, **fields: Any) -> str:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> str:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _response_event(self, kind: str, response: str) -> str:
        return self._event(kind).removesuffix("}\n\n") + f',"response":{response}}}\n\n'


def _no_logprobs(form: _Form) -> dict[str, list[None]]:
    return {"logprobs": []} if form is _MESSAGE else {}


def _input_of(block: Block) -> str:
    """A model that names no `input` gets its arguments back from the tool, with the tool's own error."""
    if not block.is_complete:
        return ""  # Clients run an item whatever its status, and half of a text could pass for a whole one.
    text = json.loads(block.text).get("input")
    return text if isinstance(text, str) else block.text


class _InputReader:
    """Gives the text in `{"input": text}` as the JSON arrives."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = False

    def push(self, fragment: str) -> str:
        self._unread += fragment
        if not self._has_opened:
            if not (opening := _INPUT_OPENING.match(self._unread)):
                return ""
            self._unread, self._has_opened = self._unread[opening.end() :], True
        end = found.end() if (found := _CHARACTERS.match(self._unread)) else 0
        certain, self._unread = self._unread[:end], self._unread[end:]
        return str(json.loads(f'"{certain}"', strict=False))
