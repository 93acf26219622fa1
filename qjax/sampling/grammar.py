"""Writes what a reply may look like in llguidance's dialect of Lark: reasoning, then JSON, text or tool calls."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qjax import checks
from qjax.sampling.lark import ANY, Whole, literal, spelled, without
from qjax.text.conventions import JSON, Form, Notation, atoms
from qjax.text.messages import Tool
from qjax.text.prompts import ChatPrompt

_GAP = r"/[ \n]{1,2}/?"
_NUMBERS = {"ID": "/[0-9A-Za-z]{9}/", '"ID"': '/"[0-9A-Za-z]{9}"/', "INDEX": "/[0-9]{1,4}/"}


class Schema(NamedTuple):
    """A JSON schema, a regular expression or a list of texts.

    `name` is for errors. Of a JSON schema that is not strict, keywords that cannot be enforced are left out.
    """

    name: str
    value: Mapping[str, Any] | str | list[str]
    is_strict: bool = False
    notation: Notation = JSON


@dataclasses.dataclass(frozen=True)
class ToolChoice:
    """Whether the reply must be a call, which tools it may call, and whether it may make several calls.

    Attributes:
        allowed: The names of the tools that it may call. The prompt still offers them all. None allows all.
    """

    required: bool = False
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


def schemas_to_enforce(schema: Schema | None, chat: ChatPrompt | None, choice: ToolChoice) -> dict[str, Schema]:
    """Each schema that the grammar will hold, under the name of its rule. With none, the reply needs no grammar."""
    tools, notation = (chat.tools, chat.calls.forms[0].notation) if chat else ((), JSON)
    is_strict = any(tool["function"].get("strict") for tool in tools)
    functions = _callable(tools, choice)
    is_limited = len(functions) < len(tools) or (tools and not choice.parallel)
    if schema is None and not (choice.required or is_strict or is_limited):
        return {}
    schemas = {} if schema is None else {"answer": schema}
    for index, function in enumerate(functions):
        parameters = {**(function.get("parameters") or {"additionalProperties": False}), "type": "object"}
        name = f"The parameters of {function['name']!r}"
        schemas[f"arguments_{index}"] = Schema(name, parameters, bool(function.get("strict")), notation)
    return schemas


def write_grammar(schema_rules: Mapping[str, str], chat: ChatPrompt | None, choice: ToolChoice, whole: Whole) -> str:
    is_free = "answer" not in schema_rules
    rules = {"start": "answer"} if chat is None else _reply_rules(chat, choice, whole, is_free=is_free)
    return "\n".join(f"{name}: {body}" for name, body in {**schema_rules, **rules}.items())


def _reply_rules(chat: ChatPrompt, choice: ToolChoice, whole: Whole, *, is_free: bool) -> dict[str, str]:
    thought, rules = chat.thought, {}
    reasoning = header = ""
    if chat.reasoning != "none":
        # The reply is split where its text first spells the marker, so the thought must not.
        rules["THOUGHT"] = without(thought.closing)
        if thought.closing in whole:
            rules["thought"] = f"THOUGHT {spelled(thought.closing, whole)}"
        else:
            rules["thought"] = "CLOSED_THOUGHT"
            rules["CLOSED_THOUGHT"] = f"THOUGHT {json.dumps(thought.closing)}"
        reasoning = f"thought {spelled(thought.gap, whole) if thought.gap else _GAP}"
        if chat.reasoning == "possible":
            reasoning = f"({'' if thought.headers else _GAP} {spelled(thought.opening, whole)} {reasoning})?"
        header = spelled(thought.headers[0], whole) if thought.headers else ""

    has_text = is_free and not choice.required
    replies = [] if choice.required else [f"{header} {'TEXT' if is_free else 'answer'}"]
    if has_text:
        # Free text must not read as a call, which would have escaped its schema, or as more reasoning.
        triggers = [form.trigger for form in chat.calls.read if form.place == "any"]
        starts = "|".join(literal(form.trigger) for form in chat.calls.read if not form.markers)
        rules["TEXT"] = rf"/\s*\S{ANY}/ & {without(*triggers, *thought.markers)}"
        rules["TEXT"] += rf" & ~/\s*({starts}){ANY}/" if starts else ""
    for index, form in enumerate(chat.calls.forms if chat.tools else ()):
        rules[f"calls_{index}"] = _calls(form, _callable(chat.tools, choice), choice.parallel, whole)
        first = atoms(form.opening + form.call)[0]
        opener = spelled(first, whole)
        if has_text and form.place == "any" and not thought.headers:
            # The lexer never goes back, so text and a marker that is text too must be one lexeme.
            rules[f"LEAD_{index}"] = "TEXT" if first in whole else f"(TEXT | {_GAP}) {opener}"
            opener = f"LEAD_{index}? {opener}" if first in whole else f"LEAD_{index}"
        replies.append(f"{opener} calls_{index}")
    return rules | {"start": f"{reasoning} ({' | '.join(replies)})"}


def _calls(form: Form, functions: Sequence[Mapping[str, Any]], parallel: bool, whole: Whole) -> str:
    """Calls, without their first atom."""

    def any_call(layout: str) -> str:
        calls = []
        for index, function in enumerate(functions):
            quoted = json.dumps(function["name"], ensure_ascii=False)
            parts = {"NAME": quoted, '"NAME"': json.dumps(quoted), "ARGUMENTS": f"arguments_{index}"}
            calls.append(spelled(layout, whole, _NUMBERS | parts))
        return " | ".join(calls)

    first = any_call("".join(atoms(form.opening + form.call)[1:]))
    more = f"({any_call(form.separator + form.call)})*" if parallel and form.separator is not None else ""
    return f"({first}) {more} {spelled(form.closing, whole)}"


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> list[Mapping[str, Any]]:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if (allowed := choice.allowed) is not None and not (allowed and functions.keys() >= set(allowed)):
        raise checks.refusal("The allowed tools of tool_choice", "one or more of the names in tools", allowed)
    return [function for name, function in functions.items() if allowed is None or name in allowed]
