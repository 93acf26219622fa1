"""The one thread that steps the engine, and the jobs through which the event loop hears from it."""

import asyncio
import collections
import contextlib
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from qjax.engine.engine import Engine
from qjax.engine.request import Request
from qjax.server import limits
from qjax.server.errors import ApiError
from qjax.text.outputs import Piece

_logger = logging.getLogger(__name__)

_PIECES_AT_ONCE = 256


class News(NamedTuple):
    """What a step has brought a job. Each piece comes with the index of its request."""

    pieces: list[tuple[int, Piece]]
    failure: ApiError | None
    is_last: bool


class Job:
    """Requests that are made and heard from together. Apart from `collect`, it belongs to the event loop."""

    def __init__(
        self,
        requests: Sequence[Request],
        max_tokens: int | None = None,
        on_pieces: Callable[[list[tuple[int, Piece]]], None] | None = None,
    ) -> None:
        """`max_tokens` is for all the requests together. Tokens count, and reach `on_pieces`, before they are read."""
        self.requests = requests
        self._on_pieces = on_pieces
        self._max_tokens = max_tokens
        self._num_tokens = 0
        self._collected = dict.fromkeys(range(len(requests)), 0)  # tokens so far, of each unfinished request
        self._unread: collections.deque[tuple[int, Piece]] = collections.deque()
        self._error: ApiError | None = None
        self._ended = False
        self._changed = asyncio.Event()

    async def pieces(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """What has arrived since the last time, until every request has ended. After a long wait, that is nothing."""
        while not self._ended or self._unread:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.PING_SECONDS):
                    # A backlog goes in parts, between which the loop serves others.
                    await (asyncio.sleep(0) if self._unread else self._changed.wait())
            self._changed.clear()
            yield [self._unread.popleft() for _ in range(min(len(self._unread), _PIECES_AT_ONCE))]
        if self._error is not None:
            raise self._error

    def receive(self, news: News) -> None:
        if self._ended:
            return
        self._unread += news.pieces
        self._num_tokens += len(news.pieces)
        if news.pieces and self._on_pieces is not None:
            self._on_pieces(news.pieces)
        self._error = news.failure or self._excess()
        self._ended = news.is_last or self._error is not None
        if self._error is not None:
            self.cancel()
        self._changed.set()

    def cancel(self) -> None:
        for request in self.requests:
            request.cancelled = True

    def collect(self) -> News:
        """Called between steps, so that no request is half changed."""
        pieces, failure = [], None
        for index, count in list(self._collected.items()):
            request = self.requests[index]
            if len(request.token_ids) > count and request.failure is None:
                pieces += [(index, request.piece(step)) for step in range(count, len(request.token_ids))]
                self._collected[index] = len(request.token_ids)
            if request.done:
                failure = failure or request.failure
                del self._collected[index]
        return News(
            pieces, ApiError(500, failure) if failure else None, is_last=failure is not None or not self._collected
        )

    def _excess(self) -> ApiError | None:
        if self._max_tokens is not None and self._num_tokens > self._max_tokens:
            reason = (
                f"grew past {self._max_tokens} tokens, the most whose log-probabilities this server reports at once"
            )
            return ApiError(400, f"The answer {reason}. Lower n or logprobs.", code="answer_too_large")
        if len(self._unread) > limits.MAX_UNREAD_TOKENS:
            return ApiError(408, f"The client fell more than {limits.MAX_UNREAD_TOKENS} tokens behind its stream.")
        return None


class Worker:
    """Never waits for a client, so one that reads slowly holds up nobody else."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine = engine
        self._loop = loop
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self._thread = threading.Thread(target=self._run, name="qjax-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def run(self, job: Job) -> AsyncIterator[list[tuple[int, Piece]]]:
        self._engine.add(job.requests)  # now, since a guided run goes on until it sees a new request
        self._inbox.put(job)
        return job.pieces()

    def give_up(self) -> None:
        """Ends the jobs that it has, at once. Called from the event loop."""
        _deliver(self._failures(503, "The server is stopping, and its --drain-timeout has passed."))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if not self._admit():
                    return
                self._step()
            except Exception:
                _logger.exception("The engine's thread gave up its requests.")
                # The error may quote one client's request, so it is for the log alone.
                self._send(self._failures(500, "The engine failed. The server's log says why."))

    def _failures(self, status: int, message: str) -> list[tuple[Job, News]]:
        return [(job, News([], ApiError(status, message), is_last=True)) for job in self._jobs]

    def _admit(self) -> bool:
        """Takes what is in the inbox, and waits for it if there is nothing else to do. False means stop."""
        while not (self._inbox.empty() and (self._jobs or self._engine.has_work)):
            if (job := self._inbox.get()) is None:
                return False
            self._jobs.append(job)
        return True

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception:
            # The engine has failed the requests of that step, and goes on with the others.
            _logger.exception("A step failed.")
        self._send([(job, job.collect()) for job in self._jobs])

    def _send(self, collected: list[tuple[Job, News]]) -> None:
        self._jobs = [job for job, news in collected if not news.is_last]
        # One call for the whole step, since waking the loop costs far more than a piece does.
        if worth_telling := [(job, news) for job, news in collected if news.pieces or news.is_last]:
            self._loop.call_soon_threadsafe(_deliver, worth_telling)


def _deliver(collected: Sequence[tuple[Job, News]]) -> None:
    for job, news in collected:
        job.receive(news)
