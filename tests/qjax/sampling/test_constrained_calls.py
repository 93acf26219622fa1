"""A grammar takes what a template writes, and whatever it allows parses to a valid call."""

import datetime
import json

import jsonschema
import numpy as np
import pytest

from qjax.sampling.grammar import ToolChoice
from qjax.text.reply import parse_reply
from tests.qjax.text.templates import TEMPLATES, USER, builder_with, render, tool, written

TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
SCHEMA = {
    "type": "object",
    "properties": {
        "any": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 50}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        "day": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 1, "maxItems": 3},
        "name": {"type": "string", "minLength": 1, "maxLength": 8},
        "ok": {"type": "boolean"},
        "tree": {"$ref": "#/$defs/tree"},
        "unit": {"enum": ["a b", "12"]},
    },
    "required": ["items", "name"],
    "additionalProperties": False,
    "$defs": {"tree": TREE},
}
TOOLS = [tool("f", SCHEMA, strict=True), tool("f_2", {"type": "object", "additionalProperties": False})]
CALL = "f", {"any": 51, "items": ["é", 1], "name": '"a"\n<b', "ok": True, "tree": {"next": {}}, "unit": "12"}


def walks(builder, chat, choice, start="", count=1, **options):
    """Replies that begin with `start`, and go on at random with a liking for what ends a part."""
    tokenizer, rng = builder.tokenizer, np.random.default_rng(0)
    liked = [*tokenizer.convert_tokens_to_ids([*'<>]}",/Ċ']), *tokenizer.added_tokens_decoder]
    for request in builder.build([chat], count, {"max_tokens": 2000, **options}, choice):
        given = tokenizer.encode(start)
        while request.finish_reason is None:
            allowed = np.flatnonzero(np.unpackbits(request.constraint.allowed().view(np.uint8), bitorder="little"))
            ending = np.intersect1d(allowed, [tokenizer.eos_token_id] if tokenizer.eos_token_id in allowed else liked)
            token_id = (
                given.pop(0) if given else int(rng.choice(ending if ending.size and rng.random() < 0.7 else allowed))
            )
            request.constraint.advance(token_id)
            request.append(token_id)
        assert request.finish_reason == "stop"
        yield parse_reply(chat, request.completion())


def calls_of(out):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in out.tool_calls]


def prepared(tokenizer_of, name, has_tokens=True, tools=TOOLS):
    builder = builder_with(tokenizer_of("byte_level"), "".join(TEMPLATES.values()) + "[/THINK]" if has_tokens else "")
    return builder, render(builder, TEMPLATES[name], [USER], tools)


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_constrained_in_the_models_own_convention(tokenizer_of, name, has_tokens):
    builder, chat = prepared(tokenizer_of, name, has_tokens)
    calls = [CALL] if name in ("harmony", "llama3") else [CALL, ("f_2", {})]
    reply = written(builder.tokenizer, TEMPLATES[name], calls, TOOLS)
    lead = "Let me see.\n" if chat.calls.forms[0].place == "any" and name != "harmony" else ""
    thought = f"{chat.thought.opening}Hm{chat.thought.closing}{chat.thought.gap}"
    (out,) = walks(builder, chat, ToolChoice(), thought + lead + reply)
    assert (out.reasoning, out.text, calls_of(out)[: len(calls)]) == ("Hm", lead.strip(), calls)
    for out in walks(builder, chat, ToolChoice(required=True, allowed=("f",), parallel=False), thought, count=4):
        ((called, arguments),) = calls_of(out)
        assert (called, out.text) == ("f", "")
        jsonschema.validate(arguments, SCHEMA)
        datetime.date.fromisoformat(arguments.get("day", "2000-01-01"))


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral", "llama3"])
def test_an_answer_may_take_the_place_of_a_call(tokenizer_of, name):
    builder, chat = prepared(tokenizer_of, name)
    header = "".join(chat.thought.headers[:1])
    schema = {"type": "object", "properties": {"nail": {"type": "boolean"}}, "required": ["nail"]}
    (out,) = walks(builder, chat, ToolChoice(), header + '{"nail": true}', response_format=schema)
    assert (out.text, out.tool_calls) == ('{"nail": true}', [])


@pytest.mark.parametrize("name", ["glm4.7", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "additionalProperties": {"type": ["boolean", "null"]}},
        {"properties": {"a": {}, "b": {"const": 3}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"properties": {"a": {"allOf": [{"type": "string", "pattern": "x"}], "maxLength": 3}}, "required": ["a"]},
        {"properties": {"a": {"type": "array", "prefixItems": [{"const": "1"}], "items": False}}, "required": ["a"]},
    ],
    ids=range(4),
)
def test_other_shapes_of_schema_hold_too(tokenizer_of, name, schema):
    builder, chat = prepared(tokenizer_of, name, tools=[tool("f", schema, strict=True)])
    for out in walks(builder, chat, ToolChoice(required=True, parallel=False), count=6):
        jsonschema.validate(calls_of(out)[0][1], schema)


def test_what_a_notation_cannot_enforce_is_refused_only_if_strict(tokenizer_of):
    schema = {"properties": {"a": {"type": "string", "format": "ipv6"}}}
    builder, chat = prepared(tokenizer_of, "qwen_xml", tools=[tool("f", schema, strict=True)])
    with pytest.raises(ValueError, match=r"'f' cannot be enforced: format: ipv6 is not supported"):
        builder.build([chat], 1, {})
    builder, chat = prepared(tokenizer_of, "qwen_xml", tools=[tool("f", schema)])
    assert builder.build([chat], 1, {}, ToolChoice(required=True))[0].constraint
