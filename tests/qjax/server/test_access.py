"""Who may use the server, and what one client can learn of another."""

import json
import sys

import pytest

from qjax.server.browsers import Sites
from qjax.server.clients import Clients

SHORT = {"prompt": "A", "max_tokens": 1}
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"}
REBOUND = {"Host": "evil.example:8000", **BROWSER}
FORWARDED = {"X-Forwarded-For": "192.0.2.1"}


def status(server, headers, body=SHORT, key=None):
    return server.fetch("/v1/models" if body is None else "/v1/completions", body, key, headers)[0]


def reused(server, token, fields=None, **how):
    body = {"prompt": [token] * 70, "max_tokens": 1, **(fields or {})}
    return json.loads(server.fetch("/v1/completions", body, **how)[1])["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def test_a_prefix_is_reused_only_by_whoever_sent_it(server):
    others = [{"fields": {name: "other"}} for name in ("user", "prompt_cache_key", "cache_salt", "safety_identifier")]
    others += [{"key": "second-key"}, {"headers": FORWARDED}, {"headers": {"X-Real-IP": "192.0.2.1"}}]
    others += [{"headers": {"Forwarded": "for=192.0.2.1"}}]
    for sender in ({}, *others):
        assert [reused(server, 7, **sender) for _ in range(2)] == [0, 64], sender


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_no_header_gives_a_client_anothers_address(server):
    assert [reused(server, 8, source="127.0.0.2") for _ in range(2)] == [0, 64]
    assert reused(server, 8) == reused(server, 8, headers={"X-Forwarded-For": "127.0.0.2"}) == 0
    assert reused(server, 8, headers=FORWARDED) == reused(server, 8, headers=FORWARDED, source="127.0.0.2") == 0


def test_credentials_keep_prefixes_apart_even_if_none_is_needed(serve):
    server = serve()
    assert [reused(server, 9, key=key) for key in ("a", "b", None, "a")] == [0, 0, 0, 64]


def test_shared_prefixes_are_kept_apart_by_their_salt_alone(serve):
    server = serve(clients=Clients(share_prefixes=True))
    assert reused(server, 10, key="a") == 0
    assert (reused(server, 10, {"user": "b"}, key="b"), reused(server, 10, {"cache_salt": "c"}, key="a")) == (64, 0)


def test_metrics_count_prompt_tokens_only_for_a_key(server):
    with_key, without = (server.fetch("/metrics", key=key)[1] for key in (server.key, None))
    assert "qjax_prompt_tokens_reused_total" in with_key and "qjax_prompt_tokens_computed_total" in with_key
    assert "qjax_kv_pages_free" in without and "qjax_prompt" not in without


@pytest.mark.parametrize("is_exposed", [False, True])
def test_pages_are_refused_and_programs_are_not(serve, is_exposed):
    server = serve(sites=Sites(is_exposed=is_exposed))
    for origin in ("https://evil.example", "null", "http://localhost:1", "http://127.0.0.1.evil.example"):
        assert status(server, {"Origin": origin}) == status(server, {"Origin": origin}, None) == 403
    for added in ({}, FORWARDED):  # A page may add headers to a request for its own site.
        assert status(server, REBOUND | added | {"Origin": "http://evil.example:8000"}) == 403
        assert status(server, REBOUND | added, None) == server.fetch("/metrics", headers=REBOUND | added)[0] == 403
    assert status(server, {"Host": "evil.local", "Origin": "http://evil.local"}) == 403
    for kind in ("text/plain", "Text/Plain;charset=UTF-8", "multipart/form-data; boundary=a"):
        assert status(server, {"Content-Type": kind}) == 415

    for kind in ("application/json; charset=utf-8", "application/x-www-form-urlencoded"):
        assert status(server, {"Content-Type": kind}) == 200
    for host in (
        "localhost:1",
        "LOCALHOST.",
        "[::1]:8000",
        "192.0.2.1",
        "qjax:8000",
        "host.docker.internal",
        "a.local",
    ):
        assert status(server, {"Host": host, **BROWSER}, None) == 200, host
    assert status(server, {"Host": "localhost:1", "Origin": "http://localhost:1"}) == 200
    for body in (SHORT, None):
        assert status(server, {"Host": "llm.example.com", **FORWARDED}, body) == 200
        for host in ("gpu1.example.com", "localhost.evil.example", "qjax.default.svc"):
            assert status(server, {"Host": host}, body) == (200 if is_exposed else 403), host


def test_a_key_or_a_flag_admits_a_public_name(server):
    def metrics(host, key):
        return server.fetch("/metrics", None, key, {"Host": host, **BROWSER})[0]

    assert [metrics("any.example", key) for key in (server.key, "wrong")] == [200, 403]
    assert [metrics(host, None) for host in ("LLM.example:8", "other.example", "app.example")] == [200] * 3


def test_an_allowed_origin_gets_cors(server):
    ours, foreign = {"Origin": "https://app.example"}, {"Origin": "https://app.example.evil.example"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    code, _, headers = server.exchange("/v1/completions", None, None, ours | asked, "OPTIONS")
    assert (code, headers["Access-Control-Allow-Headers"]) == (200, "authorization,x-stainless-os")
    for body, key, expected in (
        (SHORT, server.key, 200),
        (SHORT | {"stream": True}, server.key, 200),
        (SHORT, "", 401),
    ):
        code, _, headers = server.exchange("/v1/completions", body, key, ours)
        assert (code, headers["Access-Control-Allow-Origin"]) == (expected, "https://app.example")
    for body, method in ((None, "OPTIONS"), (SHORT, "POST")):
        code, text, headers = server.exchange("/v1/completions", body, headers=foreign | asked, method=method)
        assert (code, headers["Access-Control-Allow-Origin"]) == (403, None)
        assert "--allowed-origins" in json.loads(text)["error"]["message"]


def test_a_star_allows_every_origin_and_name(serve):
    server = serve(sites=Sites(origins=["*"], hosts=["*"]))
    assert status(server, {"Origin": "https://any.example"}) == status(server, REBOUND, None) == 200
