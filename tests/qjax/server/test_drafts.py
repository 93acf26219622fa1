"""Each API's usage, and the metrics, count drafts."""

import json

import pytest

import qjax


@pytest.mark.slow
def test_usage_and_metrics_count_drafts(zoo, serve):
    source, messages = zoo / "ct-w4a16-group128", [{"role": "user", "content": "Hi"}]
    with qjax.load(source, dtype="float32", max_num_seqs=1, max_model_len=256, draft=source) as llm:
        server, found = serve(llm=llm), []
        for path, body, details in [
            ("chat/completions", {"messages": messages, "max_tokens": 20}, "completion_tokens_details"),
            ("responses", {"input": messages, "max_output_tokens": 20}, "output_tokens_details"),
            ("messages", {"messages": messages, "max_tokens": 20}, None),
        ]:
            usage = json.loads(server.exchange(f"/v1/{path}", {"model": "a/tiny", "temperature": 0, **body})[1])[
                "usage"
            ]
            found.append([usage.get(details, usage)[f"{of}_tokens"] for of in ("drafted", "accepted")])
        drafted, accepted = found[0]
        assert found == [found[0]] * 3 and drafted >= accepted > 10  # it drafts for itself
        assert f"qjax_accepted_tokens_total {3 * accepted}.0" in server.exchange("/metrics")[1]
