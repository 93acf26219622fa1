"""Writes what a reply may look like in llguidance's dialect of Lark: reasoning, then JSON, text or tool calls."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qjax.chat import markers
from qjax.chat.messages import Tool
from qjax.chat.template import ChatPrompt
from qjax.engine import checks

Schema = Mapping[str, Any]

# One line with at most a space after each separator. Given free white space, a model can write it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "(?s:.*)"
_GAP = r"/[ \n]{1,2}/?"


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
        return wrapper["schema"]
    # As a plain schema, a misshapen form would allow any JSON.
    if value.keys() & {"schema", "json_schema"} or (value.get("type") in ("text", "json_object") and len(value) > 1):
        raise checks.refusal("response_format", "a schema itself, or of type 'json_schema' to hold one", value)
    return {"type": "object"} if value.get("type") == "json_object" else value


def schemas_to_enforce(schema: Schema | None, tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    """Each schema that the grammar will hold, under its name for errors. With none, the reply needs no grammar."""
    is_strict = any(tool["function"].get("strict") for tool in tools)
    if schema is None and not (choice.required or is_strict or (tools and not choice.parallel)):
        return {}
    schemas = {f"The parameters of {name!r}": each for name, each in _parameters(tools, choice).items()}
    return schemas if schema is None else {"response_format": schema, **schemas}


def json_rule(schema: Schema) -> str:
    for part in _dicts_in(schema):
        least, required = part.get("minProperties"), part.get("required")
        # A grammar cannot keep a free key from being repeated.
        if isinstance(least, int | float) and least > max(1, len(required) if isinstance(required, list) else 0):
            raise ValueError('"minProperties" above 1 needs as many "required" properties')
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, allow_nan=False)


def write_grammar(schema: Schema | None, chat: ChatPrompt | None, choice: ToolChoice, whole: Mapping[str, int]) -> str:
    """`whole` has the ids of the markers that llguidance treats as tokens and not as text."""
    rules = {} if schema is None else {"answer": json_rule(schema)}
    if chat is None:
        rules["start"] = "answer"
    else:
        rules |= _reply_rules(chat, choice, whole, is_free=schema is None)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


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
        for index, (name, parameters) in enumerate(_parameters(chat.tools, choice).items()):
            rules[f"arguments_{index}"] = json_rule(parameters)
            opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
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


def _parameters(tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    functions = [tool["function"] for tool in tools if choice.name in (None, tool["function"]["name"])]
    nothing = {"additionalProperties": False}
    return {each["name"]: {**(each.get("parameters") or nothing), "type": "object"} for each in functions}


def _escape(spelling: str) -> str:
    return re.escape(spelling).replace("/", r"\/")


def _dicts_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if checks.is_list(value):
        for item in value:
            yield from _dicts_in(item)
