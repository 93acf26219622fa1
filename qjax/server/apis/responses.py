"""Reads a request of OpenAI's Responses API. Nothing is stored, so each brings its whole conversation."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from qjax import checks
from qjax.server import fields, limits
from qjax.server.apis.conversation import Conversation, entries, function_tool, is_hosted, texts_of, type_or_self
from qjax.server.apis.responses_answer import Callee, send_response
from qjax.server.fields import Ignore
from qjax.server.generation import Write
from qjax.server.parameters import ANY_CHAT, Parameters, read_parameters

_OWN = {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning"}
_OWN |= {"text", "include", "stream_options", "stop"}
_TEXT = {"refusal": "refusal"} | dict.fromkeys(
    ("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text"
)
# The client runs these, but only OpenAI's models know their parameters.
_BUILT_IN = ("local_shell", "shell", "apply_patch", "computer")
# What a response repeats of its request, and the defaults.
_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "text": {"format": {"type": "text"}}},
}


def read(body: Mapping[str, Any], ignore: Ignore) -> tuple[Parameters, Write]:
    given, tools = fields.take(body, ANY_CHAT | _OWN, ignore), _Tools(ignore)
    if "message.output_text.logprobs" in (each for _, each in entries("include", given.get("include", []))):
        raise fields.unsupported("include", " For log-probabilities, use /v1/chat/completions.")
    tools.add("tools", given.get("tools", []))
    chat = {
        "messages": _read_input(given.get("instructions", ""), given.get("input"), tools),
        "tools": tools.functions,
        "tool_choice": _read_tool_choice(given.get("tool_choice", "auto")),
        "max_tokens": checks.optional_integer("max_output_tokens", given.get("max_output_tokens"), minimum=1),
        "reasoning_effort": fields.take(given.get("reasoning", {}), ["effort"], ignore, "reasoning").get("effort"),
        "response_format": _read_format(fields.take(given.get("text", {}), ["format"], ignore, "text").get("format")),
    }
    shared = {name: given[name] for name in {*ANY_CHAT, "parallel_tool_calls", "stop"} & given.keys()}
    parameters = read_parameters(chat | shared, ignore, may_fold=True)
    # As text, it takes little memory, and cannot fail once the answer has begun.
    echo = {name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()}
    return parameters, functools.partial(send_response, json.dumps(echo, separators=(",", ":")), tools.callees)


class _Tools:
    """A template knows only functions. A namespace becomes a prefix, and a custom tool a function of one string."""

    def __init__(self, ignore: Ignore) -> None:
        self.functions: list[dict[str, Any]] = []
        self.callees: dict[str, Callee] = {}
        self._ignore = ignore

    def add(self, name: str, tools: Any, namespace: str | None = None) -> None:
        for place, tool in entries(name, tools):
            match tool:
                case {"type": "function", "name": str(own)}:
                    self._add(Callee(own, namespace), tool, tool.get("parameters"))
                case {"type": "custom", "name": str(own)}:
                    self._add(Callee(own, namespace, is_custom=True), tool, _one_string(tool.get("format")))
                case {"type": "namespace", "name": str(own), "tools": members} if namespace is None:
                    if len(own) > limits.MAX_NAME_LENGTH:  # Each of its tools repeats it.
                        raise checks.refusal(f"{place}.name", f"at most {limits.MAX_NAME_LENGTH} characters", own)
                    self.add(f"{place}.tools", members, own)
                case {"type": str(kind)} if is_hosted(tool, ("function", "custom", "namespace", *_BUILT_IN)):
                    self._ignore(f"tools of type {kind}")
                case _:
                    raise checks.refusal(place, "a function, custom tool or namespace with a name", type_or_self(tool))

    def _add(self, callee: Callee, tool: Mapping[str, Any], parameters: Any) -> None:
        name = _full_name(callee.name, callee.namespace)
        self.functions.append(function_tool(name, tool.get("description"), parameters, tool.get("strict")))
        self.callees[name] = callee


def _full_name(name: str, namespace: Any) -> str:
    return f"{namespace.rstrip('_')}__{name}" if isinstance(namespace, str) and namespace else name


def _one_string(form: Any) -> dict[str, Any]:
    text = {"type": "string"}
    match form:
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            text["description"] = f"Text that follows this {syntax} grammar:\n{definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def _read_input(instructions: Any, items: Any, tools: _Tools) -> list[dict[str, Any]]:
    chat = Conversation()
    if instructions:
        chat.say("system", texts_of("instructions", instructions, _TEXT))
    for name, item in entries("input", [{"role": "user", "content": items}] if isinstance(items, str) else items):
        match item:
            case {"type": "reasoning"}:  # Only the model that wrote an `encrypted_content` can read it.
                chat.think(texts_of(f"{name}.content", item.get("content") or item.get("summary") or [], _TEXT))
            case {"type": "function_call", "call_id": str(call_id), "name": str(own), "arguments": str(arguments)}:
                chat.call(call_id, _full_name(own, item.get("namespace")), arguments)
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(own), "input": str(text)}:
                chat.call(call_id, _full_name(own, item.get("namespace")), {"input": text})
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(call_id),
                "output": output,
            }:
                chat.answer_call(call_id, texts_of(f"{name}.output", output, _TEXT))
            case {"type": "additional_tools", "tools": more}:
                tools.add(f"{name}.tools", more)
            case {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
                chat.say(role, texts_of(f"{name}.content", content, _TEXT))
            case _:
                expected = "a whole message, reasoning, call or output of a call. This server stores no items"
                raise checks.refusal(name, expected, type_or_self(item))
    if not chat.messages:
        raise checks.refusal("input", "text, or a list with a message in it", items)
    return chat.finished()


def _read_tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": _full_name(name, choice.get("namespace"))}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_read_tool_choice, tools)]}}
    return choice


def _read_format(form: Any) -> Any:
    match form:
        case {"type": "json_schema", "schema": dict()}:
            return {"type": "json_schema", "json_schema": form}
        case None | {"type": "text" | "json_object"}:
            return form
    raise checks.refusal("text.format", "an object of type text or json_object, or json_schema with a schema", form)
