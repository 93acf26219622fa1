"""Where a completion ends, with the tokens given by hand."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints_convert import GenerationDefaults
from qjax.engine.request_builder import RequestBuilder
from qjax.text.prompts import ChatPrompt
from qjax.text.reply import parse_reply


@functools.cache
def builder_for(tokenizer, max_model_len=512):
    return RequestBuilder(tokenizer, GenerationDefaults(), vocab_size=530, max_model_len=max_model_len)


def recite(tokenizer, reply, prompt=(5,), **options):
    """The result if the model writes `reply`, as text or ids, and then its end token."""
    (request,) = builder_for(tokenizer).build([prompt], 1, options)
    token_ids = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    for token_id in [*token_ids, tokenizer.eos_token_id]:
        if not request.done:
            request.append(token_id)
    return parse_reply(prompt, request.completion()) if isinstance(prompt, ChatPrompt) else request.completion()


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "A\n"),
        ("\n<|im_start|>user", "A"),
        ("<|im_start|>system", "A\nuser B"),
        ("start", "A\nuser B"),
        ("\nuser", "A"),
    ],
)
def test_a_stop_string_may_spell_a_skipped_token(tokenizer_of, stop, text):
    assert recite(tokenizer_of("byte_level"), "A\n<|im_start|>user B", stop=stop).text == text


def test_a_stop_string_matches_a_token_that_is_spelled_out(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    spelled = tokenizer.encode("A<|im_start|>B", split_special_tokens=True)
    assert recite(tokenizer, spelled, stop="<|im_start|>").text == "A"


@pytest.mark.parametrize("markers", [None, "ordinary", "special"])
@pytest.mark.parametrize("state", ["open", "possible"])
def test_stop_cuts_the_answer_and_nothing_else(tokenizer_of, markers, state):
    tokenizer, chat = tokenizer_of("byte_level", markers), ChatPrompt(token_ids=[5], reasoning=state)
    reply = "\n<think>" * (state == "possible") + "\nA\n\nB\n</think>\n\nC\n\nD"
    out = recite(tokenizer, reply, chat, stop="\n")
    assert (out.reasoning, out.text) == ("A\n\nB", "C")
    out = recite(tokenizer, reply, chat, stop="</think>")
    assert (out.reasoning, out.text) == ("A\n\nB", "")

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(
        st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", " ", "a", "b"]), max_size=9).map("".join),
        st.sampled_from(["\n", "\n\n", "a", "ab", " a", "<", "k>"]),
    )
    def check(reply, stop):
        whole, out = recite(tokenizer, reply, chat), recite(tokenizer, reply, chat, stop=stop)
        assert (out.reasoning, out.text) == (whole.reasoning, whole.text.partition(stop)[0])

    check()


def test_nothing_ends_a_completion_before_min_tokens(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    a, b, end = *tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id
    texts = [recite(tokenizer, [a, b, a, b], stop="ab", min_tokens=count).text for count in range(5)]
    assert texts == ["", "", "ab", "ab", "abab"]
    assert recite(tokenizer, [a, b, b], stop=["a", "abc"], min_tokens=1).text == "abb"
    assert recite(tokenizer, [a, end, b], stop_token_ids=[a], min_tokens=2).token_ids == [a, end, b, end]
    assert recite(tokenizer, [a, b], stop="b", min_tokens=2, max_tokens=2).finish_reason == "length"


def continued(tokenizer, begun, reply, opening="", **options):
    template = "{{ messages[0].content }}\n" + opening + "{{ messages[1].content }}<END>"
    messages = [{"role": "user", "content": "Use <think>"}, {"role": "assistant", "content": begun}]
    options["continue_final_message"] = True
    chat = builder_for(tokenizer).render(messages, options, tools=None, template=template, variables=None)
    assert tokenizer.decode(chat.token_ids).endswith(begun)
    out = recite(tokenizer, reply, chat, **options)
    return out.reasoning, out.text


def test_a_continued_message_keeps_its_leading_space(tokenizer_of):
    tokenizer = tokenizer_of("sentencepiece")  # which puts a space before what it encodes
    assert continued(tokenizer, "It is", "the end", "AI: ") == ("", " the end")
    assert continued(tokenizer, "", "the end", "AI:") == ("", "the end")


@pytest.mark.parametrize("markers", [None, "special"])
@pytest.mark.parametrize(
    ("opening", "begun", "expected"),
    [
        ("AI: ", "<think>Let", (" me. See", "A")),
        ("AI: <think>\n", "Let", (" me. See", "A")),
        ("AI: <think></think>", "<think>", ("me. See", "A")),
        ("AI: ", "<think>Hm</think>Let", ("", " me")),
        ("AI: <think></think>", "Let", ("", " me")),
        ("AI: ", "Write <think> and let", ("", " me")),
    ],
)
def test_a_continued_thought_stays_reasoning(tokenizer_of, markers, opening, begun, expected):
    tokenizer = tokenizer_of("byte_level", markers)
    assert continued(tokenizer, begun, " me. See</think>\nA. B", opening, stop=".") == expected


@pytest.mark.parametrize("unit", [" ", "the ", "é🙂", "<|im_end|>"])
def test_a_long_prompt_that_just_fits_is_accepted(tokenizer_of, unit):
    tokenizer = tokenizer_of("byte_level")
    text = unit * (70_000 // len(unit))
    token_ids = tokenizer.encode(text)
    assert builder_for(tokenizer, len(token_ids) + 1).encode(text, "it") == token_ids
