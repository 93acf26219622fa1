"""Checks that all that a chat holds reaches its prompt.

A template may trim, escape or reorder text, so the prompt is not searched for the text itself. The chat is rendered
again with a number attached to each of its parts, and every number must come out.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qjax.text.conventions import Thought

Message = Mapping[str, Any]


def refuse_what_is_lost(
    render: Callable[..., str],
    messages: Sequence[Message],
    arguments: Mapping[str, Any],
    thought: Thought,
    *,
    continues: bool,
) -> None:
    """`render(messages, **arguments)` runs the template. Only old reasoning may be left out."""
    tags = _Tags()
    tagged = [tags.on_message(message, index, thought) for index, message in enumerate(messages)]
    if continues and (fields := [key for key in ("reasoning", "reasoning_content") if tagged[-1].get(key)]):
        ending = tags.new("The last message's reasoning")
        tagged[-1] |= {key: f"{tagged[-1][key]}{ending}" for key in fields}
    arguments = dict(arguments)
    for name, tag in (("tools", tags.on_tool), ("documents", tags.on_document)):
        if arguments.get(name):
            arguments[name] = list(map(tag, arguments[name]))

    lost = tags.missing_from(render(tagged, **arguments))
    if lost and all(number in tags.beside_calls for number in lost):
        # Some templates take what goes with a call for reasoning, and show it only until the next answer.
        early = render(tagged[: tags.beside_calls[lost[0]] + 1], **arguments | {"continue_final_message": False})
        if lost[0] not in tags.missing_from(early):
            return
    if lost:
        name = tags.names[next((number for number in lost if number not in tags.beside_calls), lost[0])]
        raise ValueError(f"{name} would not reach the model: the chat template leaves that out.")


class _Tags:
    """Digits pass unchanged through filters such as `tojson` and `upper`."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.beside_calls: dict[int, int] = {}  # the message of each tag on text that goes with calls
        self._secret = f"{secrets.randbelow(10**12):012}"

    def new(self, name: str) -> str:
        self.names.append(name)
        return f"{self._secret}{len(self.names) - 1:08}"

    def missing_from(self, text: str) -> list[int]:
        found = set(map(int, re.findall(rf"{self._secret}([0-9]{{8}})", text)))
        return [number for number in range(len(self.names)) if number not in found]

    def on_message(self, message: Message, index: int, thought: Thought) -> dict[str, Any]:
        result, name, content = dict(message), f"messages[{index}]", message["content"]
        if message["role"] != "assistant":
            name += f", whose role is {message['role']!r},"
            if content.strip():
                result["content"] = f"{self.new(name)}{content}{self.new(name)}"
            return result
        # Reasoning comes first, so only the end is tagged.
        answer = content.rpartition(thought.closing)[2].strip()
        if answer and not answer.startswith(thought.opening):
            if "tool_calls" in message:
                self.beside_calls[len(self.names)] = index
            result["content"] += self.new(f"{name}.content" + ", beside its calls," * ("tool_calls" in message))
        if "tool_calls" in message:
            result["tool_calls"] = [self._on_call(call, f"{name}.tool_calls") for call in message["tool_calls"]]
        return result

    def on_tool(self, tool: Message) -> Message:
        return {**tool, "function": {**tool["function"], "name": tool["function"]["name"] + self.new("tools")}}

    def on_document(self, document: Message) -> Message:
        tag = self.new("documents")
        return {key: value + tag if isinstance(value, str) else value for key, value in document.items()}

    def _on_call(self, call: Message, name: str) -> Message:
        function, tag = call["function"], self.new(name)
        return {**call, "function": {**function, "arguments": {**function["arguments"], tag: tag}}}
