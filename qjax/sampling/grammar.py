"""Writes what a reply may look like in llguidance's dialect of Lark: reasoning, then JSON, text or tool calls."""

import copy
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
    """A JSON schema, a regular expression or a list of texts.

    `name` is for errors. Of a JSON schema that is not strict, keywords that cannot be enforced are left out.
    """

    name: str
    value: Mapping[str, Any] | str | list[str]
    is_strict: bool = False


@dataclasses.dataclass(frozen=True)
class ToolChoice:
    """Whether the reply must be a call, which tools it may call, and whether it may make several calls.

    Attributes:
        allowed: The names of the tools that it may call. The prompt still offers them all. None allows all.
        name: Short for `allowed=(name,)`.
    """

    required: bool = False
    name: str | None = None
    parallel: bool = True
    allowed: tuple[str, ...] | None = None


def read_answer_form(options: Mapping[str, Any]) -> Schema | None:
    """What `response_format`, `regex` or `choices` asks of the answer. None is free text."""
    forms = [_read_response_format(options.get("response_format"))]
    if (regex := options.get("regex")) is not None:
        if not isinstance(regex, str):
            raise checks.refusal("regex", "the text of a regular expression", regex)
        forms.append(Schema("regex", regex))
    if (choices := checks.plain(options.get("choices"))) is not None:
        if not (checks.is_list(choices) and choices and all(isinstance(each, str) for each in choices)):
            raise checks.refusal("choices", "a non-empty list of strings", choices)
        forms.append(Schema("choices", list(choices)))
    if len(given := [form for form in forms if form]) > 1:
        raise ValueError(f"{given[0].name} and {given[1].name} cannot be used together. Give one of them.")
    return given[0] if given else None


def _read_response_format(value: Any) -> Schema | None:
    if value is None or value == {"type": "text"}:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        schema = copy.deepcopy(value.model_json_schema())
        for node in (schema, *schema.get("$defs", {}).values()):
            if "properties" in node:
                node.setdefault("additionalProperties", False)  # The class would drop them.
        return Schema("response_format", schema)
    if not isinstance(value, Mapping):
        raise checks.refusal("response_format", "a JSON schema, a pydantic class, or a dict in OpenAI's form", value)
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
    functions = _callable(tools, choice)
    is_limited = len(functions) < len(tools) or (tools and not choice.parallel)
    if schema is None and not (choice.required or is_strict or is_limited):
        return {}
    schemas = {} if schema is None else {"answer": schema}
    for index, function in enumerate(functions):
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
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    allowed = choice.allowed if choice.name is None else (choice.name,)
    if allowed is not None and not (allowed and functions.keys() >= set(allowed)):
        raise checks.refusal("The allowed tools of tool_choice", "one or more of the names in tools", allowed)
    return [function for name, function in functions.items() if allowed is None or name in allowed]


def _escape(spelling: str) -> str:
    return re.escape(spelling).replace("/", r"\/")
