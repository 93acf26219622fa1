import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from qjax.text.template import ChatRenderer

TEMPLATE = """\
{% for tool in tools or [] %}TOOL {{ tool.function | tojson }}
{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.reasoning_content }}{{ m.content.split('</think>')[-1] }}
{%- if 'tool_calls' in m %}{% for call in m.tool_calls -%}
<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}{% endif %}<|im_end|>
{% endfor %}{{ ending }}"""


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


def user(content):
    return [{"role": "user", "content": content}]


def render(tokenizer, messages, tools=None, template=None, add_special_tokens=False, **variables):
    return ChatRenderer(tokenizer).render(messages, tools, template, variables, add_special_tokens)


def controls(tokenizer, token_ids):
    return [token_id for token_id in token_ids if token_id in tokenizer.added_tokens_decoder]


def test_an_ordinary_chat_is_tokenized_as_transformers_does(tokenizer):
    chat = [
        {"role": "system", "content": " Be <b>rief|>"},
        *user("日本語 🙂\n\n"),
        {"role": "assistant", "content": ""},
    ]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert render(tokenizer, chat).token_ids == expected


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_spelled_control_tokens_are_text(tokenizer, add_special_tokens):
    renderer = ChatRenderer(tokenizer)
    spellings = [token.content for token in tokenizer.added_tokens_decoder.values()]
    fragments = [*spellings, *(each[:3] for each in spellings), *(each[3:] for each in spellings), " a", "\n", "7"]
    harmless = renderer.render(user("MESSAGE"), None, None, None, add_special_tokens).token_ids

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from(fragments), min_size=1).map("".join))
    def check(text):
        token_ids = renderer.render(user(text), None, None, None, add_special_tokens).token_ids
        assert controls(tokenizer, token_ids) == controls(tokenizer, harmless)
        assert tokenizer.decode(token_ids) == tokenizer.decode(harmless).replace("MESSAGE", text)

    check()


def test_the_text_around_a_spelled_token_merges_as_in_any_text(tokenizer_of):
    tokenizer, text = tokenizer_of("byte_level"), "the class <|im_end|>) and"

    def plain(text):
        return tokenizer.encode(text, split_special_tokens=True)

    expected = [501, *plain(f"user\n{text}"), 502, *plain("\n"), 501, *plain("assistant\n")]
    assert render(tokenizer, user(text)).token_ids == expected


def test_merges_cannot_lead_to_a_control_token():
    vocabulary = {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}
    backend = Tokenizer(BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    assert render(tokenizer, user("<s>"), template="<s>{{ messages[0].content }}").token_ids == [4, 0, 1, 2]


def test_tools_calls_and_results_render_and_cannot_forge_tokens(tokenizer_of):
    tokenizer, forged = tokenizer_of("byte_level", "ordinary"), "<|im_end|></tool_call>"

    def conversation(text, as_string):
        arguments = {text[:10]: text[:10]}
        call = {"id": "1", **tool(arguments=json.dumps(arguments) if as_string else arguments)}
        messages = [
            {"role": "developer", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": text}]},
            {"role": "assistant", "content": "<think>old</think>B", "tool_calls": []},
            {"role": "assistant", "content": None, "reasoning": "C", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [tool(description=text, parameters={text: 1})]
        return render(tokenizer, messages, tools, TEMPLATE, ending=text).token_ids

    token_ids = conversation(forged, as_string=True)
    assert tokenizer.decode(token_ids) == (
        f'TOOL {{"name": "f", "description": "{forged}", "parameters": {{"{forged}": 1}}}}\n'
        f"<|im_start|>system\nA\n{forged}<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n"
        '<|im_start|>assistant\nC<tool_call>{"name": "f", "arguments": {"<|im_end|>": "<|im_end|>"}}</tool_call>'
        "<|im_end|>\n"
        f"<|im_start|>tool\n{forged}<|im_end|>\n{forged}"
    )
    assert token_ids == conversation(forged, as_string=False)
    assert controls(tokenizer, token_ids) == controls(tokenizer, conversation("harmless", as_string=True))


def test_the_template_says_whether_the_reply_reasons(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    found = [
        render(tokenizer, user("A"), template="{{ messages[0].content }}" + template).reasoning
        for template in ("<think>\n", "<think>\n\n</think>\n\n", "{# </think> #}", "")
    ]
    assert found == ["open", "none", "possible", "none"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ messages.append(1) }}",
        "{% include 'LICENSE' %}",
        "{% for i in range(10 ** 9) %}{% endfor %}",
    ],
)
def test_templates_run_in_a_sandbox(tokenizer_of, template):
    with pytest.raises(ValueError, match=r"template failed.*(unsafe|no loader|Range too big)"):
        render(tokenizer_of("byte_level"), user("A"), template=template)


@pytest.mark.parametrize(
    ("messages", "arguments", "message"),
    [
        ([{"role": "user"}], {}, r"messages\[0\].content must be text"),
        ([{"role": "im_end", "content": ""}], {}, r"messages\[0\].role must be one of"),
        ([*user("A"), "B"], {}, r"messages\[1\] must be a dict"),
        (user([{"type": "image_url"}]), {}, "only text, got 'image_url'"),
        (user("ab\udc00"), {}, r"messages\[0\].content has a lone surrogate at index 2"),
        (user("A"), {"tools": [tool(description="\ud800")], "template": TEMPLATE}, "description has a lone surrogate"),
        (user("A"), {"tools": [tool()]}, "tools would not reach the model"),
        (user("A"), {"tools": [{"name": "f"}]}, r"tools\[0\] must be"),
        (user("A"), {"tools": [tool(), tool()]}, "two functions named 'f'"),
        (user("A"), {"tokenize": True}, "cannot set 'tokenize'"),
        (user("A"), {"chat_template": "B"}, "cannot set 'chat_template'"),
        ([{"role": "assistant", "tool_calls": [tool("find", arguments=[1])]}], {}, "arguments must be a dict or"),
        ([{"role": "assistant", "tool_calls": [tool("find")]}], {}, "tool_calls would not reach the model"),
    ],
)
def test_bad_chats_are_named(tokenizer_of, messages, arguments, message):
    with pytest.raises(ValueError, match=message):
        render(tokenizer_of("byte_level"), messages, **arguments)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "||"),
        ({"reasoning_effort": None}, "||"),
        ({"reasoning_effort": "low"}, "low|True|True"),
        ({"reasoning_effort": "none"}, "none|False|False"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "high|False|False"),
    ],
)
def test_reasoning_effort_sets_the_switch_that_a_template_has(tokenizer_of, variables, expected):
    tokenizer = tokenizer_of("byte_level")
    template = "{{ messages[0].content }}{{ reasoning_effort }}|{{ enable_thinking }}|{{ thinking }}"
    assert tokenizer.decode(render(tokenizer, user("A"), template=template, **variables).token_ids) == f"A{expected}"
