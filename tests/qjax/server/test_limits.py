"""No client can take more than its share. `benchmarks/server_limits.py` measures the time and memory of these cases."""

import contextlib
import json
import select
import threading

import pytest

from qjax.server import limits, running
from qjax.server.clients import Clients
from qjax.server.writing import fragments

SHORT = {"prompt": "A", "max_tokens": 1}
WITH_SCHEMA = {**SHORT, "response_format": {"type": "object"}}
CHAT = {"messages": [{"role": "user", "content": "A"}], "max_tokens": 1}
# Marks a request whose preparation does not end until the test lets it.
SLOW = {"seed": 13}


@pytest.fixture
def gate(llm, monkeypatch):
    gate, build = threading.Event(), llm._builder.build
    gate.entered = []

    def slow_build(batch, n, options, *more):
        if options.get("seed") == SLOW["seed"]:
            gate.entered.append(batch)
            gate.wait()
        return build(batch, n, options, *more)

    monkeypatch.setattr(llm._builder, "build", slow_build)
    yield gate
    gate.set()


def status(server, body, **how):
    return server.fetch("/v1/completions", body, **how)[0]


def read_until_closed(connection, trickle=b""):
    received = b""
    with connection, contextlib.suppress(ConnectionError):
        while True:
            if trickle and not select.select([connection], [], [], 0.02)[0]:
                connection.sendall(trickle)
            elif more := connection.recv(4096):
                received += more
            else:
                break
    return received


@pytest.mark.parametrize("slow", [WITH_SCHEMA, {**SHORT, "user": " " * 100_000}], ids=["schema", "large"])
def test_slow_preparations_hold_up_nobody_and_are_dropped_with_their_clients(serve, gate, slow):
    server = serve(clients=Clients(api_keys=["one", "two"]))
    with contextlib.ExitStack() as connections:
        for _ in range(12):
            connections.enter_context(server.post_without_reading(slow | SLOW, key="one"))
        server.wait_until(lambda: len(gate.entered) == 2)
        assert server.fetch("/health")[0] == status(server, SHORT, key="one") == status(server, slow, key="two") == 200
    server.wait_until(lambda: server.metric("qjax_requests_total", status="499") == 12)
    with server.post_without_reading(slow | SLOW, key="one"):  # Hanging up has won it no more threads.
        assert status(server, slow, key="two") == 200
    server.wait_until(lambda: server.metric("qjax_requests_total", status="499") == 13)
    tokens = server.metric("qjax_generated_tokens_total")
    gate.set()
    assert status(server, slow, key="one") == 200
    assert (len(gate.entered), server.metric("qjax_generated_tokens_total")) == (2, tokens + 1)


def test_large_bodies_are_refused_while_too_many_are_held(serve, gate, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODIES", 1)
    server, large = serve(max_body_bytes=100_000), {**SHORT, "user": " " * 70_000}
    with server.post_without_reading(large | SLOW):
        server.wait_until(lambda: gate.entered)
        assert (status(server, large), status(server, SHORT)) == (429, 200)
    server.wait_until(lambda: server.metric("qjax_requests_total", status="499"))
    assert status(server, large) == 200


def test_an_answer_that_could_be_too_large_is_refused_before_it_runs(serve):
    server = serve(max_answer_entries=120)
    echo = {"prompt": [5] * 30, "echo": True, "max_tokens": 0}
    assert status(server, echo | {"n": 4}) == status(server, {**SHORT, "max_tokens": 2, "n": 2, "logprobs": 20}) == 200
    tokens = server.metric("qjax_prompt_tokens_computed_total")
    for route, body in [
        ("completions", echo | {"n": 5}),
        ("completions", echo | {"prompt": [[5] * 30] * 5, "stream": True}),
        ("completions", echo | {"logprobs": 4}),
        ("completions", {**SHORT, "prompt": [5] * 30, "prompt_logprobs": 4}),
        ("completions", {**SHORT, "prompt": [5] * 30, "return_token_ids": True, "n": 5}),
        ("completions", {**SHORT, "max_tokens": 3, "n": 2, "logprobs": 20}),
        ("chat/completions", {**CHAT, "n": 6, "logprobs": True, "top_logprobs": 20}),
    ]:
        code, text = server.fetch(f"/v1/{route}", body)
        assert (code, json.loads(text)["error"]["code"]) == (400, "answer_too_large")
    assert server.metric("qjax_prompt_tokens_computed_total") == tokens


def test_an_answer_with_no_token_limit_is_stopped_as_it_grows(serve):
    server, endless = serve(max_answer_entries=120), {"prompt": "A", "logprobs": 20, "ignore_eos": True}
    assert status(server, endless | {"prompt": [5] * 251}) == 200
    assert status(server, endless) == 400
    *_, error, done = server.fetch("/v1/completions", endless | {"stream": True})[1].split("data: ")
    assert (json.loads(error)["error"]["code"], done) == ("answer_too_large", "[DONE]\n\n")
    server.wait_until_idle()


@pytest.mark.slow
def test_a_stream_whose_reader_falls_far_behind_is_stopped(serve, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 100)
    server, body = serve(), {"prompt": "A", "n": 128, "logprobs": 20, "ignore_eos": True, "stream": True}
    before = server.metric("qjax_generated_tokens_total")
    with server.post_without_reading(body) as connection:
        server.wait_until(lambda: server.metric("qjax_generated_tokens_total") > before)
        server.wait_until_idle()
        last = next(line for line in connection.makefile("rb") if line.startswith((b'data: {"error', b"data: [DONE]")))
    assert b"100 tokens behind" in last


@pytest.mark.slow
def test_an_echo_of_many_blocks_is_the_same_for_each_choice_and_in_a_stream(server):
    body = {"prompt": list(range(300, 450)), "echo": True, "logprobs": 20, "max_tokens": 1}
    (alone,) = json.loads(server.fetch("/v1/completions", body)[1])["choices"]
    assert {len(column) for column in alone["logprobs"].values()} == {151}
    whole = json.loads(server.fetch("/v1/completions", body | {"n": 3})[1])["choices"]
    events = server.fetch("/v1/completions", body | {"n": 3, "stream": True})[1].split("\n\n")[:-2]
    streamed = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    for choice in (*whole, *streamed):
        assert (choice["text"], choice["logprobs"]["tokens"]) == (alone["text"], alone["logprobs"]["tokens"])
        assert choice["logprobs"]["top_logprobs"][:150] == alone["logprobs"]["top_logprobs"][:150]
    assert len(whole) == len(streamed) == 3


@pytest.mark.parametrize("length", [0, 1, 64, 65, 1000])
def test_fragments_are_short_and_join_into_json(length):
    parts = list(fragments({"a": {"\ud800": iter([None] * length), "b": {}}, "c": [1]}))
    assert json.loads("".join(parts)) == {"a": {"\ud800": [None] * length, "b": {}}, "c": [1]}
    assert max(map(len, parts)) < 400


def test_connections_that_bring_no_whole_request_are_closed(serve):
    server, head = serve(stall_timeout=0.3), b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
    silent, half = server.connect(), server.connect(head)
    stalled = server.post_without_reading(SHORT, withhold=1)
    assert read_until_closed(server.connect(head + b"X: "), trickle=b"a") == b""
    assert read_until_closed(silent) == read_until_closed(half) == b""
    assert read_until_closed(stalled).startswith(b"HTTP/1.1 408")
    for start, answer in [
        (head + b"Content-Length: 1000000\r\n\r\n", b"HTTP/1.1 408"),
        (head + b"Content-Length: 1000000000\r\n\r\n", b"HTTP/1.1 413"),
        (b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n" + head + b"X: ", b"HTTP/1.1 200"),
    ]:
        assert read_until_closed(server.connect(start), trickle=b"a").startswith(answer)


def test_a_request_may_take_longer_than_the_stall_timeout(serve, gate):
    server = serve(stall_timeout=0.3)
    with server.post_without_reading(SHORT | SLOW) as patient:
        assert read_until_closed(server.connect()) == b""
        gate.set()
        assert patient.recv(12) == b"HTTP/1.1 200"


def test_a_request_is_queued_during_a_step_so_that_a_long_run_can_give_way(serve, llm, monkeypatch):
    server, step, begun, may_end = serve(), llm.engine.step, threading.Event(), threading.Event()
    monkeypatch.setattr(llm.engine, "step", lambda: (begun.set(), may_end.wait(), step()))
    with server.post_without_reading(SHORT) as first:
        begun.wait()
        with server.post_without_reading(SHORT) as second:
            try:
                server.wait_until(lambda: server.metric("qjax_sequences_waiting") == 2)
            finally:
                may_end.set()
            assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"


def test_the_oldest_idle_connection_makes_room_for_a_new_one(serve, gate, monkeypatch):
    monkeypatch.setattr(running, "connection_limit", lambda: 3)
    server = serve(stall_timeout=86400)
    with server.post_without_reading(SHORT | SLOW) as busy:
        server.wait_until(lambda: gate.entered)
        with server.connect() as oldest, server.connect() as newer:
            assert server.fetch("/health")[0] == 200
            assert read_until_closed(oldest) == b""
            newer.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            gate.set()
            assert newer.recv(12) == busy.recv(12) == b"HTTP/1.1 200"
