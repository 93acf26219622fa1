"""Writes what a reply may look like in llguidance's dialect of Lark: reasoning, then JSON, text or tool calls."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qjax import checks
from qjax.text import markers
from qjax.text.messages import Tool
from qjax.text.template import ChatPrompt

_ANY = "(?s:.*)"
_GAP = r"/[ \n]{1,2}/?"


class Schema(NamedTuple):
    """`name` is for errors. Of one that is not strict, keywords that cannot be enforced are left out."""

    name: str
    value: Mapping[str, Any]
    is_strict: bool = False


@dataclasses.dataclass(frozen=True)
class ToolChoice:
    """Whether the reply must be a call, the one tool that it may call if not any, and whether it may make several."""

    required: bool = False
    name: str | None = None
    parallel: bool = True


def read_response_format(value: Any) -> Schema | None:
    """The JSON schema that one of OpenAI's forms, or a plain schema, stands for. None is free text."""
    if value is None or value == {"type": "text"}:
        return None
    if not isinstance(value, Mapping):
        raise checks.refusal("response_format", "a JSON schema, or a dict in OpenAI's form", value)
    if value.get("type") == "json_schema":
        wrapper = value.get("json_schema")
        if not (isinstance(wrapper, Mapping) and isinstance(wrapper.get("schema"), Mapping)):
            raise checks.refusal("response_format.json_schema", "a dict with a JSON schema under 'schema'", wrapper)
        return Schema("response_format", wrapper["schema"], bool(wrapper.get("strict")))
    # As a plain schema, a misshapen form would allow any JSON.
    if value.keys() & {"schema", "json_schema"} or (value.get("type") in ("text", "json_object") and len(value) > 1):
        raise checks.refusal("response_format", "a schema itself, or of type 'json_schema' to hold one", value)
    return Schema("response_format", {"type": "object"} if value.get("type") == "json_object" else value)


def schemas_to_enforce(schema: Schema | None, tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    """Each schema that the grammar will hold, under the name of its rule. With none, the reply needs no grammar."""
    is_strict = any(tool["function"].get("strict") for tool in tools)
    if schema is None and not (choice.required or is_strict or (tools and not choice.parallel)):
        return {}
    schemas = {} if schema is None else {"answer": schema}
    for index, function in enumerate(_callable(tools, choice)):
        parameters = {**(function.get("parameters") or {"additionalProperties": False}), "type": "object"}
        name = f"The parameters of {function['name']!r}"
        schemas[f"arguments_{index}"] = Schema(name, parameters, bool(function.get("strict")))
    return schemas


def write_grammar(
    json_rules: Mapping[str, str], chat: ChatPrompt | None, choice: ToolChoice, whole: Mapping[str, int]
) -> str:
    """`whole` has the ids of the markers that llguidance treats as tokens and not as text."""
    is_free = "answer" not in json_rules
    rules = {"start": "answer"} if chat is None else _reply_rules(chat, choice, whole, is_free=is_free)
    return "\n".join(f"{name}: {body}" for name, body in {**json_rules, **rules}.items())


def _reply_rules(chat: ChatPrompt, choice: ToolChoice, whole: Mapping[str, int], *, is_free: bool) -> dict[str, str]:
    rules: dict[str, str] = {}

    def marker(spelling: str) -> str:
        return f"<[{whole[spelling]}]>" if spelling in whole else json.dumps(spelling)

    def without(*spellings: str) -> str:
        return f"/{_ANY}/ & ~/{_ANY}({'|'.join(map(_escape, spellings))}){_ANY}/"

    if chat.reasoning != "none":
        # The reply is split where its text first spells the marker, so the thought must not.
        if markers.THINK_CLOSE in whole:
            rules |= {"thought": f"THOUGHT {marker(markers.THINK_CLOSE)}", "THOUGHT": without(markers.THINK_CLOSE)}
        else:
            rules["thought[lazy]"] = f"/{_ANY}{_escape(markers.THINK_CLOSE)}/"
    reasoning = {"open": f"thought {_GAP}", "possible": f"({marker(markers.THINK_OPEN)} thought {_GAP})?", "none": ""}

    replies = [] if choice.required or is_free else ["answer"]
    if chat.tools:
        key, bodies = "arguments" if chat.tags_calls else "parameters", []
        for index, function in enumerate(_callable(chat.tools, choice)):
            opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{key}": '
            bodies.append(f'{json.dumps(opening)} arguments_{index} "}}"')
        rules["body"] = " | ".join(bodies)
        if chat.tags_calls:
            rules["opened"] = rf'"\n" body "\n" {marker(markers.CALL_CLOSE)}'
            rules["opened"] += rf' ("\n" {marker(markers.CALL_OPEN)} opened)?' if choice.parallel else ""
            replies.append(f"{marker(markers.CALL_OPEN)} opened")
        else:
            replies.append(f"{marker(markers.PYTHON_TAG)}? body" if markers.PYTHON_TAG in whole else "body")
        if is_free and not choice.required:
            # Free text must not read as a call, which would have escaped its schema, or as more reasoning.
            rules["TEXT"] = (
                rf"/\s*[^\s{{]{_ANY}/ & {without(markers.CALL_OPEN, markers.PYTHON_TAG, markers.THINK_OPEN)}"
            )
            may_call_next = chat.tags_calls and markers.CALL_OPEN in whole
            replies.append(f"TEXT ({marker(markers.CALL_OPEN)} opened)?" if may_call_next else "TEXT")
    return rules | {"start": f"{reasoning[chat.reasoning]} ({' | '.join(replies)})"}


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> list[Mapping[str, Any]]:
    return [tool["function"] for tool in tools if choice.name in (None, tool["function"]["name"])]


def _escape(spelling: str) -> str:
    return re.escape(spelling).replace("/", r"\/")
