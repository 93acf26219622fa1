"""Sends a reply as blocks of reasoning, text and calls, one after another, as the Responses and Messages APIs do."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Protocol

from starlette.types import Send

from qjax.server import limits
from qjax.server.errors import ApiError
from qjax.server.generation import Generation
from qjax.server.writing import EVENT_HEADERS, JSON_HEADERS, Output, to_json
from qjax.text.outputs import CallPart, FinishReason, Piece

Kind = Literal["reasoning", "text", "call"]


@dataclasses.dataclass
class Block:
    """`fragments` join to its text, or to a call's arguments. A call that is neither complete nor cut is malformed."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    fragments: list[str] = dataclasses.field(default_factory=list)
    is_complete: bool = False
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.fragments)


@dataclasses.dataclass
class Reply:
    blocks: list[Block] = dataclasses.field(default_factory=list)
    reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None


class Writer(Protocol):
    """The server-sent events of each moment, or the JSON of the whole."""

    def opening(self) -> Iterable[str]: ...
    def start(self, block: Block) -> Iterable[str]: ...
    def delta(self, block: Block, fragment: str) -> Iterable[str]: ...
    def stop(self, block: Block) -> Iterable[str]: ...
    def ping(self) -> Iterable[str]: ...
    def closing(self, reply: Reply) -> Iterable[str]: ...
    def failure(self, error: ApiError) -> Iterable[str]: ...
    def whole(self, reply: Reply) -> str: ...


def event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


async def send_blocks(generation: Generation, writer: Writer, send: Send) -> None:
    if not generation.plan.reporting.stream:
        reply = (splitter := _Splitter(None)).reply
        async for pieces in generation.pieces():
            splitter.events_of(pieces)
        reply.blocks = [block for block in reply.blocks if block.kind != "call" or block.is_complete]
        return await Output(send, JSON_HEADERS).write([writer.whole(reply)], is_last=True)
    splitter, output, last_sent = _Splitter(writer), Output(send, EVENT_HEADERS), time.monotonic()
    await output.write(writer.opening())
    try:
        async for pieces in generation.pieces():
            events = splitter.events_of(pieces)
            # Agents give up on a silent stream, and a queue or a long prompt can take minutes.
            if events or time.monotonic() - last_sent >= limits.PING_SECONDS:
                await output.write(events or writer.ping())
                last_sent = time.monotonic()
        last = writer.closing(splitter.reply)
    except ApiError as error:
        generation.record.error, last = error, writer.failure(error)
    await output.write(last, is_last=True)


class _Splitter:
    def __init__(self, writer: Writer | None) -> None:
        self.reply = Reply()
        self._writer = writer
        self._open: Block | None = None
        self._num_tokens = 0

    def events_of(self, pieces: list[tuple[int, Piece]]) -> list[str]:
        return [text for _, piece in pieces for text in self._add(piece)]

    def _add(self, piece: Piece) -> Iterator[str]:
        self._num_tokens += len(piece.token_ids)
        self.reply.finish_reason = piece.finish_reason
        if piece.reasoning:
            self.reply.reasoning_tokens = self._num_tokens
            yield from self._extend("reasoning", piece.reasoning)
        # One token can end a call, hold text and begin another call.
        begun = self._open and self._open.call_id
        yield from self._add_calls([part for part in piece.call_parts if part.id == begun], piece)
        if piece.text:
            yield from self._extend("text", piece.text)
        yield from self._add_calls([part for part in piece.call_parts if part.id != begun], piece)
        if piece.finish_reason is not None:
            if not self.reply.blocks:  # Clients read the first block unchecked.
                yield from self._extend("text", "")
            yield from self._close(is_complete=piece.finish_reason != "length")

    def _add_calls(self, parts: list[CallPart], piece: Piece) -> Iterator[str]:
        complete = {call["id"] for call in piece.tool_calls}
        for part in parts:
            if self._open is not None and self._open.call_id != part.id:
                self._open.is_complete = self._open.call_id in complete
            yield from self._extend("call", part.arguments, part.id, part.name)
        if self._open is not None and self._open.call_id in complete:
            self._open.is_complete = True
            yield from self._close()

    def _extend(self, kind: Kind, fragment: str, call_id: str = "", name: str = "") -> Iterator[str]:
        if self._open is None or (self._open.kind, self._open.call_id) != (kind, call_id):
            yield from self._close()
            self._open = Block(kind, len(self.reply.blocks), call_id, name)
            self.reply.blocks.append(self._open)
            yield from self._writer.start(self._open) if self._writer else ()
        if fragment:
            self._open.fragments.append(fragment)
            yield from self._writer.delta(self._open, fragment) if self._writer else ()

    def _close(self, *, is_complete: bool = True) -> Iterator[str]:
        if (block := self._open) is not None:
            self._open = None
            block.is_cut = self.reply.finish_reason == "length"
            block.is_complete |= is_complete and block.kind != "call"
            yield from self._writer.stop(block) if self._writer else ()
