"""From a request's parameters to the engine's requests and the response's choices. It is slow, so threads do it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from qjax.engine.request import Request, ScoringRequest
from qjax.llm import LLM
from qjax.server.choices import ChatChoice, Choice, Echo, TextChoice, TokenTable
from qjax.server.parameters import Parameters
from qjax.server.spelling import Speller


class Scoring(NamedTuple):
    """For an echo's log-probabilities: the request to run, and what to call when it has finished."""

    request: ScoringRequest
    tabulate: Callable[[], None]


class Plan(NamedTuple):
    """There is a request for each choice, unless the prompts are only echoed."""

    parameters: Parameters
    requests: list[Request]
    choices: list[Choice]
    scorings: list[Scoring]
    prompt_tokens: int


class Planner:
    def __init__(self, llm: LLM, chat_template: str | None) -> None:
        self._llm = llm
        self._builder = builder = llm._builder
        self._chat_template = chat_template
        self._speller = None if builder.detokenizer is None else Speller(llm.tokenizer, builder.detokenizer)

    def plan(self, parameters: Parameters) -> Plan:
        options, n, num_top = parameters.options, parameters.n, parameters.options["logprobs"]
        if self._speller is None and (parameters.echo or num_top is not None):
            raise ValueError("echo and logprobs need a tokenizer, and this model has none.")
        choices: list[Choice] = []
        scorings = []
        if parameters.is_chat:
            chat = self._builder.render(
                parameters.prompts[0],
                options,
                tools=parameters.tools,
                template=self._chat_template,
                variables=parameters.template_variables,
            )
            requests = self._builder.build([chat], n, options, parameters.tool_choice)
            choices += [ChatChoice(index, chat, self._speller, num_top or 0) for index in range(n)]
        else:
            requests = self._builder.build(parameters.prompts, n, options)
            for prompt, request in zip(parameters.prompts, requests[::n], strict=True):
                echo = Echo(self._text(prompt), is_all=parameters.only_echo) if parameters.echo else None
                if echo is not None and num_top is not None:
                    scorings.append(self._scoring(echo, request.prompt_token_ids, num_top))
                for _ in range(n):
                    choices.append(TextChoice(len(choices), echo, self._table(echo, parameters)))
        prompt_tokens = sum(len(request.prompt_token_ids) for request in requests[::n])
        return Plan(parameters, [] if parameters.only_echo else requests, choices, scorings, prompt_tokens)

    def _table(self, echo: Echo | None, parameters: Parameters) -> TokenTable | None:
        if self._speller is None or parameters.options["logprobs"] is None:
            return None
        skip = parameters.options.get("skip_special_tokens", True)
        return TokenTable(self._speller, len(echo.text) if echo else 0, skip_special_tokens=skip, starts_text=False)

    def _text(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        return str(self._llm.tokenizer.decode(prompt, clean_up_tokenization_spaces=False))

    def _scoring(self, echo: Echo, token_ids: list[int], num_top: int) -> Scoring:
        assert self._speller is not None
        tokenizer = self._llm.tokenizer
        request = ScoringRequest(prompt_token_ids=token_ids, top_k=min(num_top, self._builder.vocab_size))
        table = TokenTable(self._speller, 0, skip_special_tokens=False, starts_text=True)
        has_added_bos = token_ids[0] == tokenizer.bos_token_id and not echo.text.startswith(tokenizer.bos_token)
        return Scoring(request, functools.partial(echo.tabulate, request, table, unwritten=int(has_added_bos)))
