"""Real agent libraries, at their defaults, through a whole tool loop with a scripted model."""

import asyncio
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.qjax.server.conftest import AGENT_TEMPLATE

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

MODEL = "a/tiny"
PAGE = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()
TOOL, *PROGRAMS = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)


def rain(city: str) -> str:
    """Says how much rain a city has had."""
    return f"9 mm in {city}"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Such libraries can send traces and look up prices. Nothing may leave this machine."""
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"{host} is not the server.")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield
    assert not others


@pytest.fixture(autouse=True)
def loop(script):
    """Scripts a call and an answer, and checks that all of the first turn came back in the second."""
    call = script.call("rain", city="Oslo")
    script.replies = [f"<think>Hm.</think>Looking.{call}", "Wet."]
    yield
    first, second = script.prompts
    assert "Says how much rain" in first and "Be brief." in first
    assert second.startswith(f"{first}<think>Hm.</think>Looking.{call}") and "9 mm in Oslo" in second


@both_ways
def test_the_agents_sdk(agent_server, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{agent_server.url}/v1", api_key=agent_server.key) as client:
            model = agents.OpenAIResponsesModel(MODEL, client)
            agent = agents.Agent("Weather", instructions="Be brief.", model=model, tools=[agents.function_tool(rain)])
            if not stream:
                return await agents.Runner.run(agent, "Weather?")
            result = agents.Runner.run_streamed(agent, "Weather?")
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "Wet."


@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
@both_ways
def test_pydantic_ai(agent_server, api, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=agent_server.url, api_key=agent_server.key))
    else:
        provider = OpenAIProvider(base_url=f"{agent_server.url}/v1", api_key=agent_server.key)
        model = (OpenAIChatModel if api == "chat" else OpenAIResponsesModel)(MODEL, provider=provider)

    async def watch(context, events):
        async for _ in events:
            pass

    async def run():
        async with Agent(model, system_prompt="Be kind.", instructions="Be brief.", tools=[rain]) as agent:
            return await agent.run("Weather?", event_stream_handler=watch if stream else None)

    assert asyncio.run(run()).output == "Wet."


@both_ways
def test_anthropics_tool_runner(agent_server, stream):
    import anthropic

    with agent_server.anthropic() as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=1024,
            system="Be brief.",
            messages=[{"role": "user", "content": "Weather?"}],
            tools=[anthropic.beta_tool(rain)],
            stream=stream,
        )
        assert [block.text for block in runner.until_done().content] == ["Wet."]


@both_ways
def test_openais_chat_completions(agent_server, stream):
    tools = [{"type": "function", "function": {"name": "rain", "description": rain.__doc__}}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]

    def ask():
        if not stream:
            return client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    with agent_server.client() as client:
        messages.append(ask())
        messages.append({"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": rain("Oslo")})
        assert ask().content == "Wet."


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: re.search(r"from (\w+)", program)[1])
def test_the_docs_lines_connect_each_client(serve, monkeypatch, program):
    server, printed = serve("qwen", chat_template=AGENT_TEMPLATE), []
    for name, value in re.findall(r"\b(\w+_(?:BASE_URL|API_KEY))=(\S+)", PAGE):
        monkeypatch.setenv(name, value.replace(":8000", f":{server.port}"))
    with ThreadPoolExecutor(1) as thread:  # `run_sync` leaves its event loop set in its thread.
        thread.submit(exec, TOOL + program, {"print": printed.append}).result()
    assert printed == ["Wet."]
