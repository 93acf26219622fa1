"""Puts messages and tools through a chat template, which `transformers` runs in Jinja's sandbox."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from qjax import prompts
from qjax.chat import markers
from qjax.chat.control_tokens import ControlTokens
from qjax.chat.messages import Tool, read_messages, read_tools
from qjax.engine import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The arguments of `apply_chat_template` that say what to render, and not how to return it.
_RENDERING_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """A rendered chat, and what its template says about the reply.

    Attributes:
        reasoning: "open" if the prompt ends inside `<think>`, and "possible" if the model may start with one.
        tags_calls: Whether calls go in `<tool_call>` tags, as Qwen's do. Otherwise they are bare JSON, as Llama 3's.
    """

    token_ids: list[int]
    tools: Sequence[Tool] = ()
    reasoning: Literal["open", "possible", "none"] = "none"
    tags_calls: bool = False


class ChatRenderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._control_tokens = functools.lru_cache(maxsize=4)(functools.partial(ControlTokens, tokenizer))
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - _RENDERING_ARGUMENTS

    def render(self, messages: Any, tools: Any, template: Any, variables: Any, add_special_tokens: bool) -> ChatPrompt:
        """The prompt up to where the assistant's answer starts."""
        tools, variables = read_tools(tools), self._read_variables(variables)
        template = self._choose_template(template, tools)
        messages = read_messages(messages, template)
        control = self._control_tokens(template)
        hidden = [
            # The model wrote these markers itself, and templates look for them to drop old reasoning.
            control.hide(message, f"messages[{index}]", _own_markers(message))
            for index, message in enumerate(messages)
        ]
        arguments: dict[str, Any] = {"add_generation_prompt": not variables.get("continue_final_message")}
        arguments |= control.hide(variables, "chat_template_kwargs")
        arguments |= {"tools": control.hide(tools, "tools") or None, "chat_template": template}
        try:
            text = str(self._tokenizer.apply_chat_template(hidden, tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"The chat template failed on these messages: {control.reveal(str(error))}") from error
        _refuse_dropped_calls(messages, template, text)

        prompts.refuse_surrogates(text, "The chat template's text")
        if control.hides_any(text):
            token_ids = control.encode(text, add_special_tokens=add_special_tokens)
        else:
            token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ChatPrompt(
            token_ids=prompts.with_one_bos(token_ids, self._tokenizer) if add_special_tokens else token_ids,
            tools=tools,
            reasoning=_reasoning_after(text, template),
            tags_calls=markers.CALL_OPEN in template,
        )

    def _choose_template(self, template: Any, tools: list[Tool]) -> str:
        if not isinstance(template, str | None):
            raise checks.refusal("chat_template", "the text of a Jinja template", template)
        if not (template or self._tokenizer.chat_template):
            raise ValueError("This model has no chat template. Pass one as chat_template, or give it plain text.")
        template = self._tokenizer.get_chat_template(template or None, [dict(tool) for tool in tools] or None)
        if tools and not re.search(r"\btools\b", template):
            raise ValueError("tools would not reach the model: its chat template has no place for them.")
        return template

    def _read_variables(self, variables: Any) -> Mapping[str, Any]:
        if not isinstance(variables, Mapping | None):
            raise checks.refusal("chat_template_kwargs", "a dict", variables)
        if reserved := sorted(self._reserved & (variables or {}).keys()):
            raise ValueError(f"chat_template_kwargs holds a template's variables, and cannot set {reserved[0]!r}.")
        return variables or {}


def _own_markers(message: Mapping[str, Any]) -> tuple[str, ...]:
    return (*markers.REASONING, markers.CALL_OPEN, markers.CALL_CLOSE) if message["role"] == "assistant" else ()


def _refuse_dropped_calls(messages: list[dict[str, Any]], template: str, text: str) -> None:
    names = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
    if "tool_calls" not in template and any(name not in text for name in names):
        raise ValueError("The messages' tool_calls would not reach the model: its chat template has no place for them.")


def _reasoning_after(text: str, template: str) -> Literal["open", "possible", "none"]:
    ending = text.rstrip()
    if ending.endswith(markers.THINK_OPEN):
        return "open"
    knows_reasoning = any(marker in template for marker in markers.REASONING)
    return "possible" if knows_reasoning and not ending.endswith(markers.THINK_CLOSE) else "none"
