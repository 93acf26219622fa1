"""One entry of a response's `choices`. Its long lists are iterators, which do their work as they are written."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from qjax.engine.request import ScoringRequest
from qjax.server.planning import Echo, Plan
from qjax.server.spelling import Speller
from qjax.text.outputs import CallPart, Piece

Part = dict[str, Any]

# JSON has no infinity.
_LOWEST_LOGPROB = -9999.0


class Choice(Protocol):
    def part(self, piece: Piece) -> Part | None:
        """The next of a stream. The first has all that was known before, so that its arrival times the first token."""

    def whole(self, piece: Piece) -> Part: ...


def choices_of(plan: Plan) -> Sequence[Choice]:
    return [(_TextChoice if plan.chat is None else _ChatChoice)(plan, index) for index in range(len(plan.requests))]


class _ChatChoice:
    def __init__(self, plan: Plan, index: int) -> None:
        self._plan = plan
        self._index = index
        self._opening: Part = {"role": "assistant", "content": ""}
        self._begun_calls: set[int] = set()

    def part(self, piece: Piece) -> Part | None:
        delta = self._opening | ({"content": piece.text} if piece.text else {}) | _reasoning(piece.reasoning)
        self._opening = {}
        if piece.call_parts:
            delta["tool_calls"] = list(map(self._call_delta, piece.call_parts))
        has_news = delta or piece.logprobs or piece.finish_reason or self._plan.reporting.token_ids
        return self._part(piece, delta=delta) if has_news else None

    def whole(self, piece: Piece) -> Part:
        message: Part = {"role": "assistant", "content": piece.text, "refusal": None, **_reasoning(piece.reasoning)}
        if piece.tool_calls:
            message |= {"content": piece.text or None, "tool_calls": piece.tool_calls}
        return self._part(piece, message=message)

    def _call_delta(self, part: CallPart) -> Part:
        """Clients join whatever comes again, so the id and the name come once."""
        if part.index in self._begun_calls:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        self._begun_calls.add(part.index)
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.index, "id": part.id, "type": "function", "function": function}

    def _part(self, piece: Piece, **content: Part) -> Part:
        logprobs = None
        if piece.logprobs:
            logprobs = {"content": map(self._step, piece.token_ids, piece.logprobs), "refusal": None}
        return {"index": self._index, **content, "logprobs": logprobs, **_ending(self._plan, piece)}

    def _step(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: self._plan.reporting.num_top]
        return self._entry(token_id, logprobs) | {"top_logprobs": [self._entry(each, logprobs) for each in likeliest]}

    def _entry(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        assert self._plan.speller is not None
        name, raw = self._plan.speller.spell(token_id)
        return {"token": name, "logprob": max(logprobs[token_id], _LOWEST_LOGPROB), "bytes": list(raw)}


class _TextChoice:
    def __init__(self, plan: Plan, index: int) -> None:
        self._plan = plan
        self._index = index
        self._has_begun = False
        self._echo = echo = plan.echoes[index // plan.n] if plan.echoes else None
        self._table = None
        if plan.speller is not None and plan.reporting.num_top is not None:
            offset, skips = len(echo.text) if echo else 0, plan.reporting.skip_special_tokens
            self._table = _TokenTable(plan.speller, offset, skip_special_tokens=skips, starts_text=False)

    def part(self, piece: Piece) -> Part:
        echo, self._echo, logprobs = self._echo, None, None
        if self._table is not None:
            steps = piece.logprobs or []
            chosen = (step[token_id] for token_id, step in zip(piece.token_ids, steps, strict=True))
            logprobs = self._table.columns(piece.token_ids, chosen, steps)
            if echo is not None:
                logprobs = {key: itertools.chain(column, logprobs[key]) for key, column in self._scores(echo).items()}
        text = piece.text if echo is None else echo.text + piece.text
        prompt = {} if self._has_begun else about_prompt(self._plan, self._index)
        self._has_begun = True
        return {"index": self._index, "text": text, "logprobs": logprobs, **_ending(self._plan, piece), **prompt}

    whole = part

    def _scores(self, echo: Echo) -> Part:
        plan = self._plan
        assert plan.speller is not None and plan.reporting.num_top is not None
        scoring = plan.scorings[self._index // plan.n]
        token_ids = scoring.prompt_token_ids
        chosen = [None, *(map(float, scoring.scores()[0]) if len(token_ids) > 1 else ())]
        table = _TokenTable(plan.speller, 0, skip_special_tokens=False, starts_text=True)
        return table.columns(token_ids, chosen, _prompt_steps(scoring, plan.reporting.num_top), echo.unwritten)


class _TokenTable:
    """The columns in which `/v1/completions` reports log-probabilities, for one text that starts at `offset`."""

    def __init__(self, speller: Speller, offset: int, *, skip_special_tokens: bool, starts_text: bool) -> None:
        self._spell = speller.spell
        self._text = speller.text_stream(skip_special_tokens=skip_special_tokens, starts_text=starts_text)
        self._offset = offset

    def columns(
        self,
        token_ids: Sequence[int],
        chosen: Iterable[float | None],
        steps: Iterable[Mapping[int, float] | None],
        unwritten: int = 0,
    ) -> Part:
        """The first `unwritten` tokens take no room in the text."""
        return {
            "tokens": (self._spell(token_id)[0] for token_id in token_ids),
            "token_logprobs": (None if each is None else max(each, _LOWEST_LOGPROB) for each in chosen),
            "top_logprobs": (None if step is None else self._by_name(step) for step in steps),
            "text_offset": self._offsets(token_ids, unwritten),
        }

    def _by_name(self, step: Mapping[int, float]) -> dict[str, float]:
        top: dict[str, float] = {}
        for each in sorted(step, key=step.__getitem__, reverse=True):  # two ids can share a name
            top.setdefault(self._spell(each)[0], max(step[each], _LOWEST_LOGPROB))
        return top

    def _offsets(self, token_ids: Sequence[int], unwritten: int) -> Iterator[int]:
        for index, token_id in enumerate(token_ids):
            yield self._offset
            self._offset += len(self._text.push(token_id)) if index >= unwritten else 0


def about_prompt(plan: Plan, index: int) -> Part:
    """vLLM's fields for the prompt of a choice, if they were asked for."""
    part: Part = {"prompt_token_ids": plan.requests[index].prompt_token_ids} if plan.reporting.token_ids else {}
    if (num_top := plan.reporting.num_prompt_top) is None or (speller := plan.speller) is None:
        return part

    def ranked(step: Mapping[int, float]) -> Part:
        return {
            str(token_id): {
                "logprob": max(logprob, _LOWEST_LOGPROB),
                "rank": rank if rank <= num_top else None,
                "decoded_token": speller.spell(token_id)[0],
            }
            for rank, (token_id, logprob) in enumerate(step.items(), 1)
        }

    steps = _prompt_steps(plan.scorings[index // plan.n], num_top)
    return part | {"prompt_logprobs": (None if step is None else ranked(step) for step in steps)}


def _prompt_steps(scoring: ScoringRequest, num_top: int) -> Iterator[dict[int, float] | None]:
    """At each place, the likeliest tokens in order, and the one that is there. Nothing predicts the first."""
    yield None
    if len(scoring.prompt_token_ids) > 1:
        for token_id, own, ids, top in zip(scoring.prompt_token_ids[1:], *scoring.scores(), strict=True):
            yield dict(zip(ids[:num_top].tolist(), top[:num_top].tolist(), strict=True)) | {token_id: float(own)}


def _ending(plan: Plan, piece: Piece) -> Part:
    return {"finish_reason": piece.finish_reason} | ({"token_ids": piece.token_ids} if plan.reporting.token_ids else {})


def _reasoning(text: str) -> Part:
    """OpenAI has no such field, and clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}
