"""Anthropic's Messages API, through the `anthropic` package, whose own types check answers and events."""

import json

import pytest

MODEL = "a/tiny"
PATH = "/v1/messages"
CHAT = [{"role": "user", "content": "Why?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "description": "Of a city.", "input_schema": CITY} for name in ("rain", "wind")]


def post(server, path=PATH, **body):
    return json.loads(server.fetch(path, {"messages": CHAT, **body})[1])


def text(words):
    return {"type": "text", "text": words}


def test_it_answers_and_counts_as_a_chat_does(server):
    options = {"temperature": 1.2, "top_k": 20, "seed": 3, "max_tokens": 12, "cache_salt": "its own"}
    system = {"role": "system", "content": "Be brief. " * 12}
    chat = post(server, "/v1/chat/completions", messages=[system, *CHAT], **options)
    out, count = (post(server, path, system=system["content"], **options) for path in (PATH, f"{PATH}/count_tokens"))
    assert (out["content"], out["stop_reason"]) == ([text(chat["choices"][0]["message"]["content"])], "max_tokens")
    assert count == {"input_tokens": chat["usage"]["prompt_tokens"]}
    used = [out["usage"][f"{name}_tokens"] for name in ("input", "cache_read_input", "output")]
    assert used == [count["input_tokens"] - 128, 128, 12]
    assert (
        post(server, system="A" * 200, max_tokens=999, ignore_eos=True)["stop_reason"]
        == "model_context_window_exceeded"
    )


def test_formats_and_tool_choices_are_enforced(server):
    (block,) = post(server, output_config={"format": {"type": "json_schema", "schema": CITY}})["content"]
    assert json.loads(block["text"]) == {"city": "Oslo"}
    for tools, choice in ((TOOLS, {"type": "tool", "name": "wind"}), (TOOLS[1:], {"type": "any"})):
        out = post(server, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
        assert [(each["name"], each["input"]) for each in out["content"]] == [("wind", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("reply", "ending", "answer"),
    [
        ("One. Two", ("end_turn", None), "One. Two"),
        ("", ("end_turn", None), ""),
        ("<think>END</think>One é! END", ("stop_sequence", "é!"), "One "),
        ("One! END", ("stop_sequence", "END"), "One! "),
        ("\tOne", ("stop_sequence", "\t"), ""),  # Only the next token shows that no thought begins.
    ],
)
def test_the_stop_sequence_is_named(agent_server, script, reply, ending, answer):
    script.replies = [reply]
    out = post(agent_server, stop_sequences=["END", "é!", "\t"])
    assert (out["stop_reason"], out["stop_sequence"], out["content"][-1]) == (*ending, text(answer))


def test_half_a_call_never_passes_for_a_whole_one(agent_server, script):
    body = {"messages": CHAT, "tools": TOOLS}
    script.replies = [script.call("rain", city="Oslo").replace('"}', '", oops')] * 3
    assert [block["type"] for block in post(agent_server, **body)["content"]] == ["text"]
    assert agent_server.events(PATH, body | {"max_tokens": 55})[-2]["delta"]["stop_reason"] == "max_tokens"
    events = agent_server.events(PATH, body)
    assert "malformed" in events[-1]["error"]["message"] and "content_block_stop" not in str(events)


def test_a_last_message_of_the_assistants_is_continued(agent_server, script):
    script.replies = [" wet."]
    assert post(agent_server, messages=[*CHAT, {"role": "assistant", "content": "It is"}])["content"] == [text(" wet.")]
    assert script.prompts[0].endswith("[assistant]\nIt is")


@pytest.mark.parametrize(
    ("body", "status", "kind", "named"),
    [
        ({"model": "other"}, 404, "not_found_error", "'other'"),
        ({"system": "A" * 300}, 400, "invalid_request_error", "prompt is too long"),
        ({"system": "A" * 100_000}, 413, "request_too_large", "100000 bytes"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "got 'image'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "input_schema"),
        ({"stop_sequence": ["a"]}, 400, "invalid_request_error", "Did you mean 'stop_sequences'?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_in_anthropics_shape(server, body, status, kind, named):
    found, answer = server.fetch(PATH, {"messages": CHAT, **body})
    message = json.loads(answer)["error"]["message"]
    assert (found, json.loads(answer)) == (status, {"type": "error", "error": {"type": kind, "message": message}})
    assert named in message


@pytest.mark.slow
def test_the_anthropic_package_reads_the_same_whole_and_streamed(agent_server, script):
    import anthropic
    import pydantic

    script.replies = [f"<think>Hm.</think>Looking.{script.call('rain', city='Oslo') * 2}"] * 3
    options = {"model": MODEL, "messages": CHAT, "tools": TOOLS}
    with agent_server.anthropic() as client:
        whole = anthropic.types.Message.model_validate(client.messages.create(max_tokens=999, **options).to_dict())
        with client.messages.stream(max_tokens=999, **options) as stream:
            streamed = stream.get_final_message()
        assert client.messages.count_tokens(**options).input_tokens == whole.usage.input_tokens
        assert [model.id for model in client.models.list()] == [MODEL]
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert streamed.to_dict(exclude_none=True) | {"id": whole.id} == whole.to_dict(exclude_none=True)
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(
        agent_server.events(PATH, options)
    )
    with agent_server.anthropic("wrong") as client, pytest.raises(anthropic.AuthenticationError) as refused:
        client.messages.create(max_tokens=1, **options)
    assert refused.value.request_id.startswith("req_")
