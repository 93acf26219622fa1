"""Splits a model's reply into reasoning, answer and tool calls, with the same result however its text arrives."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

from qjax.text.calls import Call, ends_inside_string, read_builtin_call, read_json_calls
from qjax.text.markers import CALL_CLOSE, CALL_OPEN, PYTHON_TAG, THINK_CLOSE, THINK_OPEN
from qjax.text.outputs import CallPart, Completion, Piece, ToolCall
from qjax.text.template import ChatPrompt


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
    """A state machine over the text that is not yet sorted. Each state returns whether another can go on at once.

    Only markers, and the white space around reasoning and calls, are dropped.
    """

    def __init__(self, prompt: ChatPrompt) -> None:
        self._prompt = prompt
        self._tool_names = {tool["function"]["name"] for tool in prompt.tools}
        # A bound method here would make a cycle, which keeps a finished reply in memory.
        self._state: Callable[[ReplyParser], bool] = ReplyParser._start
        self._unsorted = ""
        self._ended = False
        self._space = ""  # white space of the answer, which is dropped if a call is next to it
        self._has_text = self._follows_call = self._follows_reasoning = False
        self._has_reasoning = prompt.continues and prompt.reasoning == "open"
        self._num_calls = 0
        self._text = self._reasoning = ""
        self._calls: list[ToolCall] = []

    def parse(self, piece: Piece) -> Piece:
        """The piece with what its text has made certain. One with a `finish_reason` releases the rest."""
        self._unsorted += piece.text
        self._ended = piece.finish_reason is not None
        self._text, self._reasoning, self._calls = "", "", []
        while self._state(self):
            pass
        if self._ended and not self._follows_call:
            self._text += self._space
        return Piece(
            text=self._text,
            reasoning=self._reasoning,
            tool_calls=self._calls,
            call_parts=[
                CallPart(index, call["id"], **call["function"])
                for index, call in enumerate(self._calls, self._num_calls - len(self._calls))
            ],
            token_ids=piece.token_ids,
            logprobs=piece.logprobs,
            finish_reason="tool_calls" if piece.finish_reason == "stop" and self._num_calls else piece.finish_reason,
        )

    def _start(self) -> bool:
        text = self._unsorted.lstrip()
        if text.startswith(THINK_OPEN):
            self._unsorted, self._state = text.removeprefix(THINK_OPEN), ReplyParser._in_reasoning
        elif THINK_OPEN.startswith(text) and not self._ended:
            return False
        else:
            self._state = ReplyParser._in_reasoning if self._prompt.reasoning == "open" else ReplyParser._before_answer
        return True

    def _in_reasoning(self) -> bool:
        text = self._unsorted if self._has_reasoning else self._unsorted.lstrip()
        thought, closed, rest = text.partition(THINK_CLOSE)
        certain = (thought if closed else thought[: self._certain_length(thought, [THINK_CLOSE])]).rstrip()
        self._reasoning += certain
        self._has_reasoning |= bool(certain)
        self._unsorted = rest if closed else text[len(certain) :]
        if closed:
            self._state, self._follows_reasoning = ReplyParser._before_answer, True
        return bool(closed)

    def _before_answer(self) -> bool:
        text = self._unsorted.lstrip()
        if not (text or self._ended):
            return False
        if self._follows_reasoning:
            self._unsorted = text
        if self._tool_names and text.startswith("{"):
            # Llama 3's calls have no marker, so only the whole reply tells one from an answer in JSON.
            if not self._ended:
                return False
            calls = read_json_calls(text, needs_arguments=True)
            if calls and all(call.name in self._tool_names for call in calls):
                self._take_calls(calls, len(self._unsorted))
        self._state = ReplyParser._in_answer
        return True

    def _in_answer(self) -> bool:
        openers = [CALL_OPEN, PYTHON_TAG] if self._tool_names else []
        found = [(index, opener) for opener in openers if (index := self._unsorted.find(opener)) >= 0]
        if not found:
            self._take_text(self._certain_length(self._unsorted, openers))
            return False
        index, opener = min(found)
        self._take_text(index)
        self._state = ReplyParser._in_tags if opener == CALL_OPEN else ReplyParser._after_python_tag
        return True

    def _in_tags(self) -> bool:
        text, start = self._unsorted, len(CALL_OPEN)
        end = text.find(CALL_CLOSE)
        while end >= 0 and ends_inside_string(text[start:end]):  # an argument may quote the closing tag
            end = text.find(CALL_CLOSE, end + 1)
        if end < 0 and not self._ended:
            return False
        if calls := read_json_calls(text[start:] if end < 0 else text[start:end]):
            self._take_calls(calls, len(text) if end < 0 else end + len(CALL_CLOSE))
        else:
            self._take_text(start)
        self._state = ReplyParser._in_answer
        return True

    def _after_python_tag(self) -> bool:
        if not self._ended:
            return False
        text = self._unsorted.removeprefix(PYTHON_TAG)
        if calls := read_json_calls(text) or read_builtin_call(text):
            self._take_calls(calls, len(self._unsorted))
        else:
            self._take_text(len(PYTHON_TAG))
        self._state = ReplyParser._in_answer
        return True

    def _certain_length(self, text: str, markers: Sequence[str]) -> int:
        """The length of `text` without an ending that may yet become one of the markers."""
        if not self._ended:
            for marker in markers:
                start = text.rfind(marker[0], -len(marker))
                if start >= 0 and marker.startswith(text[start:]):
                    return start
        return len(text)

    def _take_text(self, length: int) -> None:
        text, self._unsorted = self._space + self._unsorted[:length], self._unsorted[length:]
        if self._follows_call and not self._has_text:
            text = text.lstrip()
        certain = text.rstrip() if self._tool_names else text
        self._space = text[len(certain) :]
        self._text += certain
        if certain:
            self._has_text, self._follows_call = True, False

    def _take_calls(self, calls: list[Call], length: int) -> None:
        self._unsorted, self._space, self._follows_call = self._unsorted[length:], "", True
        for call in calls:
            # The same reply gets the same ids, streamed or whole, and no two calls of a conversation share one.
            digest = hashlib.sha256(repr((self._prompt.token_ids, self._num_calls, call)).encode()).hexdigest()
            self._num_calls += 1
            self._calls.append(
                ToolCall(
                    id=f"call_{digest[:24]}", type="function", function={"name": call.name, "arguments": call.arguments}
                )
            )
