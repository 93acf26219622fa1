"""From a request's parameters to the engine's requests. It is slow, so threads do it."""

import contextlib
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from qjax.engine.request import Request, ScoringRequest
from qjax.llm import LLM
from qjax.sampling.options import GenerateOptions, LibraryOptions
from qjax.server.errors import ApiError
from qjax.server.folding import foldings, with_one_system_message
from qjax.server.models import Model
from qjax.server.parameters import Parameters, Reporting
from qjax.server.spelling import Speller
from qjax.text.template import ChatPrompt

_THINKING = {"reasoning_effort", "enable_thinking", "thinking"}


class Echo(NamedTuple):
    """A prompt as it is sent back. Its first `unwritten` tokens are not in `text`, because the tokenizer added them."""

    text: str
    unwritten: int


class Plan(NamedTuple):
    """`n` requests in a row for each prompt.

    Attributes:
        echoes: One for each prompt, or none.
        scorings: One for each prompt, if the answer has their log-probabilities.
        max_generated: The tokens whose log-probabilities the answer has room for, if it reports them.
    """

    model: str
    requests: list[Request]
    n: int
    options: GenerateOptions
    chat: ChatPrompt | None
    echoes: list[Echo]
    scorings: list[ScoringRequest]
    reporting: Reporting
    speller: Speller | None
    max_generated: int | None


class Planner:
    def __init__(
        self, llm: LLM, chat_template: str | None, template_variables: Mapping[str, Any], max_answer_entries: int
    ) -> None:
        self.builder = builder = llm._builder
        self._llm = llm
        self._chat_template = chat_template
        self._template_variables = template_variables
        self._max_entries = max_answer_entries
        self._speller = None if builder.detokenizer is None else Speller(llm.tokenizer, builder.detokenizer)
        if self._speller is not None:
            self._index_vocabulary()
        if template_variables:  # A bad one would otherwise show only as an error in every request.
            chat = [{"role": "user", "content": ""}]
            builder.render(chat, {}, tools=None, template="{{ documents }}", variables=template_variables)

    def plan(self, model: Model, parameters: Parameters, prefix_scope: Hashable) -> Plan:
        options, n, reporting = parameters.options, parameters.n, parameters.reporting
        options = LibraryOptions(**options, adapter=model.adapter)
        if self._speller is None and (reporting.echo or (reporting.num_top, reporting.num_prompt_top) != (None, None)):
            raise ValueError("echo and logprobs need a tokenizer, and this model has none.")
        chat = self.render(parameters) if parameters.is_chat else None
        requests = self.builder.build([chat] if chat else parameters.prompts, n, options, parameters.tool_choice)
        for request in requests:
            request.prefix_scope = prefix_scope
        max_generated = self._room_in_answer(requests, parameters)
        pairs = zip(parameters.prompts, requests[::n], strict=True)
        echoes = [self._echo(prompt, request) for prompt, request in pairs if reporting.echo]
        tops = [each for each in (reporting.num_top if echoes else None, reporting.num_prompt_top) if each is not None]
        top_k = min(max(tops, default=0), self.builder.vocab_size)
        scorings = [
            ScoringRequest(
                prompt_token_ids=request.prompt_token_ids,
                top_k=top_k,
                adapter=request.adapter,
                prefix_scope=prefix_scope,
            )
            for request in requests[::n]
            if tops
        ]
        return Plan(model.name, requests, n, options, chat, echoes, scorings, reporting, self._speller, max_generated)

    def render(self, parameters: Parameters) -> ChatPrompt:
        messages, context = parameters.prompts[0], self.builder.max_model_len
        for name, entries in (("messages", messages), ("tools", parameters.tools)):
            if isinstance(entries, list) and len(entries) > context:  # Rendering them would take seconds.
                raise ValueError(f"{name} has {len(entries)} entries, but max_model_len={context} must hold them.")
        own, defaults = parameters.template_variables, self._template_variables
        if own.keys() & _THINKING:  # These say one thing in three ways, so a request's replaces them all.
            defaults = {name: value for name, value in defaults.items() if name not in _THINKING}
        render = functools.partial(
            self.builder.render,
            options=parameters.options,
            tools=parameters.tools,
            template=self._chat_template,
            variables={**defaults, **own},
        )
        *earlier, last = foldings(messages) if parameters.may_fold else with_one_system_message(messages)
        for chat in earlier:
            with contextlib.suppress(ValueError):
                return render(chat)
        return render(last)

    def _index_vocabulary(self) -> None:
        """The first schema, and the first message that spells a control token, would each hold the GIL to do this."""
        with contextlib.suppress(ValueError):
            self.builder.build([[0]], 1, {"response_format": {"type": "null"}})
        with contextlib.suppress(ValueError):
            messages = [{"role": "user", "content": self._llm.tokenizer.eos_token}]
            self.builder.render(messages, {}, tools=None, template=self._chat_template, variables=None)

    def _room_in_answer(self, requests: list[Request], parameters: Parameters) -> int | None:
        reporting, per_token = parameters.reporting, 1 + (parameters.reporting.num_top or 0)
        per_prompt_token = reporting.echo * per_token + reporting.token_ids
        per_prompt_token += 0 if reporting.num_prompt_top is None else 1 + reporting.num_prompt_top
        prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        room = (self._max_entries - per_prompt_token * prompt_tokens) // per_token
        grows = reporting.num_top is not None and not reporting.only_echo
        # Without a limit of its own, an answer seldom fills the context. It is checked as it grows.
        is_limited = parameters.options["max_tokens"] is not None
        if room < (sum(request.max_tokens for request in requests) if grows and is_limited else 0):
            message = (
                f"The answer could hold more than this server's limit of {self._max_entries} echoed tokens and "
                "log-probabilities. Lower n, logprobs or max_tokens, or send fewer prompts at once."
            )
            raise ApiError(400, message, code="answer_too_large")
        return room if grows else None

    def _echo(self, prompt: Any, request: Request) -> Echo:
        tokenizer = self._llm.tokenizer
        text = prompt if isinstance(prompt, str) else str(tokenizer.decode(prompt, clean_up_tokenization_spaces=False))
        starts_with_bos = request.prompt_token_ids[0] == tokenizer.bos_token_id
        return Echo(text, unwritten=int(starts_with_bos and not text.startswith(tokenizer.bos_token)))
