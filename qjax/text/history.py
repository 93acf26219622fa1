"""Gives a chat's reasoning, calls and tools the shape in which a template writes them all."""

import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from qjax.text.conventions import Calls, Ids, Thought
from qjax.text.detection import Habits, Render
from qjax.text.messages import Tool

Message = dict[str, Any]


def write_chat(render: Render, thought: Thought, habits: Habits, messages: Sequence[Message], **arguments: Any) -> str:
    """What `render` writes for the chat. It is changed only where the template would fail or leave something out."""
    chat = [_with_thought(message, thought) for message in messages]
    if (calls := habits.calls) is None:
        return render(chat, **arguments)
    if tools := arguments.get("tools"):
        if not habits.takes_bare_tools:
            arguments["tools"] = list(map(_completed, tools))
        if calls.leaves_out_tools and not habits.writes_tools:
            chat = _with_tools_listed(chat, tools, calls)
    users = [message for message in chat if message["role"] == "user"]
    if habits.drops_system and users and chat[0]["role"] == "system" and chat[-1]["role"] != "user":
        users[-1]["content"] = f"{chat.pop(0)['content']}\n\n{users[-1]['content']}"
    if calls.ids.pattern:
        chat = list(_with_ids(chat, calls.ids))
    if not habits.writes_several:
        chat = list(_one_call_a_turn(chat))

    # Text that the template would drop or misplace is put before its call afterwards, where a number shows.
    secret, texts = f"{secrets.randbelow(10**20):020}", list[str]()
    for turn, message in enumerate(message for message in chat if "tool_calls" in message):
        functions = [dict(call["function"]) for call in message["tool_calls"]]
        if message["content"].strip() and turn >= habits.turns_with_text and not thought.headers:
            functions[0]["name"] = f"{secret}{len(texts):08}{functions[0]['name']}"
            texts.append(message["content"])
            message["content"] = ""
        for function in functions if habits.wants_text else ():
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        pairs = zip(message["tool_calls"], functions, strict=True)
        message["tool_calls"] = [{**call, "function": function} for call, function in pairs]
    parts = re.split(rf"{secret}([0-9]{{8}})", render(chat, **arguments))
    # DeepSeek's template opens only a chat's first calls.
    leads = [lead for lead in (habits.lead, habits.lead.removeprefix(calls.forms[0].opening)) if lead]
    for index in range(1, len(parts), 2):
        number, before, parts[index] = int(parts[index]), parts[index - 1], ""
        if texts[number] and (lead := next(filter(before.endswith, leads), None)):
            parts[index - 1] = before.removesuffix(lead) + texts[number] + "\n" + habits.lead
            texts[number] = ""
    return "".join(parts)


def _with_thought(message: Message, thought: Thought) -> Message:
    reasoning = message.get("reasoning_content")
    if message["role"] != "assistant" or not (isinstance(reasoning, str) and reasoning):
        return dict(message)
    if thought.field == "content":
        return message | {"content": thought.opening + reasoning + thought.closing + message["content"]}
    if thought.headers and "tool_calls" in message and message["content"]:  # It takes that text for the reasoning.
        others = {key: value for key, value in message.items() if key not in ("reasoning", "reasoning_content")}
        return others | {"content": f"{reasoning}\n\n{message['content']}"}
    return {thought.field: reasoning} | message


def _completed(tool: Tool) -> Tool:
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**tool, "function": function}


def _with_tools_listed(chat: list[Message], tools: Sequence[Tool], calls: Calls) -> list[Message]:
    sections = ["## Tools\nYou can call these tools:"]
    for function in (_completed(tool)["function"] for tool in tools):
        parameters = json.dumps(function["parameters"], ensure_ascii=False)
        sections.append(f"### {function['name']}\nDescription: {function['description']}\n\nParameters: {parameters}")
    example = calls.forms[0].written("tool_name", "", "parameter", '"value"')
    sections.append(f"Write a call exactly like this:\n{example}")
    system = chat.pop(0) if chat[0]["role"] == "system" else {"role": "system", "content": ""}
    return [system | {"content": "\n\n".join(filter(None, [system["content"], *sections]))}, *chat]


def _with_ids(chat: list[Message], ids: Ids) -> Iterator[Message]:
    """A result with no id answers the earliest call of its turn that has no answer."""
    count, waiting = itertools.count(), dict[str, list[str]]()

    def adapted(given: object, name: str) -> str:
        index = next(count)
        if isinstance(given, str) and re.fullmatch(ids.pattern or "", given):
            return given
        digest = hashlib.sha256(ascii((given, index)).encode()).hexdigest()
        return ids.adapted.format(digest=digest, name=name, index=index)

    for message in chat:
        if "tool_calls" in message:
            given, waiting = message["tool_calls"], {}
            message["tool_calls"] = [call | {"id": adapted(call.get("id"), call["function"]["name"])} for call in given]
            for call, renamed in zip(given, message["tool_calls"], strict=True):
                waiting.setdefault(str(call.get("id")), []).append(renamed["id"])
        elif message["role"] == "tool":
            key = str(message.get("tool_call_id", next(iter(waiting), None)))
            message["tool_call_id"] = waiting[key].pop(0) if key in waiting else adapted(key, message.get("name", ""))
            if not waiting.get(key):
                waiting.pop(key, None)
        yield message


def _one_call_a_turn(chat: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result, since such templates tell whose it is by its place."""
    runs = [list(run) for _, run in itertools.groupby(chat, key=lambda each: each["role"] == "tool" or id(each))]
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        if not run or len(calls := run[0].get("tool_calls", ())) < 2:
            yield from run
            continue
        answers: list[list[Message]] = [[] for _ in calls]
        if following and following[0]["role"] == "tool":
            places = {str(call.get("id")): index for index, call in enumerate(calls)}
            for index, result in enumerate(following):
                own = places.get(str(result.get("tool_call_id"))) if len(places) == len(calls) else None
                answers[min(index, len(calls) - 1) if own is None else own].append(result)
            following.clear()
        for index, (call, results) in enumerate(zip(calls, answers, strict=True)):
            yield ({"role": "assistant", "content": ""} if index else run[0]) | {"tool_calls": [call]}
            yield from results
