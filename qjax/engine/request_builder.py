"""From prompts, chats and options to the engine's requests. `LLM` and the server share it, from any thread."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from checkpoints_convert import GenerationDefaults
from qjax import checks
from qjax.engine.adapters import Adapters
from qjax.engine.request import Request
from qjax.sampling import grammar
from qjax.sampling.bans import Bans
from qjax.sampling.grammar import ToolChoice
from qjax.sampling.options import (
    GenerateOptions,
    Stopping,
    for_each_prompt,
    random_keys,
    read_sampling,
    read_stop_strings,
    read_stopping,
    refuse_unknown,
)
from qjax.text import prompts
from qjax.text.detokenizing import Detokenizer, TextStream
from qjax.text.prompts import ChatPrompt
from qjax.text.template import ChatRenderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from qjax.sampling.constraints import GrammarCompiler, GrammarConstraint

_ANY_TOOL = ToolChoice()


class RequestBuilder:
    """Checks everything before anything runs.

    Attributes:
        num_tokens: The ids below this spell something. Embedding tables are often padded with rows that do not.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | None",
        defaults: GenerationDefaults,
        *,
        vocab_size: int,
        max_model_len: int,
        adapters: Adapters | None = None,
    ) -> None:
        self.adapters = adapters or Adapters()
        self.tokenizer = tokenizer
        self.detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self.vocab_size = self.num_tokens = vocab_size
        self.max_model_len = max_model_len
        self._defaults = defaults
        self._renderer = None if tokenizer is None else ChatRenderer(tokenizer, max_model_len)
        self._added_ids: dict[Any, int] = {}
        self._eos_token_ids = set(defaults.eos_token_ids)
        if tokenizer is not None:
            self.num_tokens = min(vocab_size, max(tokenizer.get_vocab().values()) + 1)
            self._added_ids = {text: i for text, i in tokenizer.get_added_vocab().items() if i < vocab_size}
            if tokenizer.eos_token_id is not None:
                self._eos_token_ids.add(tokenizer.eos_token_id)
        self.eos_token_ids = tuple(sorted(each for each in self._eos_token_ids if each < vocab_size))
        self._bans = Bans(defaults.rules, self._eos_token_ids, self.num_tokens, vocab_size)

    def encode(self, prompt: Any, name: str, *, add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        return prompts.encode(
            prompt,
            self.tokenizer,
            name=name,
            add_special_tokens=add_special_tokens,
            vocab_size=self.vocab_size,
            max_model_len=self.max_model_len if must_fit else sys.maxsize,
        )

    def render(
        self, messages: Any, options: GenerateOptions, *, tools: Any, template: Any, variables: Mapping[str, Any] | None
    ) -> ChatPrompt:
        if self._renderer is None:
            raise ValueError("This model has no tokenizer, and so no chat template. Give it token ids.")
        add_special_tokens = checks.flag("add_special_tokens", options.get("add_special_tokens", False))
        continues = checks.flag("continue_final_message", options.get("continue_final_message", False))
        return self._renderer.render(messages, tools, template, variables, add_special_tokens, continues)

    def build(
        self,
        batch: Sequence[Any],
        n: int,
        options: GenerateOptions,
        tool_choice: ToolChoice = _ANY_TOOL,
        *,
        takes_lists: bool = False,
    ) -> list[Request]:
        """`n` requests in a row for each prompt, which is text, token ids or a `ChatPrompt`.

        With `takes_lists`, an option may be a list with a value for each prompt.
        """
        refuse_unknown(options)
        own_options = for_each_prompt(options, len(batch)) if takes_lists else [options] * len(batch)
        has_own_seeds = checks.is_list(checks.plain(options.get("seed")))
        compiled: dict[object, GrammarConstraint] = {}
        requests = []
        for index, (prompt, own) in enumerate(zip(batch, own_options, strict=True)):
            if index == 0 or own is not options:
                sampling = read_sampling(own, self._defaults, self.vocab_size)
                stopping = read_stopping(own, self._eos_token_ids, self.vocab_size)
                form = grammar.read_answer_form(own)
                adapter = self.adapters.find(own.get("adapter"))
            add_special_tokens = checks.flag("add_special_tokens", own.get("add_special_tokens", True))
            skip_special_tokens = checks.flag("skip_special_tokens", own.get("skip_special_tokens", True))
            chat = prompt if isinstance(prompt, ChatPrompt) else None
            if chat is None and own.get("continue_final_message"):
                raise ValueError("continue_final_message needs a list of messages. A prompt is always continued.")
            name = f"prompt {index}" if len(batch) > 1 else "the prompt"
            token_ids = self.encode(chat.token_ids if chat else prompt, name, add_special_tokens=add_special_tokens)
            constraint = self._grammar(chat, form, own, stopping, tool_choice, compiled)
            ending = stopping if constraint else self._with_default_endings(stopping, own, len(token_ids))
            requests += [
                Request(
                    prompt_token_ids=token_ids,
                    max_tokens=min(stopping.max_tokens or sys.maxsize, self.max_model_len - len(token_ids)),
                    min_tokens=ending.min_tokens,
                    sampling=sampling if constraint else self._bans.with_bias(sampling),
                    key=key,
                    end_token_ids=stopping.token_ids | self._ends_of_calls(chat, own),
                    text=self._text_stream(chat, ending, skip_special_tokens, is_exact=form is not None),
                    constraint=self._bans.constraint(token_ids, copy.copy(constraint)),
                    adapter=adapter,
                )
                # With a seed of its own, a prompt counts as the first of its own call.
                for key in random_keys(own.get("seed"), 0 if has_own_seeds else index, n)
            ]
        return requests

    def _ends_of_calls(self, chat: ChatPrompt | None, options: GenerateOptions) -> set[int]:
        """Not every checkpoint lists this token, and a model that runs past it makes up its tools' results."""
        if chat is None or not chat.tools or options.get("ignore_eos"):
            return set()
        return {self._added_ids[chat.calls.end]} if chat.calls.end in self._added_ids else set()

    def _with_default_endings(self, stopping: Stopping, options: GenerateOptions, prompt_length: int) -> Stopping:
        rules = self._defaults.rules
        if options.get("min_tokens") is None:
            least = rules.get("min_new_tokens") or max(0, rules.get("min_length", 0) - prompt_length)
            stopping = dataclasses.replace(stopping, min_tokens=least)
        if options.get("stop") is None:
            stopping = dataclasses.replace(stopping, strings=read_stop_strings(rules.get("stop_strings")))
        return stopping

    def _text_stream(
        self, chat: ChatPrompt | None, stopping: Stopping, skip_special_tokens: bool, *, is_exact: bool
    ) -> TextStream | None:
        """Text that `is_exact` keeps its first space, which its grammar has counted."""
        if self.detokenizer is None:
            if stopping.strings:
                raise ValueError("stop needs a tokenizer, and this model has none. Use stop_token_ids.")
            return None
        # Some tokenizers count the markers as special, and the reply cannot be split without them.
        kept = () if chat is None else chat.markers
        return TextStream(
            self.detokenizer,
            stopping.strings,
            skipped=self.detokenizer.special_ids(kept) if skip_special_tokens else frozenset(),
            starts_text=chat is not None and not (chat.continues or is_exact),
            chat=chat,
        )

    def _grammar(
        self,
        chat: ChatPrompt | None,
        schema: grammar.Schema | None,
        options: GenerateOptions,
        stopping: Stopping,
        choice: ToolChoice,
        compiled: dict[object, "GrammarConstraint"],
    ) -> "GrammarConstraint | None":
        """`compiled` has the call's grammars so far, so that each is compiled once."""
        if not (schemas := grammar.schemas_to_enforce(schema, chat, choice)):
            return None
        _refuse_other_endings(options, stopping, must_finish=schema is not None or choice.required)
        forms = [id(options.get(name)) for name in ("response_format", "regex", "choices")]
        kind = *forms, chat and (chat.reasoning, chat.thought, chat.calls)  # the chats of a call share their tools
        if kind not in compiled:
            compiled[kind] = self._compiler.compile(schemas, chat, choice)
        return compiled[kind]

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        if self.tokenizer is None:
            raise ValueError("Constrained decoding needs a tokenizer, and this model has none.")
        from qjax.sampling.constraints import GrammarCompiler  # Only constrained decoding loads llguidance.

        end_token_ids = {token_id for token_id in self._eos_token_ids if token_id < self.num_tokens}
        return GrammarCompiler(self.tokenizer, end_token_ids, self.vocab_size)


def _refuse_other_endings(options: GenerateOptions, stopping: Stopping, *, must_finish: bool) -> None:
    if options.get("ignore_eos") or stopping.min_tokens:
        name = "min_tokens" if stopping.min_tokens else "ignore_eos"
        raise ValueError(f"{name} cannot be used with a schema, regex or choices: only the end token can follow.")
    stop_token_ids = checks.plain(options.get("stop_token_ids"))
    if must_finish and (stopping.strings or stop_token_ids):
        name = "stop" if stopping.strings else "stop_token_ids"
        raise ValueError(f"{name} cannot be used with a constrained answer or a required call: it could cut them.")
