"""Checks messages and tools in OpenAI's shape, and gives them the shape that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from qjax import checks

Tool = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(messages: Any, template: str) -> list[dict[str, Any]]:
    if not (checks.is_list(messages) and messages):
        raise checks.refusal("messages", "a non-empty list of dicts with 'role' and 'content'", messages)
    return [_read_message(message, f"messages[{index}]", template) for index, message in enumerate(messages)]


def read_tools(tools: Any) -> list[Tool]:
    if tools is None:
        return []
    if not checks.is_list(tools):
        raise checks.refusal("tools", "a list", tools)
    names = set()
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        if not isinstance(function.get("parameters"), Mapping | None):
            raise checks.refusal(f"tools[{index}].function.parameters", "a JSON schema", function["parameters"])
        if function["name"] in names:
            raise ValueError(f"tools has two functions named {function['name']!r}.")
        names.add(function["name"])
    return list(tools)


def _read_message(message: Any, name: str, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise checks.refusal(name, "a dict with 'role' and 'content'", message)
    # Templates ask whether a key is present, and clients send null or [] for what is not.
    result = {key: value for key, value in message.items() if value is not None and value != []}
    role = result["role"] = _read_role(result.get("role"), f"{name}.role", template)
    if "function_call" in result:
        raise ValueError(f"{name}.function_call is not supported. Use tool_calls.")
    if "tool_calls" in result:
        calls = result["tool_calls"]
        if role != "assistant" or not checks.is_list(calls):
            raise checks.refusal(f"{name}.tool_calls", "a list, in an assistant's message", calls)
        result["tool_calls"] = [_read_call(call, f"{name}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if "reasoning" in result:
        result.setdefault("reasoning_content", result["reasoning"])
    content = message.get("content")
    result["content"] = "" if content is None and role == "assistant" else _read_content(content, f"{name}.content")
    return result


def _read_role(role: object, name: str, template: str) -> str:
    # Templates build control tokens from roles, so a role cannot be free text.
    if isinstance(role, str) and role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template):
        return role
    if role not in _ROLES:
        raise checks.refusal(name, f"one of {', '.join(_ROLES)}, or a role that the chat template names", role)
    return "system" if role == "developer" else str(role)


def _read_content(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not checks.is_list(content):
        raise checks.refusal(name, "text or a list of text parts", content)
    for index, part in enumerate(content):
        if isinstance(part, Mapping) and part.get("type") != "text":
            raise checks.refusal(f"{name}[{index}].type", "'text', since the model reads only text", part.get("type"))
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise checks.refusal(f"{name}[{index}]", "{'type': 'text', 'text': ...}", part)
    return "\n".join(part["text"] for part in content)


def _read_call(call: Any, name: str) -> dict[str, Any]:
    function = _function_of(call, name)
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        # Templates apply `tojson`, which would quote a string again.
        try:
            arguments = json.loads(given, strict=False) if given.strip() not in ("", "null") else {}
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, Mapping):  # A client sends back what was streamed of a call that was cut off.
            arguments = {"malformed_arguments": given}
    if not isinstance(arguments, Mapping):
        raise checks.refusal(f"{name}.function.arguments", "a dict or the text of a JSON object", given)
    # Some templates write the function as it is, and clients reorder its keys or add their own.
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function_of(value: Any, name: str) -> Mapping[str, Any]:
    if isinstance(value, Mapping) and value.get("type", "function") == "function":
        function = value.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]:
            return function
    raise checks.refusal(name, "{'type': 'function', 'function': {'name': ..., ...}}", value)
