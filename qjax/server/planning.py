"""From a request's parameters to the engine's requests. It is slow, so threads do it."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from qjax.engine.request import Request, ScoringRequest
from qjax.llm import LLM
from qjax.server.errors import ApiError
from qjax.server.parameters import Parameters, Reporting
from qjax.server.spelling import Speller
from qjax.text.template import ChatPrompt


class Echo(NamedTuple):
    """A prompt as it is sent back.

    Attributes:
        scoring: Gives its log-probabilities, if they were asked for.
        unwritten: How many of its first tokens are not in `text`, because the tokenizer added them.
    """

    text: str
    scoring: ScoringRequest | None = None
    unwritten: int = 0


class Plan(NamedTuple):
    """`n` requests in a row for each prompt.

    Attributes:
        echoes: One for each prompt, or none.
        max_generated: The tokens whose log-probabilities the answer has room for, if it reports them.
    """

    requests: list[Request]
    n: int
    chat: ChatPrompt | None
    echoes: list[Echo]
    reporting: Reporting
    speller: Speller | None
    max_generated: int | None


class Planner:
    def __init__(self, llm: LLM, chat_template: str | None, max_answer_entries: int) -> None:
        self._llm = llm
        self._builder = builder = llm._builder
        self._chat_template = chat_template
        self._max_entries = max_answer_entries
        self._speller = None if builder.detokenizer is None else Speller(llm.tokenizer, builder.detokenizer)
        if self._speller is not None:
            self._index_vocabulary()

    def plan(self, parameters: Parameters, prefix_scope: Hashable) -> Plan:
        options, n, reporting = parameters.options, parameters.n, parameters.reporting
        if self._speller is None and (reporting.echo or reporting.num_top is not None):
            raise ValueError("echo and logprobs need a tokenizer, and this model has none.")
        chat = None
        if parameters.is_chat:
            messages, context = parameters.prompts[0], self._builder.max_model_len
            if isinstance(messages, list) and len(messages) > context:  # Rendering them would take seconds.
                raise ValueError(f"messages has {len(messages)} entries, but max_model_len={context} must hold them.")
            chat = self._builder.render(
                messages,
                options,
                tools=parameters.tools,
                template=self._chat_template,
                variables=parameters.template_variables,
            )
        requests = self._builder.build([chat] if chat else parameters.prompts, n, options, parameters.tool_choice)
        for request in requests:
            request.prefix_scope = prefix_scope
        max_generated = self._room_in_answer(requests, parameters)
        pairs = zip(parameters.prompts, requests[::n], strict=True)
        echoes = [self._echo(prompt, request, reporting.num_top) for prompt, request in pairs if reporting.echo]
        return Plan(requests, n, chat, echoes, reporting, self._speller, max_generated)

    def _index_vocabulary(self) -> None:
        """The first schema, and the first message that spells a control token, would each hold the GIL to do this."""
        with contextlib.suppress(ValueError):
            self._builder.build([[0]], 1, {"response_format": {"type": "null"}})
        with contextlib.suppress(ValueError):
            messages = [{"role": "user", "content": self._llm.tokenizer.eos_token}]
            self._builder.render(messages, {}, tools=None, template=self._chat_template, variables=None)

    def _room_in_answer(self, requests: list[Request], parameters: Parameters) -> int | None:
        reporting = parameters.reporting
        room = self._max_entries // (1 + (reporting.num_top or 0))
        if reporting.echo:
            room -= sum(len(request.prompt_token_ids) for request in requests)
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

    def _echo(self, prompt: Any, request: Request, num_top: int | None) -> Echo:
        tokenizer, token_ids = self._llm.tokenizer, request.prompt_token_ids
        text = prompt if isinstance(prompt, str) else str(tokenizer.decode(prompt, clean_up_tokenization_spaces=False))
        if num_top is None:
            return Echo(text)
        top_k = min(num_top, self._builder.vocab_size)
        scoring = ScoringRequest(prompt_token_ids=token_ids, top_k=top_k, prefix_scope=request.prefix_scope)
        has_added_bos = token_ids[0] == tokenizer.bos_token_id and not text.startswith(tokenizer.bos_token)
        return Echo(text, scoring, unwritten=int(has_added_bos))
