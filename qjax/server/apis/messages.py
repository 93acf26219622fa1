"""Reads a request of Anthropic's Messages API."""

from collections.abc import Mapping
from typing import Any

from qjax import checks
from qjax.server import fields
from qjax.server.apis.conversation import Conversation, entries, function_tool, is_hosted, texts_of, type_or_self
from qjax.server.apis.messages_answer import send_message
from qjax.server.fields import Ignore
from qjax.server.generation import Write
from qjax.server.parameters import ANY_CHAT, Parameters, read_parameters

_OWN = {"messages", "system", "tools", "tool_choice", "max_tokens", "stop_sequences", "thinking", "output_config"}
_OWN |= {"output_format"}
_TEXT = {"text": "text", "tool_reference": "tool_name"}
# Claude Code's first system block is for Anthropic's API, which takes it out. It varies, so it would end prefix reuse.
_ATTRIBUTION = "x-anthropic-billing-header:"
# The client runs these, but only Anthropic's models know their parameters.
_BUILT_IN = ("bash", "text_editor", "computer", "memory", "browser")


def read(body: Mapping[str, Any], ignore: Ignore) -> tuple[Parameters, Write]:
    given = fields.take(body, ANY_CHAT | _OWN, ignore)
    messages = _read_messages(given.get("system", []), given.get("messages"))
    output = fields.take(given.get("output_config", {}), ("effort", "format"), ignore, "output_config")
    is_prefilled = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    chat = {
        "messages": messages,
        "continue_final_message": is_prefilled,
        "tools": _read_tools(given.get("tools", []), ignore),
        **_read_tool_choice(given.get("tool_choice", {"type": "auto"})),
        "max_tokens": given.get("max_tokens"),
        "stop": given.get("stop_sequences"),
        "reasoning_effort": _read_effort(given.get("thinking"), output.get("effort")),
        "response_format": _read_format(output.get("format", given.get("output_format"))),
    }
    shared = {name: given[name] for name in ANY_CHAT & given.keys()}
    return read_parameters(chat | shared, ignore, may_fold=True), send_message


def _read_messages(system: Any, messages: Any) -> list[dict[str, Any]]:
    chat = Conversation()
    texts = texts_of("system", system, _TEXT)
    if texts and isinstance(system, list) and texts[0].startswith(_ATTRIBUTION) and "\n" not in texts[0].strip():
        del texts[0]
    if any(texts):
        chat.say("system", texts)
    for place, message in entries("messages", messages):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": str(text)}:
                chat.say(role, [text], joins=True)
            case {"role": "user" | "assistant" | "system" as role, "content": content}:
                for name, block in entries(f"{place}.content", content):
                    _read_block(chat, role, name, block)
            case _:
                raise checks.refusal(place, "an object with content, and the role user, assistant or system", message)
    return chat.finished()


def _read_block(chat: Conversation, role: str, name: str, block: Any) -> None:
    match role, block:
        case _, {"type": "text", "text": str(text)}:
            chat.say(role, [text], joins=True)
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            chat.think([text])
        case "assistant", {"type": "redacted_thinking"}:
            pass  # Only the model that wrote it can read it.
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(tool), "input": dict(arguments)}:
            chat.call(call_id, tool, arguments)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            texts = texts_of(f"{name}.content", block.get("content") or "", _TEXT)
            # Templates have no place for the flag.
            chat.answer_call(call_id, ["Error:", *texts] if block.get("is_error") else texts)
        case _:
            kinds = {"user": "text or tool_result", "assistant": "text, thinking or tool_use"}.get(role, "text")
            raise checks.refusal(name, f"a whole block of {kinds}. The model reads only text", type_or_self(block))


def _read_tools(tools: Any, ignore: Ignore) -> list[dict[str, Any]]:
    functions = []
    for place, tool in entries("tools", tools):
        match tool:
            case {"name": str(name), "input_schema": schema} if tool.get("type") in (None, "custom"):
                functions.append(function_tool(name, tool.get("description"), schema, tool.get("strict")))
            case {"type": str(kind)} if is_hosted(tool, ("custom", *_BUILT_IN)):
                ignore(f"tools of type {kind}")
            case _:
                raise checks.refusal(place, "a tool with a name and an input_schema", type_or_self(tool))
    return functions


def _read_tool_choice(choice: Any) -> dict[str, Any]:
    chosen: Any
    match choice:
        case {"type": "auto" | "any" | "none" as kind}:
            chosen = "required" if kind == "any" else kind
        case {"type": "tool", "name": name}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise checks.refusal("tool_choice", "an object of type auto, any or none, or tool with a name", choice)
    is_single = checks.flag("disable_parallel_tool_use", choice.get("disable_parallel_tool_use") or False)
    return {"tool_choice": chosen, "parallel_tool_calls": not is_single}


def _read_effort(thinking: Any, effort: Any) -> Any:
    match thinking:
        case {"type": "disabled"}:
            return "none"
        case {"type": "enabled"}:
            return effort or "high"  # which is Anthropic's default
        case None | {"type": "adaptive" | "between_tools"}:
            return effort
    raise checks.refusal("thinking", "an object of type enabled, adaptive or disabled", thinking)


def _read_format(form: Any) -> Any:
    match form:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise checks.refusal("output_config.format", "an object of type json_schema, with a schema", form)
