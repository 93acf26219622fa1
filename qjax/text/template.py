"""Puts messages and tools through a chat template, which `transformers` runs in Jinja's sandbox."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qjax import checks
from qjax.text import markers, prompts
from qjax.text.arrival import refuse_what_is_lost
from qjax.text.control_tokens import ControlTokens
from qjax.text.messages import Tool, read_messages, read_tools, with_short_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The arguments of `apply_chat_template` that say what to render, and not how to return it.
_RENDERING_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
# The variables with which templates turn reasoning on and off.
_SWITCHES = ("enable_thinking", "thinking")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """A rendered chat, and what its template says about the reply.

    Attributes:
        continues: Whether the reply goes on from the middle of a text, so that its leading space counts.
        tags_calls: Whether calls go in `<tool_call>` tags, as Qwen's do. Otherwise they are bare JSON, as Llama 3's.
    """

    token_ids: list[int]
    tools: Sequence[Tool] = ()
    reasoning: markers.Reasoning = "none"
    continues: bool = False
    tags_calls: bool = False


class ChatRenderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_model_len: int = sys.maxsize) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._control_tokens = functools.lru_cache(maxsize=4)(functools.partial(ControlTokens, tokenizer))
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - _RENDERING_ARGUMENTS

    def render(
        self,
        messages: Any,
        tools: Any,
        template: Any,
        variables: Any,
        add_special_tokens: bool,
        continues: bool = False,
    ) -> ChatPrompt:
        """The prompt up to where the assistant's answer starts or, if it `continues`, where the last message ends."""
        tools, variables = read_tools(tools), self._read_variables(variables)
        continues |= checks.flag("continue_final_message", variables.get("continue_final_message") or False)
        template = self._choose_template(template, tools)
        messages, variables = read_messages(messages, template), _with_switches(variables)
        if "[TOOL_CALLS]" in template:
            messages = with_short_ids(messages)
        control = self._control_tokens(template)
        hidden = [
            # The model wrote these markers itself, and templates look for them to drop old reasoning.
            control.hide(message, f"messages[{index}]", _own_markers(message))
            for index, message in enumerate(messages)
        ]
        arguments: dict[str, Any] = {"add_generation_prompt": not continues}
        arguments |= control.hide(variables, "chat_template_kwargs")
        arguments |= {"tools": control.hide(tools, "tools") or None, "continue_final_message": continues}

        def run(chat: Any, **given: Any) -> str:
            try:
                return str(self._tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **given))
            except Exception as error:  # a template is a program, and can raise anything
                reason = control.reveal(str(error)).partition("Final message to continue:")[0]
                raise ValueError(f"The chat template failed on these messages: {reason}") from error

        text = run(hidden, **arguments)
        prompts.refuse_unfit_text(control.reveal(text), self._tokenizer, "the prompt", self._max_model_len)
        refuse_what_is_lost(run, hidden, arguments, continues=continues)

        begun = hidden[-1]["content"] if continues else ""
        if control.hides_any(text):
            token_ids = control.encode(text, add_special_tokens=add_special_tokens)
        else:
            token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ChatPrompt(
            token_ids=prompts.with_one_bos(token_ids, self._tokenizer) if add_special_tokens else token_ids,
            tools=tools,
            reasoning=reasoning_after(text, template, begun),
            continues=begun.strip() not in ("", markers.THINK_OPEN),
            tags_calls=markers.CALL_OPEN in template,
        )

    def _choose_template(self, template: Any, tools: list[Tool]) -> str:
        if not isinstance(template, str | None):
            raise checks.refusal("chat_template", "the text of a Jinja template", template)
        if not (template or self._tokenizer.chat_template):
            raise ValueError("This model has no chat template. Pass one as chat_template, or give it plain text.")
        template = self._tokenizer.get_chat_template(template or None, [dict(tool) for tool in tools] or None)
        if "{{" not in template and "{%" not in template:
            expected = "the text of a Jinja template. If this names a file, pass what the file holds"
            raise ValueError(f"chat_template={template[:80]!r} would be the whole prompt. It must be {expected}.")
        return template

    def _read_variables(self, variables: Any) -> Mapping[str, Any]:
        if not isinstance(variables, Mapping | None):
            raise checks.refusal("chat_template_kwargs", "a dict", variables)
        if reserved := sorted(self._reserved & (variables or {}).keys()):
            raise ValueError(f"chat_template_kwargs holds a template's variables, and cannot set {reserved[0]!r}.")
        return variables or {}


def _with_switches(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template ignores the variables that it does not know, so `reasoning_effort` sets every switch left unset."""
    if (effort := variables.get("reasoning_effort")) is None:
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    if not isinstance(effort, str):
        raise checks.refusal("reasoning_effort", "a word such as 'none', 'low', 'medium' or 'high'", effort)
    is_on = next((variables[name] for name in _SWITCHES if name in variables), effort != "none")
    return {**dict.fromkeys(_SWITCHES, is_on), **variables}


def _own_markers(message: Mapping[str, Any]) -> tuple[str, ...]:
    return (*markers.REASONING, markers.CALL_OPEN, markers.CALL_CLOSE) if message["role"] == "assistant" else ()


def reasoning_after(text: str, template: str, begun: str = "") -> markers.Reasoning:
    """`begun` is as much of the reply as the prompt's `text` ends with."""
    ending, begun = text.rstrip(), begun.strip()
    if begun:
        was_opened = begun.startswith(markers.THINK_OPEN) or reasoning_after(ending.removesuffix(begun), "") == "open"
        return "open" if was_opened and markers.THINK_CLOSE not in begun else "none"
    if ending.endswith(markers.THINK_OPEN):
        return "open"
    knows_reasoning = any(marker in template for marker in markers.REASONING)
    return "possible" if knows_reasoning and not ending.endswith(markers.THINK_CLOSE) else "none"
