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


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_it_answers_and_counts_as_a_chat_does(server):
    options = {"temperature": 1.2, "top_k": 20, "seed": 3, "max_tokens": 12, "cache_salt": "its own"}
    system = {"role": "system", "content": "Be brief. " * 12}
    chat = post(server, "/v1/chat/completions", messages=[system, *CHAT], **options)
    out, count = (post(server, path, system=system["content"], **options) for path in (PATH, f"{PATH}/count_tokens"))
    assert (out["content"], out["stop_reason"]) == ([text(chat["choices"][0]["message"]["content"])], "max_tokens")
    assert count == {"input_tokens": chat["usage"]["prompt_tokens"]}
    used = [out["usage"][f"{name}_tokens"] for name in ("input", "cache_read_input", "output")]
    assert used == [count["input_tokens"] - 64, 64, 12]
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
    ],
)
def test_the_stop_sequence_is_named(agent_server, script, reply, ending, answer):
    script.replies = [reply]
    out = post(agent_server, stop_sequences=["END", "é!"])
    assert (out["stop_reason"], out["stop_sequence"], out["content"][-1]) == (*ending, text(answer))


def test_a_last_message_of_the_assistants_is_continued(agent_server, script):
    script.replies = [" wet."]
    assert post(agent_server, messages=[*CHAT, {"role": "assistant", "content": "It is"}])["content"] == [text(" wet.")]
    assert script.prompts[0].endswith("[assistant]\nIt is")


def test_a_session_in_the_shape_of_claude_codes(agent_server, script, caplog):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = {
        "model": MODEL,
        "max_tokens": 32000,
        "messages": [{"role": "user", "content": [text("<system-reminder>"), text("Weather?", **cached)]}],
        "tools": [TOOLS[0] | {"defer_loading": True, **cached}, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    headers = {"x-api-key": agent_server.key, "anthropic-version": "2023-06-01", "anthropic-beta": "a-1,b-2"}

    def turn(stamp):
        system = [text(f"x-anthropic-billing-header: cc_version=2; cch={stamp};"), text("You write code.", **cached)]
        return agent_server.events(f"{PATH}?beta=true", body | {"system": system}, key=None, headers=headers)

    script.replies = [f"<think>Hm.</think>{script.call('rain', city='Oslo')}", "Unknown."]
    events = turn("a")
    kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 2,
        "message_delta",
        "message_stop",
    ]
    assert events[-2]["delta"]["stop_reason"] == "tool_use"
    thought, call = (event["content_block"] for event in events if "content_block" in event)
    call["input"] = json.loads("".join(event.get("delta", {}).get("partial_json", "") for event in events))
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [text("No data")], "is_error": True}
    body["messages"] += [
        {"role": "assistant", "content": [thought | {"thinking": "Hm."}, call]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [text("9 tokens left", **cached)]},
    ]
    assert turn("b")[-2]["delta"]["stop_reason"] == "end_turn"
    first, second = script.prompts
    assert "[system]\nYou write code." in first and "<system-reminder>\nWeather?" in first
    assert second.startswith(f"{first}<think>Hm.</think>{script.call('rain', city='Oslo')}")
    assert f"[tool{call['id']}]\nError:\nNo data\n\n9 tokens left" in second
    assert caplog.messages == [
        f"Ignoring {name!r} in requests." for name in ("context_management", "tools of type web_search_20250305")
    ]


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
