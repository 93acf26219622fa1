"""Whatever a chat holds reaches its prompt, or the chat is refused."""

import re

import pytest

from qjax.text.template import ChatRenderer


def said(role, content, **more):
    return {"role": role, "content": content, **more}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}}
TOOLS = [{"type": "function", "function": {"name": "OFFERED", "description": "Looks", "parameters": PARAMETERS}}]
CALLS = [{"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"city": "ARGUMENT"}}}]
RESULT = said("tool", '{"a": "<RESULT>"}\n', tool_call_id="abcdefghi", name="look")
FIRST, LAST, SYSTEM = said("user", ' FIRST "é" & <b>\n'), said("user", "LAST"), said("system", "SYSTEM ")
ANSWER = said("assistant", "\nANSWER ")
WORDS = ("OFFERED", "ARGUMENT", "RESULT", "FIRST", "LAST", "SYSTEM", "ANSWER")
CHATS = [
    ([FIRST, ANSWER, LAST], None),
    ([SYSTEM, FIRST, ANSWER, LAST], None),
    ([FIRST, ANSWER, SYSTEM, LAST], None),
    ([FIRST, said("assistant", "<think>\nold\n</think>\n\nANSWER"), LAST], None),
    ([FIRST, said("assistant", "ANSWER", reasoning_content="old"), LAST], None),
    ([FIRST], TOOLS),
    ([SYSTEM, FIRST, said("assistant", "", tool_calls=CALLS), RESULT], TOOLS),
    ([FIRST, said("assistant", "", tool_calls=CALLS), RESULT, ANSWER, LAST], None),
    ([FIRST, said("assistant", "ANSWER", tool_calls=CALLS), RESULT], TOOLS),
    ([FIRST, ANSWER, RESULT], None),
]
# Mistral's template takes reasoning only as content. Gemma's would close the model's turn and not open another.
CHANGED = {
    ("mistralai-Ministral-3-14B-Reasoning-2512", 4): r"\[/INST\]\[THINK\]old\[/THINK\]ANSWER",
    ("gemma4", 8): r"(?s)model\nANSWER\n<\|tool_call>.*<tool_response\|>\Z",
}


def render(tokenizer, template, messages, tools=None, **variables):
    return ChatRenderer(tokenizer).render(messages, tools, template, variables, False)


def test_a_public_template_loses_nothing_and_is_left_alone_where_it_can_be(shared, tokenizer_of):
    tokenizer, outcomes = tokenizer_of("byte_level"), {}
    for path in (shared / "public-templates").glob("*/*.jinja"):
        template = path.read_text()
        for index, (messages, tools) in enumerate(CHATS):
            try:
                text = tokenizer.apply_chat_template(
                    messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False, bos_token=""
                )
            except Exception:  # The template refuses by itself.
                continue
            outcomes[path.stem, index] = arrives = all(word in text for word in WORDS if word in str((messages, tools)))
            if arrives and (path.stem, index) not in CHANGED:
                assert render(tokenizer, template, messages, tools, bos_token="").token_ids == tokenizer.encode(text)
                continue
            try:
                text = tokenizer.decode(render(tokenizer, template, messages, tools, bos_token="").token_ids)
            except ValueError as error:
                assert "would not reach the model" in str(error)
            else:
                assert all(word in text for word in WORDS if word in str((messages, tools)))
                assert re.search(CHANGED.get((path.stem, index), ""), text)
    assert not outcomes["phi4_mini", 5] and not outcomes["phi3", 9] and outcomes["qwen3", 3]
    assert sum(outcomes.values()) > 200


def test_text_beside_a_call_may_be_dropped_as_old_reasoning(shared, tokenizer_of):
    tokenizer, template = tokenizer_of("byte_level"), (shared / "public-templates/trl/gptoss.jinja").read_text()
    messages = [FIRST, said("assistant", "THOUGHT", tool_calls=CALLS), RESULT, ANSWER, LAST]
    assert "THOUGHT" not in tokenizer.decode(render(tokenizer, template, messages, TOOLS).token_ids)


def each(body, condition="true"):
    return f"{{% for m in messages if {condition} %}}{{{{ {body} }}}}{{% endfor %}}"


@pytest.mark.parametrize("body", ["m.content | trim", "m.content | tojson", "m.content | e | upper", "m | tojson"])
def test_a_template_may_trim_and_escape(tokenizer_of, body):
    tokenizer = tokenizer_of("byte_level")
    token_ids = render(tokenizer, each(body), [said("system", ""), FIRST, ANSWER, LAST]).token_ids
    assert "FIRST" in tokenizer.decode(token_ids)


def test_a_list_of_no_parts_is_no_text(tokenizer_of):
    tokenizer = tokenizer_of("byte_level")
    assert render(tokenizer, each("m.content"), [LAST, said("tool", [])]).token_ids == tokenizer.encode("LAST")


@pytest.mark.parametrize(
    ("template", "messages", "arguments", "message"),
    [
        (each("m.content", "m.role != 'system'"), [said("system", "LAST"), LAST], {}, r"\[0\], whose role is 'system'"),
        (each("m.content", "m.role != 'tool'"), [FIRST, ANSWER, RESULT], {}, r"\[2\], whose role is 'tool'"),
        (each("m.content", "m.role == 'user'"), [FIRST, ANSWER, LAST], {}, r"messages\[1\].content would not"),
        (each("m.content[:40]"), [said("user", "long " * 9)], {}, r"messages\[0\]"),
        ("{{ messages[-1].content }}", [LAST, ANSWER, LAST], {}, r"messages\[0\]"),
        (each("m.content ~ m.tools"), [said("user", "OFFERED")], {"tools": TOOLS}, "tools would not"),
        (each("m.content"), [LAST], {"documents": [{"text": "A"}]}, "documents would not"),
        (each("m.tool_calls or m.content"), CHATS[8][0], {}, "beside its calls"),
        (each("m.content or m.tool_calls"), CHATS[8][0], {}, r"messages\[1\].tool_calls"),
        (each("m.content"), [LAST, ANSWER | {"reasoning": "Hm"}], {"continue_final_message": True}, "'s reasoning"),
        ("own.jinja", [said("user", "own")], {}, "If this names a file"),
    ],
)
def test_what_would_be_lost_is_named(tokenizer_of, template, messages, arguments, message):
    with pytest.raises(ValueError, match=message):
        render(tokenizer_of("byte_level"), template, messages, **arguments)
