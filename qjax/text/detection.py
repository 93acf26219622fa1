"""Learns a template's conventions by having it write small chats."""

import functools
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qjax.text.conventions import CALLS, THOUGHTS, Calls, Thought, atoms
from qjax.text.outputs import Piece
from qjax.text.prompts import ChatPrompt
from qjax.text.reply import ReplyParser

# Runs the template as `apply_chat_template` does, and raises a ValueError where that fails.
Render = Callable[..., str]

_TOLD, _ASKED, _SAID, _FOUND = "ProbeTold", "ProbeAsked", "ProbeSaid", "ProbeFound"
_NAME, _KEY = "probe_tool", "probe_key"
_USER = {"role": "user", "content": _ASKED}
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "integer", "description": "A"}}, "required": [_KEY]}
_BARE_TOOL = {"type": "function", "function": {"name": _NAME}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A", "parameters": _PARAMETERS}}


class Habits(NamedTuple):
    """How a template writes calls, and what it needs to write all of a history.

    Attributes:
        calls: None if the convention is unknown.
        lead: What it writes before the name of a message's first call.
        wants_text: Whether a call's arguments must be text, and not a dict.
        turns_with_text: Of a chat's messages with calls, in how many it writes their text before the results.
        drops_system: Whether it writes the system message only into a user's message that ends the chat.
    """

    calls: Calls | None = None
    lead: str = ""
    wants_text: bool = False
    writes_several: bool = True
    turns_with_text: int = sys.maxsize
    writes_tools: bool = True
    takes_bare_tools: bool = True
    drops_system: bool = False


def detect_thought(render: Render, template: str) -> Thought | None:
    """Many templates never write a thought, but look for its markers to drop old ones."""
    said = {"role": "assistant", "content": _SAID, "reasoning_content": "A", "thinking": "A"}
    for text in (_tried(render, [_USER, said]), template):
        for thought in THOUGHTS.values():
            if thought.opening in text or (thought.closing in text and not thought.headers):
                return thought
    return None


def detect_habits(render: Render) -> Habits:
    offer = _tried(render, [_USER], tools=[_TOOL], add_generation_prompt=True)
    answer = _tried(render, [_USER, {"role": "assistant", "content": _SAID}], tools=[_TOOL])

    def turn(ids: tuple[str, ...], wants_text: bool) -> dict[str, Any]:
        arguments = [{_KEY: 7 + index} for index in range(len(ids))]
        functions = [{"name": _NAME, "arguments": json.dumps(each) if wants_text else each} for each in arguments]
        calls = [{"id": i, "type": "function", "function": each} for i, each in zip(ids, functions, strict=True)]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    @functools.cache
    def write(ids: tuple[str, ...], wants_text: bool) -> str:
        return _tried(render, [_USER, turn(ids, wants_text)], tools=[_TOOL])

    habits = Habits(writes_tools=_NAME in offer)
    habits = habits._replace(takes_bare_tools=bool(_tried(render, [_USER], tools=[_BARE_TOOL])) or not offer)
    writes_names = False
    for wants_text in (False, True):
        fitting = []
        for calls in CALLS.values():
            ids = tuple(_id_for(calls, index) for index in range(2))
            text = write(ids[:1], wants_text)
            reply = _reply_in(text, offer, answer)
            writes_names |= _NAME in reply
            form = calls.forms[0]
            if form.trigger in text and _reads_back(reply, calls):
                is_exact = form.written(_NAME, ids[0], _KEY, "7").removesuffix(form.closing) in reply
                start = min(reply.index(each.trigger) for each in calls.read if each.trigger in reply)
                fitting.append((is_exact, calls, ids, reply[start:].partition(_NAME)[0]))
        if fitting:
            _, calls, ids, lead = max(fitting, key=lambda each: each[0])
            called = [turn(ids[:1], wants_text), {"role": "tool", "tool_call_id": ids[0], "content": _FOUND}]
            return habits._replace(
                calls=calls,
                lead=lead,
                wants_text=wants_text,
                writes_several=_reply_in(write(ids, wants_text), offer, answer).count(_KEY) > 1,
                turns_with_text=_turns_with_text(render, *called),
                drops_system=_drops_system(render, *called),
            )
    if writes_names:
        return habits
    # It writes no calls, so what it asks of the model is all that there is to go by.
    asked = [calls for calls in CALLS.values() if calls.forms[0].markers and calls.forms[0].markers[0] in offer]
    best = max(asked, key=lambda calls: sum(marker in offer for marker in calls.forms[0].markers), default=None)
    return habits._replace(calls=best)


def _turns_with_text(render: Render, call: dict[str, Any], result: dict[str, Any]) -> int:
    for count, earlier in enumerate(([], [call, result])):
        text = _tried(render, [_USER, *earlier, call | {"content": _SAID}, result], tools=[_TOOL])
        if _FOUND not in text.partition(_SAID)[2] or text.rpartition(_ASKED)[2].count(_KEY) <= count:
            return count
    return sys.maxsize


def _drops_system(render: Render, call: dict[str, Any], result: dict[str, Any]) -> bool:
    asked = [{"role": "system", "content": _TOLD}, _USER]
    before, after = (_tried(render, chat, tools=[_TOOL]) for chat in (asked, [*asked, call, result]))
    return _TOLD in before and _FOUND in after and _TOLD not in after


def _tried(render: Render, messages: Sequence[Any], **arguments: Any) -> str:
    try:
        return render(messages, **arguments)
    except ValueError:
        return ""


def _id_for(calls: Calls, index: int) -> str:
    return (calls.ids.adapted or "{digest}").format(digest=f"probe000{index}", name=_NAME, index=index)


def _reply_in(text: str, offer: str, answer: str) -> str:
    """The last message of `text`, without what the prompt has before a reply and an answer has after it."""

    def without_start(parts: Sequence[str], start: Sequence[str]) -> Sequence[str]:
        return parts[sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(parts, start))) :]  # noqa: B905

    parts = without_start(atoms(text.rpartition(_ASKED)[2]), atoms(offer.rpartition(_ASKED)[2]))
    return "".join(without_start(parts[::-1], atoms(answer.rpartition(_SAID)[2])[::-1])[::-1])


def _reads_back(reply: str, calls: Calls) -> bool:
    for thought in THOUGHTS.values():
        if not thought.headers and thought.closing in reply:
            reply = reply.partition(thought.closing)[2]
    parser = ReplyParser(ChatPrompt(token_ids=[], tools=[_TOOL], calls=calls, thought=THOUGHTS["harmony"]))
    found = parser.parse(Piece(text=reply, token_ids=[], finish_reason="stop")).tool_calls
    return [call["function"] for call in found] == [{"name": _NAME, "arguments": json.dumps({_KEY: 7})}]
