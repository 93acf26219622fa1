"""Splits a model's reply into reasoning, answer and tool calls, with the same result however its text arrives."""

import dataclasses
import hashlib

from qjax.text.calls import CallReader
from qjax.text.conventions import atoms
from qjax.text.cursor import Cursor, Emit, Reader
from qjax.text.outputs import CallPart, Completion, Piece, ToolCall
from qjax.text.prompts import ChatPrompt
from qjax.text.thoughts import read_lead


def parse_reply(prompt: ChatPrompt, completion: Completion) -> Completion:
    whole = Piece(text=completion.text, token_ids=[], finish_reason=completion.finish_reason)
    parsed = ReplyParser(prompt).parse(whole)
    assert parsed.finish_reason is not None
    return dataclasses.replace(
        completion,
        text=parsed.text,
        reasoning=parsed.reasoning,
        tool_calls=parsed.tool_calls,
        finish_reason=parsed.finish_reason,
    )


class ReplyParser:
    """Only markers, and the white space around reasoning and calls, are dropped."""

    def __init__(self, prompt: ChatPrompt) -> None:
        self._cursor, self._found = Cursor(), _Found(prompt)
        self._reader = _read_reply(self._cursor, prompt, self._found)

    def parse(self, piece: Piece) -> Piece:
        """The piece with what its text has made certain. One with a `finish_reason` releases the rest."""
        self._cursor.feed(piece.text, is_last=piece.finish_reason is not None)
        next(self._reader, None)
        return self._found.take(piece)


def _read_reply(cursor: Cursor, prompt: ChatPrompt, found: "_Found") -> Reader[None]:
    thought, forms = prompt.thought, prompt.calls.read if prompt.tools else ()
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in prompt.tools}
    calls, later = CallReader(cursor, parameters, found), [form for form in forms if form.place == "any"]
    leads = [atoms(layout)[0] for layout in (thought.opening, *thought.headers) if thought.repeats]
    triggers = tuple(dict.fromkeys([*(form.trigger for form in later), *leads]))

    yield from read_lead(cursor, thought, prompt.reasoning == "open", found.begin_thought)
    yield from calls.read(forms)
    while trigger := (yield from cursor.until(triggers, found.add_text)):
        if (yield from calls.read(later)):
            continue
        if trigger in leads and (yield from read_lead(cursor, thought, False, found.begin_thought)):
            found.break_text()
            yield from calls.read(forms)
        else:
            found.add_text((yield from cursor.read(len(trigger))))
    found.end_text()


class _Found:
    """What the reader has found since the last piece. White space waits until more text follows it."""

    def __init__(self, prompt: ChatPrompt) -> None:
        self._prompt = prompt
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._fragments: dict[CallPart, list[str]] = {}
        self._calls: list[ToolCall] = []
        self._space = ""
        self._has_text = self._follows_call = self._has_call = self._has_thought = False
        self._call = CallPart(-1, "", "", "")
        self._arguments: list[str] = []
        self._digest = ""

    def take(self, piece: Piece) -> Piece:
        result = Piece(
            text="".join(self._texts),
            reasoning="".join(self._thoughts),
            tool_calls=self._calls,
            call_parts=[call._replace(arguments="".join(texts)) for call, texts in self._fragments.items()],
            token_ids=piece.token_ids,
            logprobs=piece.logprobs,
            finish_reason="tool_calls" if piece.finish_reason == "stop" and self._has_call else piece.finish_reason,
        )
        self._texts, self._thoughts, self._fragments, self._calls = [], [], {}, []
        return result

    def begin_thought(self) -> Emit:
        is_fresh = self._has_thought or not (self._prompt.continues and self._prompt.reasoning == "open")
        space = "\n" * self._has_thought

        def add(text: str) -> None:
            nonlocal is_fresh, space
            text = text.lstrip() if is_fresh else text
            if certain := text.rstrip():
                self._thoughts.append(space + certain)
                is_fresh, space, self._has_thought = False, "", True
            space += text[len(certain) :]

        return add

    def add_text(self, text: str) -> None:
        if self._follows_call and not self._has_text:
            text = text.lstrip()
        if certain := text.rstrip() if self._prompt.tools else text:
            self._texts.append(self._space + certain)
            self._space, self._has_text, self._follows_call = "", True, False
        self._space += text[len(certain) :]

    def break_text(self) -> None:
        if self._has_text:
            self._space, self._follows_call = self._space or "\n", True

    def end_text(self) -> None:
        if not self._follows_call:
            self._texts.append(self._space)

    def begin_call(self, name: str) -> None:
        # The same reply gets the same ids, streamed or whole, and no two calls of a conversation share one.
        self._digest = hashlib.sha256(repr((self._digest or self._prompt.token_ids, name)).encode()).hexdigest()
        call_id = self._prompt.calls.ids.new.format(digest=self._digest)
        self._call, self._arguments = CallPart(self._call.index + 1, call_id, name, ""), []

    def add_arguments(self, text: str) -> None:
        if text:
            self._fragments.setdefault(self._call, []).append(text)
            self._arguments.append(text)

    def end_call(self) -> None:
        name, arguments = self._call.name, "".join(self._arguments)
        self._calls.append(ToolCall(id=self._call.id, type="function", function={"name": name, "arguments": arguments}))
        self._space, self._follows_call, self._has_call = "", True, True
