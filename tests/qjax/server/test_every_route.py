"""What holds whatever the API: the guards, the log, the metrics and the end of a drain."""

import json
import logging
import os
import re
import subprocess
import sys

import pytest

from qjax.server import limits

SECRET = "zebra"
TEXT = SECRET * 20
CHAT = [{"role": "user", "content": TEXT}]
APIS = {
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 3},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 3},
    "/v1/messages": {"messages": CHAT, "max_tokens": 3},
}
ROUTES = APIS | {
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/tokenize": {"prompt": TEXT},
    "/detokenize": {"tokens": [5]},
}
PARTS = [{"type": "text", "text": SECRET}]
CALL = {"call_id": SECRET, "name": SECRET, "namespace": SECRET}
# A request of each new API with every kind of thing in it.
RICH = {
    "/v1/responses": {
        "instructions": SECRET,
        "input": [
            {"role": "user", "content": PARTS},
            {"type": "reasoning", "summary": PARTS},
            {"type": "function_call", "arguments": "{}", **CALL},
            {"type": "custom_tool_call", "input": SECRET, **CALL},
            {"type": "function_call_output", "call_id": SECRET, "output": SECRET},
        ],
        "tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": SECRET, "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": f"a__{SECRET}"}]},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "include": [],
    },
    "/v1/messages": {
        "system": PARTS,
        "messages": [
            {"role": "user", "content": SECRET},
            {"role": "assistant", "content": [{"type": "tool_use", "id": SECRET, "name": SECRET, "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": SECRET, "content": PARTS}]},
        ],
        "tools": [{"type": "custom", "name": SECRET, "input_schema": {}}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
        "thinking": {"type": "enabled"},
        "output_config": {"effort": "low", "format": None},
        "stop_sequences": [SECRET],
        "metadata": {"user_id": SECRET},
    },
    "/tokenize": {"messages": CHAT, "return_token_strs": True, "model": "a/tiny"},
    "/detokenize": {"tokens": [5]},
}


def spoilt(value, junk):
    """Copies of a value, each with one of its parts replaced."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in (junk, *spoilt(value[key], junk)):
            copy = value.copy()
            copy[key] = part
            yield copy


def lines_of(caplog, server, count):
    server.wait_until(lambda: len(caplog.messages) >= count)
    return [re.sub(r"=[0-9.]+s", "=Ts", line) for line in caplog.messages]


@pytest.mark.parametrize(("path", "body"), [*ROUTES.items(), ("/version", None)], ids=[*ROUTES, "version"])
def test_every_route_is_guarded(server, path, body):
    def status(body=body, key=server.key, **headers):
        found, text = server.fetch(path, body, key, {name.replace("_", "-"): each for name, each in headers.items()})
        assert found == 200 or ("type" in json.loads(text)) == path.startswith("/v1/messages")
        return found

    counted = server.metric("qjax_requests_total", status="401")
    assert status() == status(key=None, x_api_key=server.key) == status(key="wrong", x_api_key=server.key) == 200
    assert status(key=None) == status(key=None, x_api_key="wrong") == 401
    assert status(origin="https://evil.example") == status(key=None, host="evil.example") == 403
    if body is not None:
        assert server.metric("qjax_requests_total", status="401") == counted + 2
        assert (status(content_type="text/plain"), status(body | {"user": " " * 100_000})) == (415, 413)
        assert (status(body | {"model": "other"}), status(b'{"a":' + b"[" * 90_000)) == (404, 400)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_prefixes_are_kept_apart(server, path):
    def reused(fields=None, key=None, **headers):
        body = APIS[path] | {"cache_salt": path} | (fields or {})
        usage = json.loads(server.fetch(path, body, key, {"x-api-key": server.key} | headers)[1])["usage"]
        return usage.get("input_tokens_details", {}).get("cached_tokens", usage.get("cache_read_input_tokens"))

    others = [{"fields": {"metadata": {"user_id": "a"}}}, {"fields": {"user": "a"}}, {"x-api-key": "second-key"}]
    for sender in ({}, *others):
        assert [reused(**sender) for _ in range(2)] == [0, 64], sender
    assert reused(key=server.key) == 64


@pytest.mark.parametrize("path", RICH)
def test_no_part_of_a_request_is_a_fault_of_the_server_or_reaches_its_log(agent_server, caplog, path):
    caplog.set_level(logging.INFO, "qjax.server")
    assert agent_server.fetch(path, RICH[path])[0] == 200
    for junk in (None, f"{SECRET}\ud800", [[SECRET]], {"type": [SECRET]}):
        for body in spoilt(RICH[path], junk):
            assert agent_server.fetch(f"{path}?{SECRET}", body)[0] in (200, 400, 404), body
    assert "error=" in caplog.text and SECRET not in caplog.text and agent_server.key not in caplog.text


def test_a_line_of_the_log_says_what_happened_and_why(agent_server, script, caplog):
    caplog.set_level(logging.INFO, "qjax.server")
    script.replies, late = [SECRET], [*CHAT, {"role": "system", "content": SECRET}]
    agent_server.fetch("/health")
    _, text, headers = agent_server.exchange("/v1/messages", APIS["/v1/messages"])
    answer = json.loads(text)
    counts = f"prompt_tokens={answer['usage']['input_tokens']} reused_tokens=0 generated_tokens=3"
    assert lines_of(caplog, agent_server, 1) == [
        f"{headers['request-id']} 'POST /v1/messages' 200 {counts} first_token=Ts total=Ts"
    ]
    assert answer["id"][4:] == headers["request-id"][4:]
    assert agent_server.metric("qjax_time_between_tokens_seconds_count") == 2
    for path, body, key, ending in [
        (
            "/v1/chat/completions",
            {"messages": late},
            agent_server.key,
            "400 total=Ts error='The chat template failed on these messages ...'",
        ),
        (
            "/v1/responses",
            {"input": "A", "top_p": SECRET},
            agent_server.key,
            "param='top_p' error='top_p must be a finite number ...'",
        ),
        (
            "/tokenize",
            {},
            SECRET,
            "401 total=Ts code='invalid_api_key' error='The API key is missing or wrong. Send it as ...'",
        ),
        ("/a%0A%1B" + "b" * 999, None, None, "bbb' 404 total=Ts error='Not Found ...'"),
    ]:
        caplog.clear()
        agent_server.fetch(path, body, key)
        (line,) = lines_of(caplog, agent_server, 1)
        assert line.endswith(ending) and line.isprintable() and len(line) < 300


def test_a_fault_is_logged_without_its_message(agent_server, llm, monkeypatch, caplog):
    monkeypatch.setattr(llm._builder, "build", lambda *_: {}[TEXT])
    status, text = agent_server.fetch("/v1/messages", APIS["/v1/messages"])
    assert (status, json.loads(text)["error"]["type"]) == (500, "api_error")
    assert "in prepare" in caplog.text and "KeyError" in caplog.text and SECRET not in caplog.text
    caplog.clear()


def test_another_servers_field_is_no_near_miss(agent_server):
    assert agent_server.fetch("/v1/chat/completions", {"messages": CHAT, "reasoning_format": "auto"})[0] == 200


def test_unknown_fields_are_ignored_and_logged_once_within_bounds(agent_server, caplog, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGGED_NAMES", 4)
    unknown = {"speed": SECRET, "a\n\ud800" + "b" * 999: 1, "suffix": "", "length_penalty": 1.0}
    for path, body in [*ROUTES.items(), ("/v1/responses", {"input": "A", "text": dict.fromkeys("xyz", 1)})]:
        assert agent_server.fetch(path, body | unknown)[0] == 200
    names = ["speed", "a\n\ud800" + "b" * 97, "text.x", "text.y"]
    assert [line.removesuffix(" No more names will be logged.") for line in caplog.messages] == [
        f"Ignoring {name!a} in requests." for name in names
    ]


def test_a_log_that_nobody_reads_holds_up_nothing():
    code = "import logging; from qjax.server.log_output import to_standard_error\nwith to_standard_error(logging.INFO):"
    code += " [logging.getLogger('qjax.server.records').info('a' * 9999) for _ in range(99)]"
    unread, pipe = os.pipe()
    with open(unread), open(pipe, "w") as stderr:
        subprocess.run([sys.executable, "-c", code], stderr=stderr, check=True, timeout=600)


def test_a_chats_first_system_messages_are_joined_only_if_the_template_needs_it(agent_server, serve, script):
    second = {"role": "developer", "content": [{"type": "text", "text": "B"}], "name": None}
    body = {"messages": [{"role": "system", "content": "A"}, second, *CHAT]}
    assert [server.fetch("/v1/chat/completions", body)[0] for server in (agent_server, serve())] == [200, 200]
    assert "[system]\nA\n\nB" in script.prompts[0] and script.prompts[1].count("<|system|>") == 2


def test_reasoning_effort_reaches_the_template_and_outweighs_the_servers_default(serve, script):
    template = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ style }}"
    server = serve(chat_template=template, chat_template_kwargs={"enable_thinking": False, "style": "plain"})
    for path, fields, expected in [
        ("/v1/chat/completions", {}, " False plain"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"style": "bold"}}, " False bold"),
        ("/v1/chat/completions", {"reasoning_effort": "low"}, "low True plain"),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, "none False plain"),
        ("/v1/responses", {"reasoning": {"effort": "high"}}, "high True plain"),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, " False plain"),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high True plain"),
        ("/v1/messages", {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none False plain"),
    ]:
        server.fetch(path, APIS[path] | fields)
        assert script.prompts.pop() == f"{TEXT} {expected}"
    with pytest.raises(ValueError, match="cannot set 'tokenize'"):
        serve(chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize("path", APIS)
def test_a_client_that_leaves_cancels_its_request(agent_server, script, caplog, path):
    caplog.set_level(logging.INFO, "qjax.server")
    script.replies = [None]
    with agent_server.post_without_reading(APIS[path] | {"stream": True}, path=path):
        agent_server.wait_until(lambda: script.prompts)
    assert f"'POST {path}' 499 prompt_tokens=" in lines_of(caplog, agent_server, 1)[0]
    assert agent_server.metric("qjax_requests_total", status="499") == 1 and script.requests[0].cancelled


@pytest.mark.parametrize(
    ("path", "ping", "ending"),
    [
        ("/v1/chat/completions", b"", b'data: {"error":{"message":"The server is stopping'),
        ("/v1/responses", b'"response.in_progress","sequence_number":2', b"event: response.failed"),
        ("/v1/messages", b"event: ping", b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"'),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_waiting_stream_is_pinged_and_a_drain_ends_it_with_an_error(serve, script, monkeypatch, path, ping, ending):
    monkeypatch.setattr(limits, "PING_SECONDS", 0.01)
    server, script.replies = serve(drain_timeout=0), [None]
    with (
        server.post_without_reading(APIS[path] | {"stream": True}, path=path) as client,
        client.makefile("rb") as lines,
    ):
        server.wait_until(lambda: script.prompts)
        assert any(ping in line for line in lines)
        server.instance.should_exit = True
        rest = lines.read()
    assert ending in rest and b"--drain-timeout" in rest


@pytest.mark.parametrize(
    ("path", "tool", "fragment"),
    [
        ("/v1/chat/completions", {"function": {"name": "edit"}}, r'"arguments":(".*?")}}]'),
        ("/v1/responses", {"type": "function", "name": "edit"}, r'arguments.delta".*"delta":(".*")'),
        ("/v1/messages", {"name": "edit", "input_schema": {}}, r'"partial_json":(".*")'),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_calls_arguments_arrive_before_it_ends(agent_server, script, path, tool, fragment):
    script.replies, script.ends, arguments = [script.call("edit", text="A long edit").partition('"}')[0]], False, ""
    body = {key: value for key, value in APIS[path].items() if "max" not in key} | {"tools": [tool], "stream": True}
    with agent_server.post_without_reading(body, path=path) as client, client.makefile() as lines:
        while "A long edit" not in arguments:
            arguments += "".join(map(json.loads, re.findall(fragment, next(lines))))
        assert json.loads(f'{arguments}"}}') == {"text": "A long edit"} and not script.requests[0].done
