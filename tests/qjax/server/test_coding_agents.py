"""Sessions in the shapes that coding agents send.

Codex's is from its source: `ResponsesApiRequest`, `ToolSpec` and `ResponseItem` in openai/codex.
"""

import json

import pytest

from qjax.server.apis import messages, responses
from qjax.server.models import Model
from qjax.server.planning import Planner

PATCH = '*** Begin Patch\n+"é" \\ 😀\t\n*** End Patch'
# Codex reads each item into a type of its own, and so sends back only these fields.
KEPT = {
    "reasoning": ("summary", "content", "encrypted_content"),
    "message": ("role", "content"),
    "function_call": ("name", "namespace", "arguments", "call_id"),
    "custom_tool_call": ("status", "call_id", "name", "input"),
}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def schema(**properties):
    return {"type": "object", "properties": properties, "required": [*properties][:1], "additionalProperties": False}


def function(name, **properties):
    return {"type": "function", "name": name, "description": "", "strict": False, "parameters": schema(**properties)}


def said(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def codex_request():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    return {
        "model": "a/tiny",
        "instructions": "You write code.",
        "input": [said("developer", "Sandboxed.", "No network."), said("user", "<cwd>"), said("user", "Fix it.")],
        "tools": [
            function("exec_command", cmd={"type": "string"}, yield_time_ms={"type": "number"}),
            function("update_plan", plan={"type": "array", "items": schema(step={"type": "string"})}),
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
            {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [function("rain", city={})]},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "service_tier": "priority",
        "prompt_cache_key": "a-session",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def claude_code_request(stamp="a"):
    return {
        "model": "a/tiny",
        "max_tokens": 32000,
        "system": [text(f"x-anthropic-billing-header: cc_version=2; cch={stamp};"), text("You write code.", **CACHED)],
        "messages": [{"role": "user", "content": [text("<system-reminder>"), text("Weather?", **CACHED)]}],
        "tools": [
            {"name": "rain", "description": "Does.", "input_schema": schema(city={"type": "string"}), **CACHED},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def test_a_session_of_codexs(agent_server, script, caplog):
    body, call = codex_request(), script.call
    calls = [call("exec_command", cmd="ls"), call("apply_patch", input=PATCH), call("mcp__sky__rain", city="Oslo")]
    script.replies = [f"<think>Hm.</think>Looking.{calls[0]}", *calls[1:], "Done."]

    def turn(*items):
        body["input"] += items
        events = agent_server.events("/v1/responses", body, headers={"Accept": "text/event-stream"})
        assert events[-1]["type"] == "response.completed"
        for item in (event["item"] for event in events if event["type"] == "response.output_item.done"):
            body["input"].append({key: item.get(key) for key in ("type", *KEPT[item["type"]])})
        return body["input"][-1]

    def output(call, output):
        return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}

    command = turn()
    assert (command["name"], json.loads(command["arguments"])) == ("exec_command", {"cmd": "ls"})
    patch = turn(output(command, "a.py"))
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    rain = turn(output(patch, "Patched."))
    assert (rain["type"], rain["namespace"], rain["name"]) == ("function_call", "mcp__sky__", "rain")
    last = turn(output(rain, said("", "9 mm")["content"]), said("developer", "Network is on."))
    assert last["content"][0]["text"] == "Done."

    expected = ["start: PATCH", "[system]\nYou write code.\n\nSandboxed.\nNo network.", "<cwd>\n\nFix it.", "Hm."]
    expected += [f"Looking.{calls[0]}", "a.py", calls[1], "Patched.", calls[2], "9 mm\n\nNetwork is on."]
    places = list(map(script.prompts[3].index, expected))
    assert places == sorted(places) and script.prompts[3].startswith(script.prompts[2])
    ignored = [f"Ignoring 'tools of type {kind}' in requests." for kind in ("web_search", "image_generation")]
    assert caplog.messages == ignored


def test_a_session_of_claude_codes(agent_server, script, caplog):
    headers = {"x-api-key": agent_server.key, "anthropic-version": "2023-06-01", "anthropic-beta": "a-1,b-2"}

    def turn(stamp, *later):
        body = claude_code_request(stamp)
        body["messages"] += later
        return agent_server.events("/v1/messages?beta=true", body, key=None, headers=headers)

    script.replies = [f"<think>Hm.</think>{script.call('rain', city='Oslo')}", "Unknown."]
    events = turn("a")
    kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert kinds[1:-2] == ["content_block_start", "content_block_stop"] * 2
    assert (kinds[0], events[-2]["delta"]["stop_reason"], kinds[-1]) == ("message_start", "tool_use", "message_stop")
    thought, call = (event["content_block"] for event in events if "content_block" in event)
    call["input"] = json.loads("".join(event.get("delta", {}).get("partial_json", "") for event in events))
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [text("No data")], "is_error": True}
    later = [
        {"role": "assistant", "content": [thought | {"thinking": "Hm."}, call]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [text("9 tokens left", **CACHED)]},
    ]
    assert turn("b", *later)[-2]["delta"]["stop_reason"] == "end_turn"
    first, second = script.prompts
    assert "[system]\nYou write code." in first and "<system-reminder>\nWeather?" in first
    assert second.startswith(f"{first}<think>Hm.</think>{script.call('rain', city='Oslo')}")
    assert f"[tool{call['id']}]\nError:\nNo data\n\n9 tokens left" in second
    ignored = ("context_management", "tools of type web_search_20250305")
    assert caplog.messages == [f"Ignoring {name!r} in requests." for name in ignored]


def long_sessions():
    """Two calls in a turn, notes from the agent between turns, and a second question. The texts are T1 to T8."""
    codex, claude, city = codex_request(), claude_code_request(), {"city": "Oslo"}
    ids, call = ("call_1", "call_2"), {"name": "rain", "namespace": "mcp__sky__", "arguments": json.dumps(city)}
    codex["input"] += [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        said("assistant", "T1"),
        *({"type": "function_call", "call_id": each, **call} for each in ids),
        *({"type": "function_call_output", "call_id": each, "output": f"T{i}"} for i, each in enumerate(ids, 2)),
        *map(said, ("developer", "assistant", "developer", "user", "user"), ("T4", "T5", "T6", "T7", "T8")),
    ]
    uses = [{"type": "tool_use", "id": each, "name": "rain", "input": city} for each in ids]
    results = [{"type": "tool_result", "tool_use_id": each, "content": f"T{i}"} for i, each in enumerate(ids, 2)]
    claude["messages"] += [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, text("T1"), *uses]},
        {"role": "user", "content": [*results, text("T4")]},
        {"role": "assistant", "content": "T5"},
        {"role": "user", "content": [text("T6"), text("T7")]},
        {"role": "system", "content": "T8"},
    ]
    return [responses.read(codex, print)[0], messages.read(claude, print)[0]]


@pytest.mark.exhaustive
def test_every_public_template_that_takes_tools_shows_all_of_a_session(llm, script, shared):
    tried = 0
    for path in (shared / "public-templates").rglob("*.jinja"):
        planner = Planner(llm, path.read_text(), {}, 0)
        try:
            planner.render(responses.read({"input": "A", "tools": [function("f", a={"type": "string"})]}, print)[0])
        except ValueError:
            continue
        tried += 1
        # To gpt-oss, the text beside a call is reasoning, which it drops once the turn has its answer.
        texts = ["You write code.", *(f"T{i}" for i in range(1 + ("oss" in path.name), 9))]
        for parameters in long_sessions():
            prompt = llm.tokenizer.decode(planner.plan(Model("a/tiny"), parameters, None).requests[0].prompt_token_ids)
            assert [each for each in texts if each not in prompt] == [], path.name
    assert tried >= 29
