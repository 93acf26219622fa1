"""No schema crashes or stalls the process, and one that is accepted decodes to its end."""

import functools
import json
import pathlib
import subprocess
import sys
from typing import Annotated, Literal

import pydantic
import pytest

from checkpoints_convert import GenerationDefaults
from qjax.engine.request_builder import RequestBuilder
from qjax.sampling import schema_trial
from qjax.sampling.grammar import ToolChoice
from qjax.text.conventions import CALLS
from qjax.text.prompts import ChatPrompt


@pytest.fixture(scope="module")
def builder(tokenizer_of):
    return RequestBuilder(tokenizer_of("byte_level"), GenerationDefaults(), vocab_size=512, max_model_len=64)


def constraint_of(builder, schema):
    return builder.build([[5]], 1, {"response_format": schema})[0].constraint


def accepts(builder, constraint, value):
    """Whether the masks let this be written, a character at a time where a longer token is not allowed."""
    tokenizer, text = builder.tokenizer, json.dumps(value)
    while True:
        mask = constraint.allowed()
        choices = (
            [tokenizer.encode(text[:length])[0] for length in range(8, 0, -1)] if text else [tokenizer.eos_token_id]
        )
        token_id = next((each for each in choices if mask[each // 32] >> each % 32 & 1), None)
        if token_id is None or not text:
            return token_id is not None
        constraint.advance(token_id)
        text = text.removeprefix(tokenizer.decode([token_id]))


def optional(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{i}": {"type": "integer"} for i in range(count)}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def chain(count, link=lambda reference: reference):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(count): {"type": "integer"}}}


def nested(count, wrap):
    return functools.reduce(lambda schema, _: wrap(schema), range(count), {})


def text(**keywords):
    return {"type": "string", **keywords}


def strict(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Record(pydantic.BaseModel):
    tags: set[int]
    path: pathlib.Path
    key: pydantic.UUID4
    big: Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]
    small: Annotated[float, pydantic.Field(ge=0, le=sys.float_info.max)]
    code: Annotated[str, pydantic.Field(max_length=3, json_schema_extra={"pattern": "^(?!x)"})]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: Annotated[dict[Literal["a", "b"], int], pydantic.Field(min_length=2)]


RECORD = {"tags": [1], "path": "/a", "key": "k", "big": 2**62, "small": 0.5, "code": "abc", "pet": {"kind": "dog"}}
RECORD["counts"] = {"a": 1, "b": 2}


def test_the_rest_of_a_loose_schema_is_enforced(builder):
    schema = Record.model_json_schema()
    assert accepts(builder, constraint_of(builder, schema), RECORD)
    wrong = {"tags": ["1"], "path": 1, "big": 0.5, "small": -1, "code": "abcd", "pet": {"kind": "ox"}, "counts": []}
    for name, value in wrong.items():
        assert not accepts(builder, constraint_of(builder, schema), RECORD | {name: value}), name
    wrapped = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert accepts(builder, constraint_of(builder, wrapped), RECORD)


def test_each_tool_says_whether_it_is_strict(builder):
    def build(*strict):
        functions = [
            {"name": name, "parameters": Record.model_json_schema(), "strict": name in strict} for name in "fg"
        ]
        chat = ChatPrompt(
            token_ids=[5], calls=CALLS["llama3"], tools=[{"function": function} for function in functions]
        )
        return builder.build([chat], 1, {}, ToolChoice(required=True))[0].constraint

    assert accepts(builder, build(), {"name": "g", "parameters": RECORD})
    with pytest.raises(ValueError, match="The parameters of 'g' cannot be enforced"):
        build("g")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (optional(1000), {"p0": 1, "p1": 2, "p600": 3, "p999": 4, "other": 5}),
        ({"anyOf": [optional(100, prefix) for prefix in "abcdefghij"]}, {"j0": 1, "j99": 2}),
        (chain(499), 7),
        (text(pattern=r"^([a-z]{1,63}\.){1,127}(?:[({]{2}){70}$"), "a.b." + "({" * 70),
        ({"enum": [f"value {i}" for i in range(20_000)]}, "value 19999"),
        ({"type": "array", "items": text(maxLength=2**63 - 1), "maxItems": 2**63 - 1}, ["a", "b"]),
        ({"anyOf": [{"type": "null"}, holding({"$ref": "#"})]}, {"a": {"a": None}}),
    ],
)
def test_a_schema_at_the_limits_decodes_to_its_end(builder, schema, value):
    assert accepts(builder, constraint_of(builder, schema), value)


def test_as_many_tools_as_the_limit_and_no_more(builder):
    def build(count):
        tools = [{"function": {"name": f"t{i}", "parameters": optional(8, f"t{i}_")}} for i in range(count)]
        return builder.build(
            [ChatPrompt(token_ids=[5], calls=CALLS["llama3"], tools=tools)], 1, {}, ToolChoice(required=True)
        )[0].constraint

    assert accepts(builder, build(512), {"name": "t511", "parameters": {"t511_7": 1}})
    with pytest.raises(ValueError, match="At most 512 schemas"):
        build(513)


def test_completions_go_on_when_a_step_is_too_much_work(builder, monkeypatch):
    monkeypatch.setitem(schema_trial._WORK, "step_lexer_fuel", 2000)
    options = {"response_format": text(pattern="[a-m].{20}[n-z].{20}x$")}
    first, second, third = (request.constraint for request in builder.build([[5]], 3, options))
    valid = "The quick brown fox jumps over it " * 3 + "a" + "-" * 20 + "z" + "-" * 20 + "x"
    assert accepts(builder, first, valid) and accepts(builder, second, valid)
    assert not accepts(builder, third, valid[:-1])
    assert first._spells_until > 0


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (optional(5000), "5000 properties and alternatives for one value, and the limit is 1000"),
        ({"anyOf": [holding(optional(99)) for _ in range(11)]}, "1089 properties and alternatives for one value"),
        ({"required": list(map(str, range(50_000)))}, "50000 properties, and the limit is 5000"),
        (nested(60, holding), "nested more than 100 levels"),
        ({"enum": [f"value {i}" for i in range(100_000)]}, "characters, and the limit is 1048576"),
        (text(pattern="a?" * 20_000), "40000 characters in one pattern"),
        (holding({"$ref": "#/$defs/b"}) | {"$defs": {"b": {"allOf": [{"$ref": "#/$defs/b"}]}}}, "itself without end"),
        ({"items": {"$anchor": "b", **holding({"$ref": "#b"})}}, "itself without end"),
        (strict(text(pattern="((.{1,50}){9,50}){8}")), "requires a group of varying length more than 64 times"),
        (strict(text(pattern=f"^{'.?' * 990}$")), "the pattern .* is too complex"),
    ],
)
def test_a_schema_past_a_limit_is_refused(builder, schema, message):
    with pytest.raises(ValueError, match=message):
        constraint_of(builder, schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (chain(3000), '3001 different "$ref"s, and the limit is 500'),
        pytest.param(
            chain(400, lambda link: functools.reduce(lambda each, _: {"allOf": [each]}, range(40), link)),
            "too complex",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            chain(40, lambda link: {"properties": {key: {"type": "object", **link} for key in "ab"}}),
            "cannot be enforced",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_would_overflow_the_stack_or_never_compile_is_refused(schema, message):
    code = "import sys, json, qjax.sampling.schema_trial as t\n"
    code += "t.rules_for([('It', json.load(sys.stdin), False, t.JSON)], {})"
    root = pathlib.Path(__file__).parents[3]
    ended = subprocess.run(
        [sys.executable, "-c", code], input=json.dumps(schema), cwd=root, capture_output=True, text=True
    )
    assert ended.returncode == 1 and message in ended.stderr.splitlines()[-1]
