"""From prompts, chats and options to the engine's requests. `LLM` and the server share it, from any thread."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from checkpoints_convert.generation import GenerationDefaults
from qjax import grammar, prompts
from qjax.chat import markers
from qjax.chat.template import ChatPrompt, ChatRenderer
from qjax.engine import checks
from qjax.engine.options import GenerateOptions, Stopping, random_keys, read_sampling, read_stopping, refuse_unknown
from qjax.engine.request import Request
from qjax.engine.text import Detokenizer, TextStream
from qjax.grammar import ToolChoice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from qjax.constraints import GrammarCompiler, GrammarConstraint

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
    ) -> None:
        self.tokenizer = tokenizer
        self.detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self.vocab_size = self.num_tokens = vocab_size
        self.max_model_len = max_model_len
        self._defaults = defaults
        self._renderer = None if tokenizer is None else ChatRenderer(tokenizer)
        self._eos_token_ids = set(defaults.eos_token_ids)
        if tokenizer is not None:
            self.num_tokens = min(vocab_size, max(tokenizer.get_vocab().values()) + 1)
            if tokenizer.eos_token_id is not None:
                self._eos_token_ids.add(tokenizer.eos_token_id)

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
        return self._renderer.render(messages, tools, template, variables, add_special_tokens)

    def build(
        self, batch: Sequence[Any], n: int, options: GenerateOptions, tool_choice: ToolChoice = _ANY_TOOL
    ) -> list[Request]:
        """`n` requests in a row for each prompt, which is text, token ids or a `ChatPrompt`."""
        refuse_unknown(options)
        sampling = read_sampling(options, self._defaults, self.vocab_size)
        stopping = read_stopping(options, self._eos_token_ids, self.vocab_size)
        add_special_tokens = checks.flag("add_special_tokens", options.get("add_special_tokens", True))
        skip_special_tokens = checks.flag("skip_special_tokens", options.get("skip_special_tokens", True))
        if stopping.strings and self.tokenizer is None:
            raise ValueError("stop needs a tokenizer, and this model has none. Use stop_token_ids.")
        constraint_for = self._constraints(options, stopping, tool_choice)

        requests = []
        for index, keys in enumerate(random_keys(options.get("seed"), len(batch), n)):
            chat = batch[index] if isinstance(batch[index], ChatPrompt) else None
            name = f"prompt {index}" if len(batch) > 1 else "the prompt"
            prompt = batch[index] if chat is None else chat.token_ids
            token_ids = self.encode(prompt, name, add_special_tokens=add_special_tokens)
            constraint = constraint_for(chat)
            requests += [
                Request(
                    prompt_token_ids=token_ids,
                    max_tokens=min(stopping.max_tokens or sys.maxsize, self.max_model_len - len(token_ids)),
                    sampling=sampling,
                    key=key,
                    end_token_ids=stopping.token_ids,
                    text=self._text_stream(chat, stopping, skip_special_tokens),
                    constraint=copy.copy(constraint),
                )
                for key in keys
            ]
        return requests

    def _text_stream(self, chat: ChatPrompt | None, stopping: Stopping, skip_special_tokens: bool) -> TextStream | None:
        if self.detokenizer is None:
            return None
        # Some tokenizers count the markers as special, and the reply cannot be split without them.
        kept = () if chat is None else markers.REASONING + (markers.CALLS if chat.tools else ())
        skipped = self.detokenizer.special_ids(kept) if skip_special_tokens else frozenset()
        return TextStream(self.detokenizer, stopping.strings, skipped=skipped, starts_text=chat is not None)

    def _constraints(
        self, options: GenerateOptions, stopping: Stopping, choice: ToolChoice
    ) -> Callable[[ChatPrompt | None], "GrammarConstraint | None"]:
        """A function from a prompt to its constraint, which compiles each distinct grammar of a call once."""
        schema = grammar.read_response_format(options.get("response_format"))
        compiled: dict[object, GrammarConstraint] = {}

        def constraint_for(chat: ChatPrompt | None) -> "GrammarConstraint | None":
            kind = chat and (chat.reasoning, chat.tags_calls)  # the chats of a call share their tools
            if kind not in compiled:
                if not (schemas := grammar.schemas_to_enforce(schema, chat.tools if chat else (), choice)):
                    return None
                _refuse_other_endings(options, stopping, must_finish=schema is not None or choice.required)
                self._compiler.check(schemas)
                lark = grammar.write_grammar(schema, chat, choice, self._compiler.whole_markers)
                compiled[kind] = self._compiler.compile(lark)
            return compiled[kind]

        return constraint_for

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        if self.tokenizer is None:
            raise ValueError("response_format needs a tokenizer, and this model has none.")
        from qjax.constraints import GrammarCompiler  # Only constrained decoding loads llguidance.

        end_token_ids = {token_id for token_id in self._eos_token_ids if token_id < self.num_tokens}
        return GrammarCompiler(self.tokenizer, end_token_ids, self.vocab_size)


def _refuse_other_endings(options: GenerateOptions, stopping: Stopping, *, must_finish: bool) -> None:
    if options.get("ignore_eos"):
        raise ValueError("ignore_eos cannot be used with a schema, since only the end token can follow the JSON.")
    stop_token_ids = checks.plain(options.get("stop_token_ids"))
    if must_finish and (stopping.strings or stop_token_ids):
        name = "stop" if stopping.strings else "stop_token_ids"
        raise ValueError(f"{name} cannot be used with response_format or a required tool call: it could cut the JSON.")
