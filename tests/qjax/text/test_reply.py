import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints_convert import GenerationDefaults
from qjax.engine.request_builder import RequestBuilder
from qjax.text.outputs import Completion, Piece
from qjax.text.prompts import ChatPrompt
from qjax.text.reply import ReplyParser, parse_reply

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
F, G = '{"name": "f", "arguments": {"x": "é"}}', '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"x": "é"}), ("g", {})


def whole(text, finish_reason="stop", **prompt):
    completion = Completion(text=text, token_ids=[], prompt_token_ids=[1], finish_reason=finish_reason)
    return parse_reply(ChatPrompt(token_ids=[1], **prompt), completion)


def calls_of(out):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in out.tool_calls]


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>\n", "", [CALL_F]),
        (f"Wait.\n<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>\nDone. ", "Wait.\nDone. ", [CALL_F, CALL_G]),
        (f"<tool_call>{F}", "", [CALL_F]),
        ('<tool_call>{"name": "g"}</tool_call>', "", [CALL_G]),
        ('<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', "", [("f", {"x": 1})]),
        (
            '<tool_call>{"name": "f", "arguments": {"x": "</tool_call>"}}</tool_call>',
            "",
            [("f", {"x": "</tool_call>"})],
        ),
        (f'<tool_call>{{"a</tool_call><tool_call>{F}</tool_call>', '<tool_call>{"a</tool_call>', [CALL_F]),
        (f"\n{G}", "", [CALL_G]),
        (f"{G}; {F}", "", [CALL_G, CALL_F]),
        ('{"type": "function", "name": "g", "parameters": {}}', "", [CALL_G]),
        (f"Looking. <|python_tag|>{G}", "Looking.", [CALL_G]),
        ('<|python_tag|>search.call(query="a b", n=2)', "", [("search", {"query": "a b", "n": 2})]),
    ],
)
def test_calls_are_parsed(reply, text, calls):
    out = whole(reply, tools=TOOLS)
    assert (out.text, calls_of(out), out.finish_reason) == (text, calls, "tool_calls")
    assert len({call["id"] for call in out.tool_calls}) == len(calls)
    assert whole(reply, "length", tools=TOOLS).finish_reason == "length"
    assert (whole(reply).text, whole(reply).tool_calls) == (reply, [])


@pytest.mark.parametrize(
    "reply",
    [
        " An answer <tool_ ",
        "<tool_call>\n{not json}\n</tool_call>\n",
        '<tool_call>{"name": "f", "arguments": {"x": ',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "f", "x": 1}</tool_call>',
        "<tool_call>" + "[" * 100_000,
        '{"name": "Ada", "parameters": {}}',
        '{"name": "f"}',
        f"{G} is how to call it",
        "<|python_tag|>print(1)",
        "<|python_tag|>search.call(query=open('x'))",
        "A stray </think> and a late <think>",
    ],
    ids=lambda reply: reply[:50],
)
def test_what_is_not_a_call_stays_text(reply):
    out = whole(reply, tools=TOOLS)
    assert (out.text, out.reasoning, out.tool_calls, out.finish_reason) == (reply, "", [], "stop")


@pytest.mark.parametrize(
    ("reply", "state", "reasoning", "text"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC\n", "possible", "A\n\nB", "C\n"),
        ("A</think>B</think>", "open", "A", "B</think>"),
        ("\n<think>A</think>B", "open", "A", "B"),
        ("<think>\n\n</think>\n\nB", "none", "", "B"),
        ("<think>cut at </thi", "possible", "cut at </thi", ""),
        ("<thin", "possible", "", "<thin"),
        (f"<think><tool_call>{F}</tool_call></think>B", "possible", f"<tool_call>{F}</tool_call>", "B"),
    ],
)
def test_reasoning_is_kept_apart(reply, state, reasoning, text):
    out = whole(reply, reasoning=state, tools=TOOLS)
    assert (out.reasoning, out.text, out.tool_calls) == (reasoning, text, [])


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", F, G, *' \n<{";a', "</", "<t"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    fragments=st.lists(st.sampled_from([*FRAGMENTS, f"<tool_call>{F}</tool_call>"]), max_size=12),
    sizes=st.lists(st.integers(0, 12)),
    tools=st.sampled_from([(), TOOLS]),
    reasoning=st.sampled_from(["open", "none"]),
)
def test_any_split_streams_the_whole_reply(fragments, sizes, tools, reasoning):
    reply = rest = "".join(fragments)
    parser, pieces = ReplyParser(ChatPrompt(token_ids=[1], tools=tools, reasoning=reasoning)), []
    while rest:
        size = sizes.pop() if sizes else 1
        pieces.append(parser.parse(Piece(text=rest[:size], token_ids=[])))
        rest = rest[size:]
    pieces.append(parser.parse(Piece(text="", token_ids=[], finish_reason="stop")))

    out = whole(reply, tools=tools, reasoning=reasoning)
    assert "".join(piece.text for piece in pieces) == out.text
    assert "".join(piece.reasoning for piece in pieces) == out.reasoning
    assert [call for piece in pieces for call in piece.tool_calls] == out.tool_calls
    assert pieces[-1].finish_reason == out.finish_reason
    assert (out.reasoning + out.text).count('"name"') + len(out.tool_calls) == reply.count('"name"')


def test_text_is_released_as_soon_as_it_is_certain():
    parser = ReplyParser(ChatPrompt(token_ids=[1], tools=TOOLS))
    texts = ["<think>A", " <", "b</think>C", " <tool", f"_call>{F}</tool_call>"]
    pieces = [parser.parse(Piece(text=text, token_ids=[])) for text in texts]
    released = [(piece.reasoning, piece.text, len(piece.tool_calls)) for piece in pieces]
    assert released == [("A", "", 0), ("", "", 0), (" <b", "C", 0), ("", "", 0), ("", "", 1)]


@pytest.mark.parametrize("markers", [None, "ordinary", "special"])
@pytest.mark.parametrize("call", [f"<tool_call>{F}</tool_call>", f"<|python_tag|>{F}"])
def test_markers_reach_the_parser_whatever_kind_of_token_they_are(tokenizer_of, markers, call):
    tokenizer = tokenizer_of("byte_level", markers)
    builder = RequestBuilder(tokenizer, GenerationDefaults(), vocab_size=512, max_model_len=256)
    chat = ChatPrompt(token_ids=[1], tools=TOOLS)
    (request,) = builder.build([chat], 1, {})
    for token_id in [*tokenizer.encode(f"<think>A</think>B<|im_start|>{call}"), tokenizer.eos_token_id]:
        request.append(token_id)
    out = parse_reply(chat, request.completion())
    assert (out.reasoning, out.text, calls_of(out)) == ("A", "B", [CALL_F])


def test_a_completion_displays_with_its_text_escaped():
    attack = "<img src=x onerror=alert(1)>"
    call = json.dumps({"name": attack, "arguments": {attack: 1}})
    out = whole(f"<think>{attack}</think>{attack}<tool_call>{call}</tool_call>", tools=TOOLS)
    assert "<img" not in out._repr_html_()
    assert out._repr_html_().count("&lt;img src=x onerror=alert(1)&gt;") == 4
    long = Completion(text="A", token_ids=[1] * 999, prompt_token_ids=[2] * 999, finish_reason="length")
    assert repr(long).startswith("Completion(text='A', finish_reason='length'") and len(repr(long)) < 200
