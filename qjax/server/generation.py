"""Runs a plan, and gives its pieces with reasoning and tool calls apart. Each API only writes them down."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from starlette.types import Send

from qjax.engine.request import Request
from qjax.server.errors import ApiError
from qjax.server.metrics import Metrics
from qjax.server.planning import Plan
from qjax.server.records import Record
from qjax.server.worker import Job, Worker
from qjax.text.outputs import Piece
from qjax.text.reply import ReplyParser


class Usage(NamedTuple):
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    drafts: dict[str, int]

    @classmethod
    def of(cls, requests: Sequence[Request], n: int, generated_tokens: int) -> "Usage":
        """Each `n` requests in a row share a prompt."""
        firsts, counts = requests[::n], ("drafted_tokens", "accepted_tokens")
        drafts = {name: sum(getattr(each, name) for each in requests) for name in counts}
        prompt_tokens = sum(len(each.prompt_token_ids) for each in firsts)
        return cls(prompt_tokens, sum(each.reused_tokens for each in firsts), generated_tokens, drafts)


class Generation:
    """Nothing runs until it is read, and `close` ends what still does."""

    def __init__(self, plan: Plan, worker: Worker, metrics: Metrics, record: Record) -> None:
        self.plan = plan
        self.record = record
        self._worker = worker
        self._metrics = metrics
        # Nothing predicts the first token, so a prompt of one has no scores.
        self._scored = [each for each in plan.scorings if len(each.prompt_token_ids) > 1]
        self._scoring = Job(self._scored)
        self._stopwatch = _Stopwatch(metrics, record)
        self._generating = Job(plan.requests, plan.max_generated, self._stopwatch.count)

    async def pieces(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """What has arrived, each piece with the index of its request."""
        parsers = [ReplyParser(self.plan.chat) for _ in self.plan.requests] if self.plan.chat else None
        async for pieces in self._run():
            yield [(index, parsers[index].parse(piece)) for index, piece in pieces] if parsers else pieces

    async def whole(self) -> Iterator[Piece]:
        """All of each request, as one piece."""
        async for _ in self._run():
            pass
        return map(self._all_of, self.plan.requests)

    def usage(self) -> Usage:
        return Usage.of(self.plan.requests, self.plan.n, self._stopwatch.num_tokens)

    def close(self) -> None:
        self._scoring.cancel()
        self._generating.cancel()
        counts = self.usage()._asdict()
        drafts = counts.pop("drafts")
        self.record.counts = counts | (drafts if any(drafts.values()) else {})

    async def _run(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Prompts are scored before the first piece."""
        if self._scored:
            async for _ in self._worker.run(self._scoring):
                pass
            if any(np.isnan(each.scores()[0]).any() for each in self._scored):
                raise ApiError(500, "The prompt's logits are not finite. If the dtype is float16, try bfloat16.")
        if self.plan.reporting.only_echo:
            yield list(enumerate(map(self._all_of, self.plan.requests)))
        else:
            async for pieces in self._worker.run(self._generating):
                yield pieces
        self._metrics.duration.observe(time.perf_counter() - self.record.arrival)

    def _all_of(self, request: Request) -> Piece:
        if self.plan.reporting.only_echo:
            return Piece(text="", token_ids=[], finish_reason="length")
        out = request.completion()
        piece = Piece(text=out.text, token_ids=out.token_ids, logprobs=out.logprobs, finish_reason=out.finish_reason)
        return ReplyParser(self.plan.chat).parse(piece) if self.plan.chat else piece


# Sends an answer. It raises only before it has sent anything, and otherwise leaves the error in the record.
Write = Callable[[Generation, Send], Awaitable[None]]


class _Stopwatch:
    def __init__(self, metrics: Metrics, record: Record) -> None:
        self.num_tokens = 0
        self._metrics = metrics
        self._record = record
        self._latest: dict[int, float] = {}  # when each request's last token came

    def count(self, pieces: list[tuple[int, Piece]]) -> None:
        now = time.perf_counter()
        if not self.num_tokens:
            self._record.first_token = now
            self._metrics.first_token.observe(now - self._record.arrival)
        self.num_tokens += len(pieces)
        for index, _ in pieces:
            if index in self._latest:
                self._metrics.between_tokens.observe(now - self._latest[index])
            self._latest[index] = now
