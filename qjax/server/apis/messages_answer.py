"""Writes a generation as Anthropic's Messages API does."""

import json
from collections.abc import Iterator
from typing import Any

from starlette.types import Send

from qjax.server.apis.blocks import Block, Reply, event, send_blocks
from qjax.server.errors import ApiError
from qjax.server.generation import Generation
from qjax.server.writing import to_json

# Nothing checks it, but clients send thinking back as such only if it has one.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def send_message(generation: Generation, send: Send) -> None:
    await send_blocks(generation, _MessageWriter(generation), send)


class _MessageWriter:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def opening(self) -> list[str]:
        """`message_start` waits for the first block, since only then is the reused part of the prompt known."""
        return []

    def start(self, block: Block) -> Iterator[str]:
        if block.index == 0:
            yield event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))
        yield event("content_block_start", index=block.index, content_block=_content(block))

    def delta(self, block: Block, fragment: str) -> Iterator[str]:
        kind, key = _DELTAS[block.kind]
        yield event("content_block_delta", index=block.index, delta={"type": kind, key: fragment})

    def stop(self, block: Block) -> Iterator[str]:
        if block.kind == "call" and not (block.is_complete or block.is_cut):
            # Anthropic's clients mend partial JSON, and no stop reason would keep them from running half a call.
            raise ApiError(500, "The model wrote a malformed tool call, part of which has been sent. Try again.")
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield event("content_block_delta", index=block.index, delta=signature)
        yield event("content_block_stop", index=block.index)

    def ping(self) -> Iterator[str]:
        yield event("ping")

    def closing(self, reply: Reply) -> Iterator[str]:
        yield event("message_delta", delta=self._ending(reply), usage=self._usage())
        yield event("message_stop")

    def failure(self, error: ApiError) -> Iterator[str]:
        yield event("error", error=error.for_anthropic()["error"])

    def whole(self, reply: Reply) -> str:
        return to_json(self._message(list(map(_content, reply.blocks)), self._ending(reply)))

    def _message(self, content: list[dict[str, Any]], ending: dict[str, Any]) -> dict[str, Any]:
        names = {"id": f"msg_{self._generation.record.id}", "model": self._generation.plan.model}
        return {**names, "type": "message", "role": "assistant", "content": content, **ending, "usage": self._usage()}

    def _ending(self, reply: Reply) -> dict[str, Any]:
        plan, reason, stop = self._generation.plan, "tool_use", None
        if reply.finish_reason == "stop":
            if plan.options.get("stop") and (text := plan.requests[0].text):  # and not the checkpoint's own
                stop = text.stops.found
            reason = "end_turn" if stop is None else "stop_sequence"
        elif reply.finish_reason == "length":
            has_all = self._generation.usage().generated_tokens == plan.options["max_tokens"]
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> dict[str, int]:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.reused_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.reused_tokens,
            "output_tokens": usage.generated_tokens,
            **usage.drafts,
        }


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.fragments else ""}
    return {"type": "text", "text": block.text}
