"""The `openai` client against a real process. Log-probabilities are compared with those stored from `transformers`."""

import functools
import json
import re
import runpy
import signal
import sys

import jsonschema
import numpy as np
import openai
import pytest

import qjax
from checkpoints_convert import load_tokenizer

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "a/tiny"
PROMPT = "A class definition"
CHAT = [{"role": "user", "content": "What is a class?"}]
SAMPLED = {"temperature": 1.2, "seed": 3, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "wind")]
REF_CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2800)} | {"2800": {}}
MANY_PROPERTIES = {str(i): {} for i in range(5000)}
UNENFORCEABLE = {"type": "json_schema", "json_schema": {"schema": {"not": {}}, "strict": True}}
# Far more than any test lets it finish.
ENDLESS = {"prompt": PROMPT, "n": 128, "ignore_eos": True}
ENDLESS_TOKENS = 128 * 240


@pytest.fixture(scope="module")
def tokenizer(zoo):
    return load_tokenizer(zoo / "ct-w4a16-group128")


@pytest.fixture(scope="module")
def reference(zoo):
    stored = np.load(zoo / "ct-w4a16-group128" / "expected.npz")
    return stored["input_ids"][0, :40].tolist(), stored["top_ids"][0], stored["top_logprobs"][0]


@pytest.fixture
def complete(client):
    return functools.partial(client.completions.create, model=MODEL)


@pytest.fixture
def chat(client):
    return functools.partial(client.chat.completions.create, model=MODEL)


def test_models_and_health(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    assert server.fetch("/health", key=None)[0] == 200


def test_a_completion_has_the_references_token_and_logprobs(complete, reference, tokenizer):
    token_ids, top_ids, top_logprobs = reference
    out = complete(prompt=[token_ids[:20], token_ids[:30]], max_tokens=1, logprobs=3)
    for choice, length in zip(out.choices, (20, 30), strict=True):
        best = int(top_ids[length - 1, 0])
        assert tokenizer.decode(token_ids[:length]) + choice.text == tokenizer.decode([*token_ids[:length], best])
        np.testing.assert_allclose([*choice.logprobs.top_logprobs[0].values()], top_logprobs[length - 1, :3], atol=1e-3)
        assert choice.logprobs.token_logprobs == [choice.logprobs.top_logprobs[0][choice.text]]
    assert (out.usage.prompt_tokens, out.usage.completion_tokens, out.usage.total_tokens) == (50, 2, 52)


@pytest.mark.slow
def test_echo_scores_the_prompt(complete, reference):
    token_ids, _, top_logprobs = reference
    (choice,) = complete(prompt=token_ids, max_tokens=0, echo=True, logprobs=1).choices
    assert (choice.logprobs.token_logprobs[0], choice.finish_reason) == (None, "length")
    found = [max(step.values()) for step in choice.logprobs.top_logprobs[1:]]
    np.testing.assert_allclose(found, top_logprobs[:39, 0], atol=1e-3)

    (plain,) = complete(prompt=PROMPT, max_tokens=5, logprobs=1).choices
    (choice,) = complete(prompt=PROMPT, max_tokens=5, logprobs=1, echo=True).choices
    assert (choice.text, choice.logprobs.tokens[0]) == (PROMPT + plain.text, "<s>")
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[2:]:
        assert choice.text.startswith(token, offset)
    (again,) = complete(prompt=choice.text, max_tokens=0, logprobs=1, echo=True).choices
    np.testing.assert_allclose(again.logprobs.token_logprobs[-5:], plain.logprobs.token_logprobs, atol=1e-3)


def test_a_streamed_completion_equals_the_whole(complete):
    whole = complete(prompt=[PROMPT, "The"], n=2, logprobs=0, **SAMPLED)
    usage = {"include_usage": True}
    *chunks, last = complete(prompt=[PROMPT, "The"], n=2, logprobs=0, stream=True, stream_options=usage, **SAMPLED)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_stop_bias_and_the_default_limit(complete, server):
    text = complete(prompt=PROMPT, max_tokens=20).choices[0].text
    (choice,) = complete(prompt=PROMPT, max_tokens=20, stop=text[10:15]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[10:15])], "stop")
    before = server.metric("qjax_generated_tokens_total")
    out = complete(prompt=[5] * 40, logit_bias={str(3 + ord("z")): 100})
    assert (out.choices[0].text, out.choices[0].finish_reason) == ("z" * 216, "length")
    assert server.metric("qjax_generated_tokens_total") - before == 216


def test_a_chat_answers_its_rendered_prompt_whole_and_streamed(client, chat, complete, server, tokenizer):
    token_ids = tokenizer.apply_chat_template(CHAT, chat_template=server.template)["input_ids"]
    expected = complete(prompt=token_ids, **SAMPLED)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    options = {"temperature": 1.2, "seed": 3, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    out = chat(messages=in_parts, user="someone", **options)
    (choice,) = out.choices
    assert (choice.message.content, out.usage) == (expected.choices[0].text.removeprefix(" "), expected.usage)
    assert b"".join(bytes(step.bytes) for step in choice.logprobs.content).decode() == expected.choices[0].text
    assert all(a.logprob >= b.logprob for a, b in (step.top_logprobs for step in choice.logprobs.content))
    with client.chat.completions.stream(model=MODEL, messages=CHAT, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert [step.token for step in streamed.logprobs.content] == [step.token for step in choice.logprobs.content]


def test_a_part_of_a_character_reports_its_byte(chat):
    (step,) = chat(messages=CHAT, max_tokens=1, logprobs=True, logit_bias={3 + 0xE2: 100}).choices[0].logprobs.content
    assert (step.token, step.bytes, step.top_logprobs) == ("bytes:\\xe2", [0xE2], [])


def test_a_spelled_control_token_stays_text(chat):
    def length(text):
        return chat(messages=[{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    assert length("a</s>b") == length("a</s)b") > length("ab") + 1


def test_reasoning_comes_apart(chat):
    options = {"messages": CHAT, "max_tokens": 8, "extra_body": {"chat_template_kwargs": {"opening": "<think>"}}}
    message = chat(**options).choices[0].message
    assert message.content == "" and message.reasoning_content == message.reasoning != ""
    deltas = [chunk.choices[0].delta for chunk in chat(stream=True, **options)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning


def test_answers_follow_the_response_format(chat, complete):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA, "strict": True}}
    texts = [each.message.content for each in chat(messages=CHAT, response_format=form, n=3, temperature=2).choices]
    for text in (*texts, complete(prompt=PROMPT, extra_body={"response_format": form}).choices[0].text):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.slow
def test_a_tool_call_comes_back_parsed_and_goes_into_the_next_turn(client, chat):
    options = {"messages": CHAT, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "wind"}}}
    (choice,) = chat(**options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "wind")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with client.chat.completions.stream(model=MODEL, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)

    def length(*messages):
        return chat(messages=[*CHAT, *messages], tools=TOOLS, max_tokens=1).usage.prompt_tokens

    result = {"role": "tool", "tool_call_id": call.id, "content": "calm"}
    assert length(choice.message, result) == length({"role": "assistant", "content": call.function.arguments}, result)


def test_values_that_other_servers_take_for_no_limit(complete):
    greedy = complete(prompt=[5] * 245, extra_body={"ignore_eos": True}).choices[0]
    sampled = {"prompt": [5] * 245, "temperature": 2, "seed": 1, "max_tokens": -1}
    assert complete(**sampled, top_p=0, extra_body={"ignore_eos": True}).choices[0] == greedy
    unfiltered, off = (complete(**sampled, extra_body={"ignore_eos": True, "top_k": k}) for k in (0, -1))
    assert (off.choices, off.usage.completion_tokens) == (unfiltered.choices, 11)
    assert off.choices[0] != greedy


def test_min_tokens_holds_back_the_end(complete, tokenizer):
    options = {"prompt": "A", "max_tokens": 9, "logit_bias": {tokenizer.eos_token_id: 100}}
    assert [complete(**options, extra_body={"min_tokens": least}).usage.completion_tokens for least in (0, 3)] == [1, 4]


def test_a_final_message_is_continued(chat, complete, server, tokenizer):
    messages = [*CHAT, {"role": "assistant", "content": "It is"}]
    rendered = tokenizer.apply_chat_template(messages, chat_template=server.template, continue_final_message=True)
    expected = complete(prompt=rendered["input_ids"], max_tokens=4)
    for more in ({}, {"add_generation_prompt": False}):  # vLLM needs the second
        out = chat(messages=messages, max_tokens=4, extra_body={"continue_final_message": True, **more})
        assert (out.choices[0].message.content, out.usage) == (expected.choices[0].text, expected.usage)


def test_structured_outputs_hold_the_answer(chat):
    def answer(**form):
        return chat(messages=CHAT, extra_body={"structured_outputs": form}).choices[0].message.content

    assert re.fullmatch("[0-9]{3}-x", answer(regex="[0-9]{3}-x"))
    assert answer(choice=["left", "right"], json_object=False) in ("left", "right")
    jsonschema.validate(json.loads(answer(json=json.dumps(SCHEMA))), SCHEMA)


def test_a_required_call_is_to_an_allowed_tool(chat):
    for tool in TOOLS:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        message = chat(messages=CHAT, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices[0].message
        assert [call.function.name for call in message.tool_calls] == [tool["function"]["name"]]


def test_token_ids_come_back_whole_and_streamed(chat, complete, server, tokenizer):
    prompt_ids = tokenizer.apply_chat_template(CHAT, chat_template=server.template)["input_ids"]
    options = {"extra_body": {"return_token_ids": True}, **SAMPLED}
    (text,), out = complete(prompt=prompt_ids, **options).choices, chat(messages=CHAT, **options)
    assert tokenizer.decode(prompt_ids + text.token_ids) == tokenizer.decode(prompt_ids) + text.text
    assert text.prompt_token_ids == out.prompt_token_ids == prompt_ids and out.choices[0].token_ids == text.token_ids
    chunks = list(chat(messages=CHAT, stream=True, **options))
    parts = [chunk.choices[0] for chunk in complete(prompt=prompt_ids, stream=True, **options)]
    for holders, choices in ((chunks, [chunk.choices[0] for chunk in chunks]), (parts, parts)):
        assert [getattr(each, "prompt_token_ids", None) for each in holders] == [prompt_ids] + [None] * 11
        assert [token_id for choice in choices for token_id in choice.token_ids] == text.token_ids


@pytest.mark.slow
def test_prompt_logprobs_are_the_references(chat, complete, reference):
    token_ids, top_ids, top_logprobs = reference
    (choice,) = complete(
        prompt=token_ids, max_tokens=1, echo=True, logprobs=0, extra_body={"prompt_logprobs": 2}
    ).choices
    assert choice.prompt_logprobs[0] is None and {len(step) for step in choice.logprobs.top_logprobs[1:]} == {1}
    for place, step in enumerate(choice.prompt_logprobs[1:]):
        ranked = {each["rank"]: int(key) for key, each in step.items() if each["rank"]}
        assert ranked == {1: top_ids[place, 0], 2: top_ids[place, 1]}
        assert step[str(ranked[2])]["logprob"] == pytest.approx(top_logprobs[place, 1], abs=1e-3)
        own = step[str(token_ids[place + 1])]
        assert (own["logprob"], own["decoded_token"]) == (
            choice.logprobs.token_logprobs[place + 1],
            choice.logprobs.tokens[place + 1],
        )
    out = chat(messages=CHAT, max_tokens=1, extra_body={"prompt_logprobs": 0, "return_token_ids": True})
    assert [int(key) for step in out.prompt_logprobs[1:] for key in step] == out.prompt_token_ids[1:]


def test_tokens_are_the_tokenizers_even_past_the_context(server, tokenizer):
    def post(path, **body):
        return json.loads(server.fetch(path, body)[1])

    for text in ("", "Zürich " * 100):
        ids = tokenizer.encode(text)
        expected = {"count": len(ids), "max_model_len": 256, "tokens": ids, "token_strs": None}
        assert post("/tokenize", prompt=text, model=MODEL) == expected
        assert post("/detokenize", tokens=ids) == {"prompt": tokenizer.decode(ids)}
    found = post("/tokenize", prompt=PROMPT, add_special_tokens=False, return_token_strs=True)
    assert found["token_strs"] == tokenizer.tokenize(PROMPT)
    chat = tokenizer.apply_chat_template(CHAT * 20, tools=TOOLS, chat_template=server.template)["input_ids"]
    assert post("/tokenize", messages=CHAT * 20, tools=TOOLS)["tokens"] == chat
    assert "Token id 512" in post("/detokenize", tokens=[512])["error"]["message"]
    assert "more than 256" in post("/tokenize", prompt="A" * 90_000)["error"]["message"]
    assert json.loads(server.fetch("/version")[1]) == {"version": qjax.__version__}


def test_continuous_usage_counts_each_choices_tokens(complete):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(prompt=[[5, 6], [7]], max_tokens=3, stream=True, stream_options=options)
    found = sorted((each.choices[0].index, each.usage.prompt_tokens, each.usage.completion_tokens) for each in chunks)
    assert found == [(0, 2, 1), (0, 2, 2), (0, 2, 3), (1, 1, 1), (1, 1, 2), (1, 1, 3)]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (3, 6)


def test_a_streams_first_chunk_has_its_first_token(chat, complete):
    options = {"stream": True, "max_tokens": 2, "n": 2, "logit_bias": {3 + ord("z"): 100}}
    deltas = [(each.choices[0].index, each.choices[0].delta) for each in chat(messages=CHAT, **options)]
    for index in (0, 1):
        assert [(each.role, each.content) for i, each in deltas if i == index] == [("assistant", "z"), (None, "z")]
    assert sorted(each.choices[0].text for each in complete(prompt="A", echo=True, **options)) == ["Az", "Az", "z", "z"]


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        ("completions", {"prompt": "A", "model": "other"}, 404, "'other'"),
        ("completions", {}, 400, "prompt is required"),
        ("completions", {"prompt": "A\ud800"}, 400, "lone surrogate"),
        ("completions", {"prompt": "A", "stop": "\ud800"}, 400, "lone surrogate"),
        ("completions", {"prompt": "A", "temprature": 1}, 400, "Did you mean 'temperature'?"),
        ("completions", {"prompt": "A", "maxTokens": 1}, 400, "Did you mean 'max_tokens'?"),
        ("completions", {"prompt": "A", "straem": True}, 400, "Did you mean 'stream'?"),
        ("completions", {"prompt": "A", "stream_options": {"include_usge": True}}, 400, "'include_usage'?"),
        ("completions", {"prompt": "A", "guided_json": {"a": 1}}, 400, "Use structured_outputs"),
        ("completions", {"prompt": "A", "structured_outputs": {"grammar": "a"}}, 400, "structured_outputs.grammar"),
        ("completions", {"prompt": "A", "structured_outputs": {"regex": "a", "choice": ["a"]}}, 400, "with one of"),
        ("completions", {"prompt": "A", "prompt_logprobs": 1, "stream": True}, 400, "cannot be streamed"),
        ("completions", {"prompt": "A", "prompt_logprobs": 21}, 400, "prompt_logprobs must be at most 20"),
        ("completions", {"prompt": "A", **dict.fromkeys(map(str, range(256)))}, 400, "257 fields"),
        ("completions", {"prompt": [[1], [512]]}, 400, "Token id 512"),
        ("completions", {"prompt": [1] * 256}, 400, "max_model_len=256"),
        ("completions", {"prompt": "A", "suffix": "B"}, 400, "suffix"),
        ("completions", {"prompt": "A", "min_new_tokens": 1}, 400, "'min_new_tokens' is not supported."),
        ("completions", {"prompt": "A", "best_of": 2}, 400, "best_of"),
        ("completions", {"prompt": "A", "n": 129}, 400, "n must be at most 128"),
        ("completions", {"prompt": ["A", "B"], "n": 128}, 400, "256 completions"),
        ("completions", {"prompt": "A", "logprobs": 21}, 400, "logprobs must be at most 20"),
        ("completions", {"prompt": "A", "stop": ["a"] * 17}, 400, "at most 16 strings"),
        ("completions", {"prompt": "A", "stop": "a" * 257}, 400, "256 characters"),
        ("completions", {"prompt": "A", "max_tokens": 0}, 400, "max_tokens must be at least 1"),
        ("completions", {"prompt": "A", "max_tokens": -2}, 400, "max_tokens must be at least 1"),
        ("completions", {"prompt": "A", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "A", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "A" * 90_000}, 400, "max_model_len=256"),
        ("completions", {"prompt": "A", "response_format": {"$defs": REF_CHAIN, "$ref": "#/$defs/0"}}, 400, "$ref"),
        ("completions", {"prompt": "A", "response_format": {"properties": MANY_PROPERTIES}}, 400, "properties"),
        ("completions", {"prompt": "A" * 100_000}, 413, "100000 bytes"),
        ("completions", [b" " * 60_000] * 2, 413, "100000 bytes"),
        ("completions", b"{", 400, "not valid JSON"),
        ("completions", b"\xff", 400, "not valid JSON"),
        ("completions", b"[1]", 400, "JSON object"),
        ("completions", None, 405, "GET /v1/completions"),
        ("embeddings", {}, 404, "/v1/embeddings"),
        ("responses", {}, 400, "input must be"),
        ("responses", {"input": "A", "previous_response_id": "resp_1"}, 400, "stores nothing"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, 400, "got 'item_reference'"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "got 'input_image'"),
        ("responses", {"input": "A", "tools": [{"type": "local_shell"}]}, 400, "got 'local_shell'"),
        ("responses", {"input": "A", "tools": [{"type": "funtion", "name": "f", "parameters": {}}]}, 400, "'funtion'"),
        ("responses", {"input": "A", "include": ["message.output_text.logprobs"]}, 400, "log-probabilities"),
        ("responses", {"input": "A", "background": True}, 400, "background"),
        ("responses", {"input": "A", "max_output_tokens": 0}, 400, "max_output_tokens must be"),
        ("chat/completions", {"messages": CHAT, "system": "A"}, 400, "'system' is not supported"),
        ("chat/completions", {"messages": CHAT * 257}, 400, "257 entries"),
        (
            "responses",
            {"input": "A", "tools": [{"type": "custom", "name": f"{i}"} for i in range(257)]},
            400,
            "257 entr",
        ),
        ("chat/completions", {"messages": []}, 400, "messages must be"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\udfff"}]}, 400, "lone surrogate"),
        ("chat/completions", {"messages": CHAT, "chat_template": "A"}, 400, "chat_template"),
        ("chat/completions", {"messages": CHAT, "reasoning_effort": 1}, 400, "reasoning_effort"),
        ("chat/completions", {"messages": CHAT, "echo": True}, 400, "echo"),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"messages": CHAT, "tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"messages": CHAT, "max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        ("chat/completions", {"messages": CHAT, "response_format": UNENFORCEABLE, "stream": True}, 400, '"not"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, route, body, status, named):
    found, text = server.fetch(f"/v1/{route}", body)
    error = json.loads(text)["error"]
    assert (found, error["type"], list(error)) == (
        status,
        "invalid_request_error",
        ["message", "type", "param", "code"],
    )
    assert named in error["message"]


def test_no_value_of_any_parameter_is_a_fault_of_the_server(server):
    names = "model n stream stream_options max_tokens temperature top_k seed logit_bias stop stop_token_ids ignore_eos"
    names += " logprobs response_format add_special_tokens skip_special_tokens user cache_salt min_tokens"
    names += " structured_outputs prompt_logprobs return_token_ids metadata regex choices"
    own = {
        "completions": ({"prompt": "A"}, "prompt echo best_of"),
        "chat/completions": (
            {"messages": CHAT, "tools": TOOLS[:1]},
            "messages tools tool_choice chat_template_kwargs add_generation_prompt continue_final_message",
        ),
    }
    values = [-(10**400), "\ud800", [[]], [{"role": [], "type": []}], {"type": {}, "function": {"name": []}}]
    for route, (body, more) in own.items():
        for name in f"{names} {more}".split():
            for value in values:
                status, text = server.fetch(f"/v1/{route}", {**body, "max_tokens": 1, name: value})
                assert status in (200, 400, 404), (name, value, text)


def test_the_key_guards_the_api(server):
    with server.client("wrong") as client, pytest.raises(openai.AuthenticationError) as refused:
        client.completions.create(model=MODEL, prompt="A")
    assert refused.value.code == "invalid_api_key"
    assert [server.fetch("/v1/models", key=key)[0] for key in (None, "é", server.key, "second-key")] == [
        401,
        401,
        200,
        200,
    ]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_until_its_client_disconnects(server, complete, stream):
    tokens, gone = server.metric("qjax_generated_tokens_total"), server.metric("qjax_requests_total", status="499")
    with server.post_without_reading({**ENDLESS, "stream": stream}):
        server.wait_until(lambda: server.metric("qjax_kv_pages_free") < server.metric("qjax_kv_pages"))
        with pytest.raises(openai.RateLimitError):
            complete(prompt="A", n=3, max_tokens=1)
    server.wait_until(lambda: server.metric("qjax_requests_total", status="499") == gone + 1)
    server.wait_until_idle()
    assert server.metric("qjax_generated_tokens_total") - tokens < ENDLESS_TOKENS
    assert len(complete(prompt="A", n=3, max_tokens=1).choices) == 3


@pytest.mark.slow
def test_the_example_client_prints_the_answer(server, chat, zoo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["client", f"http://127.0.0.1:{server.port}"])
    monkeypatch.setenv("QJAX_API_KEY", server.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    runpy.run_path(zoo.parents[2] / "examples" / "server_client.py")
    out = chat(messages=[{"role": "user", "content": "Name three rivers."}], max_tokens=48)
    assert capsys.readouterr().out == f"{out.choices[0].message.content}\n({out.usage.completion_tokens} tokens)\n"


@pytest.mark.slow
def test_the_server_answers_as_the_library_does(server, chat, zoo):
    options = {"n": 2, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.2, **SAMPLED}
    more = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1}
    with qjax.load(zoo / "ct-w4a16-group128", dtype="float32", max_num_seqs=1) as llm:
        expected = llm.chat(CHAT, chat_template=server.template, **options, **more)
    found = chat(messages=CHAT, extra_body=more, **options).choices
    assert [choice.message.content for choice in found] == [out.text for out in expected]


@pytest.mark.slow
def test_stalled_clients_are_dropped_and_sigterm_drains_until_interrupted(start_server):
    with start_server("--stall-timeout", 2) as server, server.client() as client:
        with server.post_without_reading({**ENDLESS, "stream": True, "logprobs": 20}):
            server.wait_until(lambda: server.metric("qjax_requests_total", status="499") == 1)
            server.wait_until_idle()
        assert server.metric("qjax_generated_tokens_total") < ENDLESS_TOKENS

        chunks = client.completions.create(
            model=MODEL, prompt=PROMPT, n=4, max_tokens=200, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        with server.post_without_reading(ENDLESS) as dropped:
            server.wait_until(lambda: server.metric("qjax_sequences_waiting") > 4)
            server.process.send_signal(signal.SIGTERM)
            reasons = [chunk.choices[0].finish_reason for chunk in chunks]
            assert (len(reasons), reasons.count("length")) == (799, 4)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 0
            assert dropped.recv(1) == b""


def test_the_process_logs_each_request(server):
    name = server.exchange("/v1/completions", {"prompt": [5, 6], "max_tokens": 3})[2]["x-request-id"]
    counts = "prompt_tokens=2 reused_tokens=0 generated_tokens=3"
    line = rf"^[-+0-9T:]+ INFO {name} 'POST /v1/completions' 200 {counts} first_token=[0-9.]+s total=[0-9.]+s$"
    assert len(server.wait_until(lambda: re.findall(line, server.log.read_text(), re.MULTILINE))) == 1
