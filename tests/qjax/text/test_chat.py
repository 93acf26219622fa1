"""`chat` and `stream` from end to end. The tiny model cannot call tools, so a constraint makes it recite."""

import json
import runpy
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

import qjax

pytestmark = pytest.mark.slow

TEMPLATE = """\
{% for tool in tools %}<tool_call>{{ tool.function.name }}{% endfor %}
{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments }}{% endfor %}
{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "multiply"}}]
CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 3517, "b": 829}}\n</tool_call>'


class Recital:
    def __init__(self, token_ids):
        self.token_ids = token_ids

    def allowed(self):
        return np.packbits(np.arange(512) == self.token_ids[0], bitorder="little").view(np.uint32)

    def advance(self, token_id):
        self.token_ids = self.token_ids[1:]


@pytest.fixture(scope="module")
def llm(zoo):
    with qjax.load(zoo / "gguf-qwen2-q4_k_m" / "model.gguf", max_num_seqs=1, max_model_len=256) as llm:
        yield llm


@pytest.fixture
def recite(llm, monkeypatch):
    """The next requests get these replies, in order."""
    replies, add = [], llm.engine.add

    def add_with_replies(requests):
        for request in requests:
            request.constraint = Recital([*llm.tokenizer.encode(replies.pop(0)), llm.tokenizer.eos_token_id])
        add(requests)

    monkeypatch.setattr(llm.engine, "add", add_with_replies)
    monkeypatch.setattr(llm.tokenizer, "chat_template", TEMPLATE)
    return replies.extend


@pytest.fixture
def example(llm, zoo, monkeypatch, capsys):
    def example(name):
        monkeypatch.setattr(qjax, "load", lambda *arguments, **options: llm)
        monkeypatch.setattr(llm, "close", lambda: None)
        return runpy.run_path(zoo.parents[2] / "examples" / name), capsys.readouterr().out

    return example


def test_a_reply_comes_apart_alike_whole_and_streamed(llm, recite):
    messages = [{"role": "user", "content": "Go"}]
    recite([f"<think>\nHm, 日本\n</think>\n\nWait.\n{CALL}"] * 2)
    out, pieces = llm.chat(messages, tools=TOOLS), list(llm.stream(messages, tools=TOOLS))
    assert (out.reasoning, out.text, out.finish_reason) == ("Hm, 日本", "Wait.", "tool_calls")
    assert [call["function"] for call in out.tool_calls] == [{"name": "multiply", "arguments": '{"a": 3517, "b": 829}'}]
    for name in ("text", "reasoning", "token_ids", "tool_calls"):
        assert [item for piece in pieces for item in getattr(piece, name)] == list(getattr(out, name))
    assert pieces[-1].finish_reason == "tool_calls"


def test_sampled_answers_validate(llm):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 4}, "maxItems": 3}
    for out in llm.generate("A list: ", n=6, temperature=3, top_k=5, seed=0, response_format=schema):
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.text), schema)


def test_the_tool_example_runs_the_call_and_returns_its_result(llm, recite, example):
    recite([CALL, "Done."])
    names, printed = example("tool_use.py")
    assert printed == 'multiply({"a": 3517, "b": 829}) = 2915593\nDone.\n'
    assert "{'a': 3517, 'b': 829}2915593" in llm.tokenizer.decode(names["out"].prompt_token_ids)


def test_the_structured_output_example_prints_a_valid_answer(example):
    names, printed = example("structured_output.py")
    jsonschema.validate(names["person"], names["SCHEMA"])
    assert printed == f"{names['person']}\n"


def test_the_library_loads_neither_the_server_nor_llguidance(zoo):
    code = "import sys, qjax.loading; print(sorted({'llguidance', 'fastapi', 'qjax.server'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=zoo.parents[2], text=True) == "[]\n"
