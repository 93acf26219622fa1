"""The Responses API. The `openai` package's own types check every answer and event."""

import json

import jsonschema
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

MODEL = "a/tiny"
PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": False} for name in ("rain", "wind")]
PATCH = '*** Begin Patch\n+"é" \\ 😀\t\n*** End Patch'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def checked_events(server, body):
    events = server.events(PATH, body)
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(response):
    return [{key: value for key, value in item.items() if key != "id"} for item in response["output"]]


def said(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


def test_it_answers_as_a_chat_does(client):
    options = {"model": MODEL, "temperature": 1.2, "top_p": 0.9, "extra_body": {"seed": 3}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    expected = client.chat.completions.create(messages=messages, max_tokens=12, **options)
    out = client.responses.create(instructions="Be brief.", input="Why?", max_output_tokens=12, **options)
    assert (out.output_text, out.usage.total_tokens) == (
        expected.choices[0].message.content,
        expected.usage.total_tokens,
    )
    assert (out.status, out.incomplete_details.reason, out.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )


def test_formats_and_tool_choices_are_enforced(client):
    form = {"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}}
    jsonschema.validate(json.loads(client.responses.create(model=MODEL, input="A", text=form).output_text), CITY)
    rain, wind = ({"type": "function", "name": tool["name"]} for tool in TOOLS)
    for name, choice in (("rain", rain), ("wind", {"type": "allowed_tools", "mode": "required", "tools": [wind]})):
        out = client.responses.create(
            model=MODEL, input="A", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        )
        assert [(item.type, item.name) for item in out.output] == [("function_call", name)]


def test_a_stream_builds_the_whole_answer(agent_server, script):
    calls = script.call("rain", city="Oslo") + script.call("wind", city="Bern")
    script.replies = [f"<think>Hm.</think>Looking.{calls}"] * 2
    body = {"input": "Weather?", "tools": TOOLS}
    whole, events = json.loads(agent_server.fetch(PATH, body)[1]), checked_events(agent_server, body)
    thought, message, *found = Response.model_validate(whole).output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Looking.")
    assert [(call.name, json.loads(call.arguments)["city"]) for call in found] == [("rain", "Oslo"), ("wind", "Bern")]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>Hm.")

    last = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    assert (without_ids(last), last["usage"]) == (without_ids(whole), whole["usage"])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for index, text in enumerate(["Hm.", "Looking.", *(call.arguments for call in found)]):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[-1]["type"]) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.get("delta", "") for event in own) == text


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_package_runs_a_tool_loop(agent_server, script, stream):
    script.replies = [f"<think>Hm.</think>{script.call('rain', city='Oslo')}", "Wet."]

    def ask(items):
        if not stream:
            return client.responses.create(model=MODEL, input=items, tools=TOOLS[:1])
        with client.responses.stream(model=MODEL, input=items, tools=TOOLS[:1]) as events:
            return events.get_final_response()

    with agent_server.client() as client:
        items = [{"role": "user", "content": "Weather?"}]
        items += ask(items).output
        call_id = items[-1].call_id
        assert (
            ask([*items, {"type": "function_call_output", "call_id": call_id, "output": "9 mm"}]).output_text == "Wet."
        )
    turn = f"[assistant]\n<think>Hm.</think>{script.call('rain', city='Oslo')}</s>\n[tool{call_id}]\n9 mm</s>\n"
    assert script.prompts[1].replace("</s> ", "</s>").endswith(f"[user]\nWeather?</s>\n{turn}[assistant]\n")


def test_a_custom_tools_text_is_unescaped_as_it_arrives(agent_server, script):
    script.replies = [f"<tool_call>{json.dumps({'name': 'edit', 'arguments': {'input': PATCH}})}</tool_call>"]
    events = checked_events(agent_server, {"input": "A", "tools": [{"type": "custom", "name": "edit"}]})
    assert [event["delta"] for event in events if "delta" in event] == list(PATCH)


def test_messages_stay_apart_where_the_template_takes_them(serve, script):
    assert serve().fetch(PATH, {"input": [said("user", "A"), said("developer", "B"), said("user", "C")]})[0] == 200
    assert [line for line in script.prompts[0].split() if line.startswith("<|")][:3] == [
        "<|user|>",
        "<|system|>",
        "<|user|>",
    ]


def test_a_call_that_is_cut_off_cannot_be_run(agent_server, script):
    script.replies = [script.call("edit", input="All of a long text")] * 2
    body = {"input": "A", "tools": [{"type": "custom", "name": "edit"}], "max_output_tokens": 60}
    whole, last = json.loads(agent_server.fetch(PATH, body)[1]), checked_events(agent_server, body)[-1]
    assert [(item["type"], item["status"]) for item in whole["output"]] == [("message", "incomplete")]
    *begun, text = without_ids(last["response"])
    assert (last["type"], [text]) == ("response.incomplete", without_ids(whole))
    assert [(item["status"], item["input"]) for item in begun] == [("incomplete", "")] * len(begun)
