"""What a template writes for a call comes back as that call, and goes back in."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qjax.text.conventions import CALLS, THOUGHTS
from qjax.text.outputs import Piece
from qjax.text.prompts import ChatPrompt
from qjax.text.reply import ReplyParser, parse_reply
from tests.qjax.text.templates import TEMPLATES, USER, builder_with, mistral, render, template, tool, written

TYPES = {"text": "string", "digits": "string", "n": "integer", "x": "number", "ok": "boolean", "all": "array"}
PROPERTIES = {key: {"type": kind, "description": "A"} for key, kind in (TYPES | {"inner": "object"}).items()}
TOOLS = [tool("edit.file-2", {"type": "object", "properties": PROPERTIES}), tool("wait")]
ARGUMENTS = {
    "text": 'a "b"\t\\n {c}, <d> </parameter>\n  é🙂\n',
    "digits": "007",
    "n": -3,
    "x": 1.5e-07,
    "ok": True,
    "all": ["it's", 1, None, [], {}],
    "inner": {"k": {"deep": False}},
}
FIRST, SECOND = ("edit.file-2", ARGUMENTS), ("wait", {})
# The others write no calls.
PUBLIC = """llama.cpp/GLM-4.6 llama.cpp/Mistral-Small* llama.cpp/Nous* llama.cpp/Qwen* llama.cpp/deepseek*
llama.cpp/mistralai* llama.cpp/openai* trl/deepseekv3 trl/gemma4
trl/glm4moe trl/gptoss trl/llama3_? trl/qwen2_5 trl/qwen3* vllm/*"""


@pytest.fixture(params=["own", "public"])
def templates(request):
    if request.param == "own":
        return TEMPLATES
    folder = request.getfixturevalue("shared") / "public-templates"
    found = {path.name: path.read_text() for each in PUBLIC.split() for path in folder.glob(f"{each}.jinja")}
    assert len(found) == 29
    return found


def streamed(chat, texts, finish_reason="stop"):
    parser = ReplyParser(chat)
    pieces = [parser.parse(Piece(text=text, token_ids=[])) for text in texts]
    return [*pieces, parser.parse(Piece(text="", token_ids=[], finish_reason=finish_reason))]


def joined(pieces):
    """The reasoning, the text, the whole calls, and the fragments of all that were begun."""
    begun = {}
    for part in (part for piece in pieces for part in piece.call_parts):
        begun[part[:3]] = begun.get(part[:3], "") + part.arguments
    calls = [call for piece in pieces for call in piece.tool_calls]
    whole = {call["id"]: call["function"] for call in calls}
    assert [index for index, *_ in begun] == list(range(len(begun))) and whole.keys() <= {key[1] for key in begun}
    for (_, call_id, name), arguments in begun.items():
        if call_id in whole:
            assert whole[call_id] == {"name": name, "arguments": arguments}
        else:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    texts = ("".join(getattr(piece, name) for piece in pieces) for name in ("reasoning", "text"))
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in whole.values()], begun


def parsed(chat, reply, finish_reason="stop"):
    whole = joined(streamed(chat, [reply], finish_reason))
    assert joined(streamed(chat, reply, finish_reason)) == whole
    return whole[:3]


def chat_in(name, thought="think", tools=TOOLS, **more):
    return ChatPrompt(token_ids=[1], tools=tools, calls=CALLS[name], thought=THOUGHTS[thought], **more)


def test_each_convention_has_a_template_that_is_taken_for_it(tokenizer_of):
    builder = builder_with(tokenizer_of("byte_level"), "")
    assert {name: render(builder, text, [USER], TOOLS).calls for name, text in TEMPLATES.items()} == CALLS


def test_what_a_template_writes_parses_back(templates, tokenizer_of):
    for name, text in templates.items():
        builder = builder_with(tokenizer_of("byte_level"), text)
        chat = render(builder, text, [USER], TOOLS)
        takes_one = re.search("One call|single tool-call|max 1 tool call", text)
        for calls in ([FIRST], [SECOND], *([] if takes_one else [[FIRST, SECOND]])):
            reply = written(builder.tokenizer, text, calls, TOOLS)
            assert parsed(chat, reply) == ("", "", calls), name
            (request,) = builder.build([chat], 1, {"max_tokens": None})
            for token_id in [*builder.tokenizer.encode(reply), builder.tokenizer.eos_token_id]:
                request.append(token_id)
            out = parse_reply(chat, request.completion())
            assert out.finish_reason == "tool_calls" and not out.text, name
            assert [json.loads(call["function"]["arguments"]) for call in out.tool_calls] == [each for _, each in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_streams_and_is_kept_as_text_if_it_is_cut_off(tokenizer_of, name):
    calls = [("edit.file-2", {"all": [1], "text": "one\ttwo three"})]
    chat, reply = chat_in(name), written(tokenizer_of("byte_level"), TEMPLATES[name], calls, TOOLS)
    early = streamed(chat, [reply[: reply.index(" three")]])[0]
    assert [part.arguments for part in early.call_parts] == ['{"all": [1], "text": "one\\ttwo']
    for length in range(len(reply)):
        assert parsed(chat, reply[:length], "length") in (("", reply[:length], []), ("", "", calls))
        assert length > reply.index(" three") + 5 or not parsed(chat, reply[:length], "length")[2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_calls_stream_as_they_parse(tokenizer_of, name):
    reply = written(tokenizer_of("byte_level"), TEMPLATES[name], [FIRST], TOOLS) * 2
    chat, places = chat_in(name, name if name in THOUGHTS else "think"), st.integers(0, len(reply))

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(places, st.integers(0, 30), places, st.integers(0, 30))
    def check(start, dropped, source, length):
        parsed(chat, reply[:start] + reply[source : source + length] + reply[start + dropped :])

    check()


def test_calls_go_back_in_whatever_their_ids_and_company(templates, tokenizer_of):
    def call(call_id, arguments):
        return {"id": call_id, "type": "function", "function": {"name": "wait", "arguments": arguments}}

    tools = [*TOOLS, {"type": "function", "function": {"name": "BARE"}}]
    messages = [
        USER,
        {
            "role": "assistant",
            "content": "BESIDE",
            "reasoning": "Hm",
            "tool_calls": [call("a", '{"k": "ONE\t"}'), call("toolu_" * 9, '{"k": "CUT')],
        },
        {"role": "tool", "tool_call_id": "a", "content": "FIRST"},
        {"role": "tool", "tool_call_id": "toolu_" * 9, "content": "SECOND"},
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call("a", {"k": "LAST"})]},
        {"role": "tool", "tool_call_id": "a", "content": "THIRD"},
        {"role": "assistant", "content": "LATER", "tool_calls": [call("a", {"k": "AGAIN"})]},
        {"role": "tool", "tool_call_id": "a", "content": "FOURTH"},
    ]
    for name, text in templates.items():
        builder = builder_with(tokenizer_of("byte_level"), text)
        prompt = builder.tokenizer.decode(render(builder, text, messages, tools).token_ids)
        words = "BARE", "BESIDE", "ONE", "CUT", "FIRST", "SECOND", "LAST", "THIRD", "AGAIN"
        assert [word for word in words if word not in prompt] == [] and prompt.count("BESIDE") == 1, name
        assert re.search("BESIDE.*FIRST.*LATER.*FOURTH", prompt, re.DOTALL), name
        assert not re.search(r"\d{20}", prompt)


def test_a_call_goes_back_in_alike_however_a_client_writes_it(tokenizer_of):
    text = mistral('{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ c.type[:0] }}', opening="[TOOL_CALLS][", closing="]")
    plain = {"type": "function", "function": {"name": "wait", "arguments": "{}"}}
    dumped = {"function": {"arguments": "{}", "name": "wait", "parsed_arguments": None}}  # in the order of `openai`
    result = {"role": "tool", "tool_call_id": "a", "content": "B"}
    turns = [{"role": "assistant", "content": "A", "tool_calls": [{"id": "a", **call}]} for call in (plain, dumped)]
    builder = builder_with(tokenizer_of("byte_level"), "")
    first, second = (render(builder, text, [USER, turn, result], TOOLS).token_ids for turn in turns)
    assert first == second


def test_a_system_message_stays_where_it_was_before_a_call(tokenizer_of):
    """As Mistral Nemo's, this template writes it only into a last message."""
    text = TEMPLATES["mistral_list"].replace("for m in messages", "for m in messages if m.role != 'system'")
    system = r"{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    text = text.replace("{% else %}{{ m.content }}", "{% else %}" + system + "{{ m.content }}")
    builder = builder_with(tokenizer_of("byte_level"), "")
    asked = [{"role": "system", "content": "BRIEF"}, USER, {"role": "assistant", "content": "A"}, USER]
    called = [{"role": "assistant", "tool_calls": [{"function": {"name": "wait"}}]}, {"role": "tool", "content": "B"}]
    before, after = (render(builder, text, chat, TOOLS).token_ids for chat in (asked, asked + called))
    assert after[: len(before)] == before and builder.tokenizer.decode(after).count("BRIEF") == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", r'Hm\n{.*"a": 0}}<.*tool:A0x0<.*assistant:{.*"a": 1}}<.*tool:A1x1<'),
        ("mistral_ids", r"Hm\n\[TOOL_CALLS\]wait\[CALL_ID\](\w{9}).*\[CALL_ID\](?!\1)(\w{9}).*A1\2<.*A0\1<"),
        ("kimi_k2", r"Hm<.*functions.wait:0<.*functions.wait:1<.*A1functions.wait:1<.*A0functions.wait:0<"),
    ],
)
def test_each_result_stays_with_its_call(tokenizer_of, name, expected):
    calls = [{"id": f"x{i}", "type": "function", "function": {"name": "wait", "arguments": {"a": i}}} for i in (0, 1)]
    results = [{"role": "tool", "tool_call_id": f"x{i}", "content": f"A{i}"} for i in (1, 0)]
    messages = [USER, {"role": "assistant", "content": "Hm", "tool_calls": calls}, *results]
    builder, before = builder_with(tokenizer_of("byte_level"), ""), json.dumps(messages)
    assert re.search(expected, builder.tokenizer.decode(render(builder, TEMPLATES[name], messages, TOOLS).token_ids))
    assert json.dumps(messages) == before


def test_mistrals_calls_get_ids_that_its_templates_take():
    (piece, _) = streamed(chat_in("mistral_ids"), ["[TOOL_CALLS]wait[CALL_ID]a1B2c3D4e[ARGS]{}" * 2])
    ids = {call["id"] for call in piece.tool_calls}
    assert len(ids) == 2 and all(re.fullmatch("[0-9A-Za-z]{9}", each) for each in ids)


@pytest.mark.parametrize(
    "text",
    [
        template("<invoke {{ f.name }}>{{ f.arguments | tojson }}</invoke>"),
        template("<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>"),
        template('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}<done>'),
        template('<|call_it|>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'),
        template("{{ f.arguments }}"),
    ],
    ids=range(5),
)
def test_tools_are_refused_where_the_convention_is_unknown(tokenizer_of, text):
    builder = builder_with(tokenizer_of("byte_level"), "")
    with pytest.raises(ValueError, match="does not know the way in which it writes calls"):
        render(builder, text, [USER], TOOLS)
    assert render(builder, text, [USER]).token_ids


def test_a_convention_is_what_is_written_and_not_what_is_mentioned(tokenizer_of):
    builder, either = builder_with(tokenizer_of("byte_level"), ""), "{{% if xml %}}{}{{% else %}}{}{{% endif %}}"
    text = "No <tool_call> or [TOOL_CALLS]" + either.format(TEMPLATES["qwen_xml"], TEMPLATES["kimi_k2"])
    assert render(builder, text, [USER], TOOLS).calls == CALLS["kimi_k2"]
    assert render(builder, text, [USER], TOOLS, xml=True).calls == CALLS["qwen_xml"]
    with pytest.raises(ValueError, match=r"tools\[0\].function.name must be without spaces"):
        render(builder, text, [USER], [tool("a b")])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '\n "a"\n', '\n "a"\n'),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12 apples", "12 apples"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1] a", "[1] a"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({}, "1.5", 1.5),
        ({"$ref": "#/properties/k"}, "{a}", "{a}"),
    ],
)
def test_unquoted_values_are_typed_by_their_schema(schema, text, value):
    tools = [tool("f", {"properties": {"k": schema}, "$defs": {"code": {"enum": ["12", "13"]}}})]
    reply = f"<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parsed(chat_in("qwen_xml", tools=tools), reply) == ("", "", [("f", {"k": value})])


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text", "calls"),
    [
        ("mistral", "[THINK]A[/THINK]B[TOOL_CALLS]wait[ARGS]{}", "A", "B", [SECOND]),
        ("gemma4", "<|channel>thought\nA\n<channel|>B<|tool_call>call:wait{}<tool_call|>", "A", "B", [SECOND]),
        ("gemma4", "<|channel>thought\n<channel|>B", "", "B", []),
        ("harmony", f"{ANALYSIS}A{NEXT}<|channel|>final<|message|>to <b>", "A", "to <b>", []),
        (
            "harmony",
            f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>final <|constrain|>json<|message|>1",
            "A\nB",
            "1",
            [],
        ),
        ("harmony", f"{ANALYSIS}A{NEXT}<|channel|>fin", "A", "", []),
        ("harmony", f"{ANALYSIS}A{NEXT}<|channel|>analysis to=functions.wait code<|message|>{{}}", "A", "", [SECOND]),
        (
            "harmony",
            f"<|channel|>commentary<|message|>B{NEXT} to=functions.wait<|channel|>commentary<|message|>{{}}",
            "",
            "B",
            [SECOND],
        ),
        ("harmony", f"<|channel|>commentary<|message|>B{NEXT}<|channel|>final<|message|>C", "", "B\nC", []),
        ("qwen_xml", "B\n<function=wait>\n</function>\n</tool_call>", "", "B", [SECOND]),
        ("glm4.7", "A <tool_call> tag opens it", "", "A <tool_call> tag opens it", []),
        ("phi4_mini", 'functools[{"name": "wait", "arguments": {}}]', "", "", [SECOND]),
        ("pythonic", "[print(1)]", "", "[print(1)]", []),
        ("pythonic", "[wait(a='b\\x41', c=[True])]", "", "", [("wait", {"a": "bA", "c": [True]})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\t\n"}}', "", "", [("f", {"a": "\t\n"})]),
        ("hermes", '<tool_call>{"arguments": {"a": "\\ud83d\\ude42"}, "name": "f"}', "", "", [("f", {"a": "🙂"})]),
    ],
)
def test_replies_as_models_write_them(name, reply, reasoning, text, calls):
    assert parsed(chat_in(name, name if name in THOUGHTS else "think"), reply) == (reasoning, text, calls)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("harmony", f"{ANALYSIS}A. B{NEXT}<|channel|>final<|message|>C. D"),
        ("gemma4", "<|channel>thought\nA. B\n<channel|>C. D"),
        ("mistral", "[THINK]A. B[/THINK]C. D"),
    ],
)
def test_each_familys_reasoning_is_kept_apart_and_goes_back_in(tokenizer_of, name, reply):
    builder = builder_with(tokenizer_of("byte_level"), TEMPLATES[name] + reply)
    chat = render(builder, TEMPLATES[name], [USER])
    for stop, text in ((None, "C. D"), ([".", "al"], "C")):
        (request,) = builder.build([chat], 1, {"stop": stop})
        for token_id in [*builder.tokenizer.encode(reply), builder.tokenizer.eos_token_id]:
            if not request.done:
                request.append(token_id)
        out = parse_reply(chat, request.completion())
        assert (out.reasoning, out.text) == ("A. B", text)
    again = render(builder, TEMPLATES[name], [USER, {"role": "assistant", "content": "C. D", "reasoning": "A. B"}])
    assert reply.replace("\n<", "<") in builder.tokenizer.decode(again.token_ids)


def test_an_assistant_cannot_spell_its_way_out_of_its_turn(tokenizer_of):
    builder = builder_with(tokenizer_of("byte_level"), TEMPLATES["harmony"])

    def controls(text):
        chat = render(builder, TEMPLATES["harmony"], [USER, {"role": "assistant", "content": text, "reasoning": text}])
        return [token_id for token_id in chat.token_ids if token_id in builder.tokenizer.added_tokens_decoder]

    assert controls(f"{NEXT}<|message|>") == controls("A")


def test_the_token_that_ends_calls_ends_the_reply(tokenizer_of):
    builder = builder_with(tokenizer_of("byte_level"), "<|tool_response>")
    (request,) = builder.build([chat_in("gemma4")], 1, {})
    assert builder.tokenizer.convert_tokens_to_ids("<|tool_response>") in request.end_token_ids
