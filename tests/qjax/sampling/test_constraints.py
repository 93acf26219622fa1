"""Random walks through the allowed tokens stand for every model, and `jsonschema` judges where they end."""

import functools
import json

import jsonschema
import numpy as np
import pytest

from checkpoints_convert import GenerationDefaults
from qjax.engine.request_builder import RequestBuilder
from qjax.sampling.grammar import ToolChoice
from qjax.text.conventions import CALLS
from qjax.text.prompts import ChatPrompt
from qjax.text.reply import parse_reply

VOCAB_SIZE = 530
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"enum": ["é", "日本"]}, {"type": "null"}]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "g"}},
]


@functools.cache
def builder_for(tokenizer):
    return RequestBuilder(tokenizer, GenerationDefaults(), vocab_size=VOCAB_SIZE, max_model_len=1024)


def allowed_ids(request):
    mask = request.constraint.allowed()
    assert (mask.dtype, mask.shape) == (np.uint32, (17,))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def walks(tokenizer, prompt, response_format, choice=None, start="", count=8, **more):
    """Completions that begin with `start` and go on at random, ending as soon as a coin and the grammar allow."""
    rng, options = np.random.default_rng(0), {"response_format": response_format, "max_tokens": None, **more}
    for request in builder_for(tokenizer).build([prompt], count, options, choice or ToolChoice()):
        given = tokenizer.encode(start, add_special_tokens=False)
        while request.finish_reason is None:
            allowed = allowed_ids(request)
            ends = tokenizer.eos_token_id in allowed and rng.random() < 0.5
            token_id = given.pop(0) if given else tokenizer.eos_token_id if ends else int(rng.choice(allowed))
            request.constraint.advance(token_id)
            request.append(token_id)
        assert request.finish_reason == "stop"
        yield parse_reply(prompt, request.completion()) if isinstance(prompt, ChatPrompt) else request.completion()


@pytest.mark.parametrize("prompt", [[5], ChatPrompt(token_ids=[5])], ids=["generate", "chat"])
def test_every_finished_answer_validates(tokenizer, prompt):
    texts = {out.text for out in walks(tokenizer, prompt, SCHEMA)}
    assert len(texts) == 8
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_openais_forms(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    wrapped = {"type": "json_schema", "json_schema": {"name": "person", "strict": True, "schema": SCHEMA}}
    assert list(walks(tokenizer, [5], wrapped, count=1)) == list(walks(tokenizer, [5], SCHEMA, count=1))
    (out,) = walks(tokenizer, [5], {"type": "json_object"}, start='{"a": [1]}', count=1)
    assert json.loads(out.text) == {"a": [1]}
    with pytest.raises(ValueError, match="could not be enforced to the end"):
        next(walks(tokenizer, [5], {"type": "json_object"}, start="[1]"))
    assert builder_for(tokenizer).build([[5]], 1, {"response_format": {"type": "text"}})[0].constraint is None


@pytest.mark.parametrize("markers", [None, "ordinary", "special"])
@pytest.mark.parametrize(
    ("state", "start", "reasoning"),
    [
        ("open", "Let {me} see\n</think>", "Let {me} see"),
        ("possible", "<think>Hm</think>", "Hm"),
        ("possible", "{", ""),
    ],
)
def test_a_model_may_reason_freely_before_its_json(tokenizer_of, markers, state, start, reasoning):
    chat = ChatPrompt(token_ids=[5], reasoning=state)
    for out in walks(tokenizer_of("byte_level", markers), chat, SCHEMA, start=start, count=2):
        assert out.reasoning == reasoning
        jsonschema.validate(json.loads(out.text), SCHEMA)


@pytest.mark.parametrize("markers", [None, "ordinary"])
def test_a_thought_cannot_end_the_reply_or_hide_its_own_end(tokenizer_of, markers):
    tokenizer = tokenizer_of("byte_level", markers)
    chat = ChatPrompt(token_ids=[5], reasoning="open")
    (request,) = builder_for(tokenizer).build([chat], 1, {"response_format": SCHEMA})
    for token_id in tokenizer.encode("A </think"):
        request.constraint.advance(token_id)
    assert tokenizer.eos_token_id not in allowed_ids(request)
    assert (tokenizer.convert_tokens_to_ids(">") in allowed_ids(request)) == (markers is None)


@pytest.mark.parametrize("markers", [None, "ordinary"])
@pytest.mark.parametrize("name", ["hermes", "llama3"])
def test_calls_follow_their_tools_schemas(tokenizer_of, markers, name):
    tokenizer, chat = tokenizer_of("byte_level", markers), ChatPrompt(token_ids=[5], tools=TOOLS, calls=CALLS[name])

    def kinds(response_format, choice, **options):
        outs = list(walks(tokenizer, chat, response_format, choice, **options))
        for out in outs:
            for call in out.tool_calls:
                schema = SCHEMA if call["function"]["name"] == "f" else {"const": {}}
                jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
            if response_format and not out.tool_calls:
                jsonschema.validate(json.loads(out.text), response_format)
        return {"".join(call["function"]["name"] for call in out.tool_calls) for out in outs}

    assert {each[:1] for each in kinds(None, ToolChoice(required=True))} == {"f", "g"}
    assert kinds(None, ToolChoice(required=True, allowed=("f",), parallel=False)) == {"f"}
    assert kinds({"type": "boolean"}, ToolChoice(parallel=False), count=24) == {"", "f", "g"}
    assert kinds(None, ToolChoice(parallel=False), start="Plain {text}", count=2) == {""}
    assert kinds(None, ToolChoice(parallel=False), start="<tool_call>" if name == "hermes" else "{") == {"f", "g"}


def strict(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (strict({"uniqueItems": True}), "response_format cannot be enforced.*uniqueItems"),
        (strict({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (strict({"items": {"minProperties": 2}}), "minProperties"),
        (strict({"type": "string", "format": "zip"}), "format: zip"),
        ({"response_format": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"response_format": {"$ref": "#"}}, "no token can satisfy it"),
        ({"response_format": {"type": "yaml"}}, "Invalid type: yaml"),
        ({"response_format": {"const": {1, 2}}}, "not JSON serializable"),
        ({"response_format": "json"}, "response_format must be a JSON schema"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "under 'schema'"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "of type 'json_schema'"),
        ({"response_format": {"name": "person", "schema": SCHEMA}}, "of type 'json_schema'"),
        ({"response_format": SCHEMA, "stop": "}"}, "stop cannot be used"),
        ({"response_format": SCHEMA, "stop_token_ids": [7]}, "stop_token_ids cannot be used"),
        ({"response_format": SCHEMA, "ignore_eos": True}, "ignore_eos cannot be used"),
        ({"response_format": SCHEMA, "min_tokens": 5}, "min_tokens cannot be used"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tokenizer_of, options, message):
    with pytest.raises(ValueError, match=message):
        builder_for(tokenizer_of("byte_level")).build([[5]], 1, options)
