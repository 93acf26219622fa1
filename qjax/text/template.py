"""Puts messages and tools through a chat template, which `transformers` runs in Jinja's sandbox."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qjax import checks
from qjax.text import prompts
from qjax.text.arrival import refuse_what_is_lost
from qjax.text.control_tokens import ControlTokens
from qjax.text.conventions import CALLS, NOT_IN_NAMES, THOUGHTS, Calls, Thought
from qjax.text.detection import Habits, Render, detect_habits, detect_thought
from qjax.text.history import write_chat
from qjax.text.messages import Tool, read_messages, read_tools
from qjax.text.prompts import ChatPrompt
from qjax.text.thoughts import reasoning_after

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The arguments of `apply_chat_template` that say what to render, and not how to return it.
_RENDERING_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
# The variables with which templates turn reasoning on and off.
_SWITCHES = ("enable_thinking", "thinking")


class ChatRenderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_model_len: int = sys.maxsize) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._control_tokens = functools.lru_cache(maxsize=4)(functools.partial(ControlTokens, tokenizer))
        self._learned: dict[tuple[str, str, bool], tuple[Thought | None, Habits]] = {}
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
        control = self._control_tokens(template)
        variables = control.hide(variables, "chat_template_kwargs")

        def run(chat: Any, **given: Any) -> str:
            try:
                return str(self._tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **given))
            except Exception as error:  # a template is a program, and can raise anything
                reason = control.reveal(str(error)).partition("Final message to continue:")[0]
                raise ValueError(f"The chat template failed on these messages: {reason}") from error

        has_calls = bool(tools) or any("tool_calls" in message for message in messages)
        known, habits = self._conventions(run, template, variables, has_calls)
        thought = known or THOUGHTS["think"]
        hidden = [
            control.hide(message, f"messages[{index}]", thought.own if message["role"] == "assistant" else ())
            for index, message in enumerate(messages)
        ]
        arguments = {"add_generation_prompt": not continues, **variables}
        arguments |= {"tools": control.hide(tools, "tools") or None, "continue_final_message": continues}
        write = functools.partial(write_chat, run, thought, habits)
        text = write(hidden, **arguments)
        prompts.refuse_unfit_text(control.reveal(text), self._tokenizer, "the prompt", self._max_model_len)
        refuse_what_is_lost(write, hidden, arguments, thought, continues=continues)
        _refuse_unreadable_calls(tools, habits.calls)

        begun = hidden[-1]["content"] if continues else ""
        if control.hides_any(text):
            token_ids = control.encode(text, add_special_tokens=add_special_tokens)
        else:
            token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ChatPrompt(
            token_ids=prompts.with_one_bos(token_ids, self._tokenizer) if add_special_tokens else token_ids,
            tools=tools,
            reasoning=reasoning_after(text, thought, known is not None, begun),
            continues=begun.strip() not in ("", thought.opening),
            thought=thought,
            calls=habits.calls or CALLS["hermes"],
        )

    def _conventions(
        self, run: Render, template: str, variables: Mapping[str, Any], has_calls: bool
    ) -> tuple[Thought | None, Habits]:
        """A variable may choose among conventions, so they are learned for each set of variables."""
        own = {name: value for name, value in variables.items() if name not in _RENDERING_ARGUMENTS}
        key = template, hashlib.sha256(ascii(own).encode()).hexdigest(), has_calls
        if (found := self._learned.get(key)) is None:
            render = functools.partial(run, **own)
            found = detect_thought(render, template), detect_habits(render) if has_calls else Habits()
            self._learned = {**(self._learned if len(self._learned) < 64 else {}), key: found}
        return found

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


def _refuse_unreadable_calls(tools: list[Tool], calls: Calls | None) -> None:
    if tools and calls is None:
        raise ValueError(
            "tools cannot be used with this chat template: qjax does not know the way in which it writes calls, so "
            "they would come back as text. Pass a chat_template that writes them in a convention of docs/tools.md."
        )
    for index, tool in enumerate(tools):
        name = tool["function"]["name"]
        if calls and not calls.forms[0].is_object and re.search(f"[{NOT_IN_NAMES}]", name):
            expected = "without spaces, quotes, brackets or any of '=,;', since this model writes it unquoted"
            raise checks.refusal(f"tools[{index}].function.name", expected, name)
