"""`regex`, `choices` and pydantic classes, by random walks through the allowed tokens."""

import re

import pydantic
import pytest

from qjax.sampling.grammar import ToolChoice
from qjax.text.prompts import ChatPrompt
from tests.qjax.sampling.test_constraints import TOOLS, builder_for, walks


@pytest.mark.parametrize("regex", [r"\d{3}-[a-c/]{1,4}", r"^(é|\/|\n\w)+$", 'a/ | "b"\nx: /c', "(?i)no?", "a?", ""])
def test_every_finished_answer_matches_its_regex(tokenizer_of, regex):
    for out in walks(tokenizer_of("byte_level"), [5], None, regex=regex):
        assert re.fullmatch(regex, out.text)


@pytest.mark.parametrize("prompt", [[5], ChatPrompt(token_ids=[5])], ids=["generate", "chat"])
def test_an_answer_is_one_of_its_choices(tokenizer, prompt):
    choices = ["a", "a.b", '/"\\\n', "日本 🙂", " x", ""]
    assert {out.text for out in walks(tokenizer, prompt, None, choices=choices, count=100)} == set(choices)


def test_a_pydantic_class_validates_its_answers(tokenizer_of):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)

    class Owner(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=4)
        pet: Pet | None

    for out in walks(tokenizer_of("byte_level"), [5], Owner):
        assert Owner.model_validate_json(out.text, extra="forbid")


def test_each_prompt_may_have_its_own_choices(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    requests = builder_for(tokenizer).build([[5], [5]], 1, {"choices": [["a", "b"], None]}, takes_lists=True)
    assert [request.constraint is None for request in requests] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex cannot be enforced"),
        ({"regex": "a\\"}, "regex cannot be enforced"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced.*look-around"),
        ({"regex": "a" * 2001}, "the limit is 2000"),
        ({"regex": "(.+ ?){3000}"}, "more than 64 times"),
        ({"regex": re.compile("a")}, "regex must be the text"),
        ({"choices": ["\ud800"]}, "choices cannot be enforced"),
        ({"choices": ["a" * 2**20]}, "the limit is 1048576"),
        ({"choices": []}, "choices must be a non-empty list"),
        ({"choices": "ab"}, "choices must be a non-empty list"),
        ({"choices": ["a"], "regex": "a"}, "regex and choices cannot be used together"),
        ({"choices": ["a"], "stop": "a"}, "stop cannot be used"),
        ({"response_format": dict}, "a pydantic class"),
    ],
)
def test_bad_forms_are_refused_by_name(tokenizer_of, options, message):
    with pytest.raises(ValueError, match=message):
        builder_for(tokenizer_of("byte_level")).build([[5]], 1, options)


@pytest.mark.parametrize("required", [False, True])
def test_only_allowed_tools_are_called(tokenizer_of, required):
    tools = [*TOOLS, {"type": "function", "function": {"name": "h"}}]
    tokenizer, chat = tokenizer_of("byte_level"), ChatPrompt(token_ids=[5], tools=tools)
    outs = walks(tokenizer, chat, None, ToolChoice(required=required, allowed=("g", "h")), start="<tool_call>")
    assert {call["function"]["name"] for out in outs for call in out.tool_calls} == {"g", "h"}
    with pytest.raises(ValueError, match="allowed tools"):
        builder_for(tokenizer).build([chat], 1, {}, ToolChoice(required=required, allowed=("other",)))
