"""Builds a chat in the library's shape from an API's items or blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

from qjax import checks


class Conversation:
    """What an assistant thinks, says and calls in a row is one message."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def say(self, role: str, texts: list[str], *, joins: bool = False) -> None:
        self._message(role, joins=joins or role == "assistant")["content"] += texts

    def think(self, texts: list[str]) -> None:
        if any(texts):
            self._message("assistant").setdefault("reasoning", []).extend(texts)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def answer_call(self, call_id: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def finished(self) -> list[dict[str, Any]]:
        return [
            message | {key: "\n".join(message[key]) for key in ("content", "reasoning") if key in message}
            for message in self.messages
        ]

    def _message(self, role: str, *, joins: bool = True) -> dict[str, Any]:
        if not (joins and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def entries(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Each of a list, with its name for errors."""
    if not isinstance(values, list):
        raise checks.refusal(name, "a list", values)
    return ((f"{name}[{index}]", value) for index, value in enumerate(values))


def texts_of(name: str, content: Any, keys: Mapping[str, str]) -> list[str]:
    """`content` is a string or a list of parts. `keys` says where each type of part that is text has it."""
    if isinstance(content, str):
        return [content]
    texts = []
    for place, part in entries(name, content):
        match part:
            case {"type": str(kind)} if isinstance(part.get(keys.get(kind)), str):
                texts.append(part[keys[kind]])
            case _:
                raise checks.refusal(place, "a part with text, since the model reads only text", type_or_self(part))
    return texts


def type_or_self(value: Any) -> Any:
    """What an error shows of something that it refuses."""
    return value.get("type", value) if isinstance(value, Mapping) else value


def is_hosted(tool: Mapping[str, Any], own_types: tuple[str, ...]) -> bool:
    """Whether only a service could run it. One with a name and a schema is the client's, under a misspelt type."""
    is_function = "name" in tool and ("parameters" in tool or "input_schema" in tool)
    return tool["type"].isidentifier() and not (is_function or tool["type"].startswith(own_types))


def function_tool(name: str, description: Any, parameters: Any, strict: Any) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
