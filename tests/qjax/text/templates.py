"""A small template for each convention, and the means to have any template write a model's reply."""

import copy
import functools
import json
import os
import re

from tokenizers import AddedToken

from checkpoints_convert import GenerationDefaults
from qjax.engine.request_builder import RequestBuilder

ARGUMENTS = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS
BARE = "{{ v if v is string else v | tojson }}"
NINE = "{{ raise_exception('An id has 9 characters') if c.id | length != 9 else c.id }}"
ONE = "{{ raise_exception('One call at a time') if m.tool_calls | length > 1 }}"
THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
GEMMA = """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>\
{% elif v is mapping %}{{ '{' }}{% for k, w in v | dictsort %}\
{{ k }}:{{ show(w) }}{{ ',' if not loop.last }}{% endfor %}}\
{% elif v is sequence %}[{% for w in v %}{{ show(w) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def pairs(entry, separator=""):
    return f"{{% for k, v in f.arguments.items() %}}{entry}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"


def deepseek(text):
    return re.sub(r"<(tool.*?)>", lambda found: f"<\uff5c{found[1].replace(' ', chr(0x2581))}\uff5c>", text)


def template(
    call, separator="", opening="", closing="", said=THINK, answer=THINK, start="", tools="{{ tools | tojson }}"
):
    """`said` is what goes before calls."""
    calls = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{{{ '{separator}' if not loop.last }}}}"
    text = (
        f"{start}{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:"
        f"{{% if m.tool_calls %}}{said}{opening}{calls}{{% endfor %}}{closing}"
        f"{{% elif m.role == 'assistant' %}}{answer}"
        "{% else %}{{ m.content }}{{ m.tool_call_id }}{% endif %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    return text.replace("\n", "{{ '\\n' }}")


def glm(gap):
    entry = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{BARE}</arg_value>{gap}"
    return template(f"<tool_call>{{{{ f.name }}}}{gap}{pairs(entry)}</tool_call>", "\\n" if gap else "")


def mistral(call, **more):
    return template(call, **{"said": "", "answer": "{{ m.content }}", "start": "Think in [THINK].", **more})


CHANNEL = "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
GEMMA_THOUGHT = (
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}{{ m.content }}"
)
TEMPLATES = {
    "hermes": template(f"<tool_call>\n{OBJECT}}}\n</tool_call>", "\\n"),
    "qwen_xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + pairs("<parameter={{ k }}>\n" + BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\\n",
    ),
    "glm4.5": glm("\n"),
    "glm4.7": glm(""),
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        said=GEMMA_THOUGHT,
        answer=GEMMA_THOUGHT,
        start=GEMMA,
    ),
    "harmony": template(
        ONE + "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + ARGUMENTS,
        said=CHANNEL
        + "{% if m.content %}<|channel|>commentary<|message|>{{ m.content }}<|end|><|start|>assistant{% endif %}",
        answer=CHANNEL + "<|channel|>final<|message|>{{ m.content }}",
        tools="{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}",
    ),
    "mistral": mistral("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS, said="{{ m.content }}"),
    "mistral_ids": mistral("[TOOL_CALLS]{{ f.name }}[CALL_ID]" + NINE + "[ARGS]" + ARGUMENTS),
    "mistral_list": mistral(f'{OBJECT}, "id": "{NINE}"}}', separator=", ", opening="[TOOL_CALLS][", closing="]"),
    "mistral_spaced_list": mistral(
        f'{OBJECT}, "id": "{NINE}"}}', separator=", ", opening="[TOOL_CALLS] [", closing="]"
    ),
    "deepseek_v3": template(
        deepseek(
            "<tool call begin>function<tool sep>{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```<tool call end>"
        ),
        "\\n",
        *map(deepseek, ("<tool calls begin>", "<tool calls end>")),
        tools="",
    ),
    "deepseek_v3.1": template(
        deepseek("<tool call begin>{{ f.name }}<tool sep>" + ARGUMENTS + "<tool call end>"),
        "",
        *map(deepseek, ("<tool calls begin>", "<tool calls end>")),
    ),
    "kimi_k2": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "phi4_mini": template(OBJECT + "}", ", ", "functools[", "]"),
    "llama3": template(ONE + OBJECT.replace('"arguments"', '"parameters"') + "}", said=""),
    "pythonic": template("{{ f.name }}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")", ", ", "[", "]", said=""),
}

USER = {"role": "user", "content": "Go"}
VOCAB_SIZE = 576


def tool(name, parameters=None, **more):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "Does", "parameters": parameters, **more}}


@functools.cache
def builder_with(tokenizer, text):
    """With each marker that `text` has as a control token."""
    tokenizer = copy.deepcopy(tokenizer)
    markers = set(re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]{4,}\]", text))
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in sorted(markers)])
    return RequestBuilder(tokenizer, GenerationDefaults(), vocab_size=VOCAB_SIZE, max_model_len=16384)


def render(builder, template, messages, tools=None, **variables):
    return builder.render(messages, {}, tools=tools, template=template, variables={"bos_token": "", **variables})


def written(tokenizer, template, calls, tools):
    """What the template itself has between a prompt and the end of the reply, for (name, arguments) pairs."""

    def run(*messages, **options):
        text = tokenizer.apply_chat_template(
            [USER, *messages], tools, chat_template=template, tokenize=False, bos_token="", **options
        )
        return text[text.rindex("Go") :]

    prompt, answer = run(add_generation_prompt=True), run({"role": "assistant", "content": "Said"})
    for dump in (dict, functools.partial(json.dumps, ensure_ascii=False)):
        ids = [
            f"functions.{name}:{i}" if "argument_begin" in template else f"abcdefgh{i}"
            for i, (name, _) in enumerate(calls)
        ]
        functions = [{"name": name, "arguments": dump(arguments)} for name, arguments in calls]
        listed = [{"id": i, "type": "function", "function": each} for i, each in zip(ids, functions, strict=True)]
        try:
            text = run({"role": "assistant", "content": "", "tool_calls": listed})
            break
        except TypeError:  # It wants arguments as text.
            continue
    start = re.sub(r"<[^>]*\Z", "", os.path.commonprefix([prompt, text]))  # noqa: RUF071
    reply = text.removeprefix(start).removesuffix(answer.partition("Said")[2])
    reply = re.sub(r"(<\|call\|>|<\|tool_response>|<\uff5cend.of.sentence\uff5c>)\Z", "", reply)
    reply = re.sub(r"\A\s*(<think>)?\s*</think>\s*", "", reply)
    return "</think>" * prompt.rstrip().endswith("<think>") + reply
