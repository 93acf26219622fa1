"""One entry of a response's `choices`. Its long lists are iterators, which do their work as they are written."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from qjax.server.planning import Echo, Plan
from qjax.server.spelling import Speller
from qjax.text.outputs import Piece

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
        self._num_calls = 0

    def part(self, piece: Piece) -> Part | None:
        delta = self._opening | ({"content": piece.text} if piece.text else {}) | _reasoning(piece.reasoning)
        self._opening = {}
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(piece.tool_calls, self._num_calls)]
            self._num_calls += len(piece.tool_calls)
        return self._part(piece, delta=delta) if delta or piece.logprobs or piece.finish_reason else None

    def whole(self, piece: Piece) -> Part:
        message: Part = {"role": "assistant", "content": piece.text, "refusal": None, **_reasoning(piece.reasoning)}
        if piece.tool_calls:
            message |= {"content": piece.text or None, "tool_calls": piece.tool_calls}
        return self._part(piece, message=message)

    def _part(self, piece: Piece, **content: Part) -> Part:
        logprobs = None
        if piece.logprobs:
            logprobs = {"content": map(self._step, piece.token_ids, piece.logprobs), "refusal": None}
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _step(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: self._plan.reporting.num_top]
        return self._entry(token_id, logprobs) | {"top_logprobs": [self._entry(each, logprobs) for each in likeliest]}

    def _entry(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        assert self._plan.speller is not None
        name, raw = self._plan.speller.spell(token_id)
        return {"token": name, "logprob": max(logprobs[token_id], _LOWEST_LOGPROB), "bytes": list(raw)}


class _TextChoice:
    def __init__(self, plan: Plan, index: int) -> None:
        self._speller = plan.speller
        self._index = index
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
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    whole = part

    def _scores(self, echo: Echo) -> Part:
        assert self._speller is not None and echo.scoring is not None
        token_ids = echo.scoring.prompt_token_ids
        chosen, top_ids, top = echo.scoring.scores() if len(token_ids) > 1 else ((), (), ())
        rows: Iterable[Any] = zip(token_ids[1:], chosen, top_ids, top, strict=True)
        steps = (dict(zip(ids.tolist(), row.tolist(), strict=True)) | {i: float(own)} for i, own, ids, row in rows)
        table = _TokenTable(self._speller, 0, skip_special_tokens=False, starts_text=True)
        # Nothing predicts the first token.
        return table.columns(token_ids, [None, *map(float, chosen)], itertools.chain([None], steps), echo.unwritten)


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


def _reasoning(text: str) -> Part:
    """OpenAI has no such field, and clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}
