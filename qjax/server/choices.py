"""One entry of a response's `choices`, as streamed parts. The whole entry is those parts joined."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from qjax.chat.reply import ReplyParser
from qjax.chat.template import ChatPrompt
from qjax.engine.outputs import Piece
from qjax.engine.request import ScoringRequest
from qjax.server.errors import ApiError
from qjax.server.spelling import Speller

Part = dict[str, Any]

# JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Choice(Protocol):
    def opening(self) -> Part | None:
        """What is known before the first token."""

    def part(self, piece: Piece) -> Part | None: ...

    def join(self, parts: Sequence[Part]) -> Part: ...


class ChatChoice:
    """`speller` is None unless log-probabilities were asked for."""

    def __init__(self, index: int, prompt: ChatPrompt, speller: Speller | None, num_top: int) -> None:
        self._index = index
        self._parser = ReplyParser(prompt)
        self._speller = speller
        self._num_top = num_top
        self._num_calls = 0

    def opening(self) -> Part:
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def part(self, piece: Piece) -> Part | None:
        piece = self._parser.parse(piece)
        delta: Part = {"content": piece.text} if piece.text else {}
        delta |= _reasoning(piece.reasoning)
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(piece.tool_calls, self._num_calls)]
            self._num_calls += len(piece.tool_calls)
        if not (delta or piece.logprobs or piece.finish_reason):
            return None
        logprobs = None
        if piece.logprobs:
            logprobs = {"content": list(map(self._step, piece.token_ids, piece.logprobs)), "refusal": None}
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def join(self, parts: Sequence[Part]) -> Part:
        text, reasoning = ("".join(part["delta"].get(key, "") for part in parts) for key in ("content", "reasoning"))
        message: Part = {"role": "assistant", "content": text, "refusal": None, **_reasoning(reasoning)}
        if calls := [call for part in parts for call in part["delta"].get("tool_calls", ())]:
            message["content"] = text or None
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        steps = [step for part in parts if part["logprobs"] for step in part["logprobs"]["content"]]
        return {
            "index": self._index,
            "message": message,
            "logprobs": {"content": steps, "refusal": None} if steps else None,
            "finish_reason": parts[-1]["finish_reason"],
        }

    def _step(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: self._num_top]
        return self._entry(token_id, logprobs) | {"top_logprobs": [self._entry(each, logprobs) for each in likeliest]}

    def _entry(self, token_id: int, logprobs: Mapping[int, float]) -> Part:
        assert self._speller is not None
        name, raw = self._speller.spell(token_id)
        return {"token": name, "logprob": max(logprobs[token_id], _LOWEST_LOGPROB), "bytes": list(raw)}


class TokenTable:
    """The columns in which `/v1/completions` reports log-probabilities, for one text that starts at `offset`."""

    def __init__(self, speller: Speller, offset: int, *, skip_special_tokens: bool, starts_text: bool) -> None:
        self._speller = speller
        self._text = speller.text_stream(skip_special_tokens=skip_special_tokens, starts_text=starts_text)
        self._offset = offset

    def columns(
        self, token_ids: Sequence[int], steps: Sequence[Mapping[int, float] | None], unwritten: int = 0
    ) -> Part:
        """The first `unwritten` tokens take no room in the text."""
        pairs = enumerate(zip(token_ids, steps, strict=True))
        rows = [self._row(token_id, step, is_written=index >= unwritten) for index, (token_id, step) in pairs]
        return dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))

    def _row(self, token_id: int, step: Mapping[int, float] | None, *, is_written: bool) -> tuple[str, Any, Any, int]:
        name, offset = self._speller.spell(token_id)[0], self._offset
        self._offset += len(self._text.push(token_id)) if is_written else 0
        if step is None:
            return name, None, None, offset
        top: dict[str, float] = {}
        for each in sorted(step, key=step.__getitem__, reverse=True):  # two ids can share a name
            top.setdefault(self._speller.spell(each)[0], max(step[each], _LOWEST_LOGPROB))
        return name, max(step[token_id], _LOWEST_LOGPROB), top, offset


class Echo:
    """A prompt as it is sent back. `is_all` means that nothing is generated after it."""

    def __init__(self, text: str, *, is_all: bool) -> None:
        self.text = text
        self.is_all = is_all
        self.logprobs: Part | None = None

    def tabulate(self, scored: ScoringRequest, table: TokenTable, unwritten: int) -> None:
        """Sets `logprobs` from a finished request. Nothing predicts the first token."""
        steps: list[dict[int, float] | None] = [None]
        if len(token_ids := scored.prompt_token_ids) > 1:
            chosen, top_ids, top = scored.scores()
            if np.isnan(chosen).any():
                raise ApiError(500, "The prompt's logits are not finite. If the dtype is float16, try bfloat16.")
            rows = zip(token_ids[1:], chosen.tolist(), top_ids.tolist(), top.tolist(), strict=True)
            steps += [dict(zip([*ids, own_id], [*values, own], strict=True)) for own_id, own, ids, values in rows]
        self.logprobs = table.columns(token_ids, steps, unwritten)


class TextChoice:
    def __init__(self, index: int, echo: Echo | None, table: TokenTable | None) -> None:
        self._index = index
        self._echo = echo
        self._table = table

    def opening(self) -> Part | None:
        if self._echo is None:
            return None
        return self._part(self._echo.text, self._echo.logprobs, "length" if self._echo.is_all else None)

    def part(self, piece: Piece) -> Part:
        logprobs = self._table.columns(piece.token_ids, piece.logprobs or ()) if self._table else None
        return self._part(piece.text, logprobs, piece.finish_reason)

    def join(self, parts: Sequence[Part]) -> Part:
        logprobs = None
        if self._table:
            logprobs = {key: [row for part in parts for row in part["logprobs"][key]] for key in _COLUMNS}
        return self._part("".join(part["text"] for part in parts), logprobs, parts[-1]["finish_reason"])

    def _part(self, text: str, logprobs: Part | None, finish_reason: str | None) -> Part:
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


def _reasoning(text: str) -> Part:
    """OpenAI has no such field, and clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}
