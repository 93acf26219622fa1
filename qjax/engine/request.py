"""One completion in the making."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxtyping import Float32, Int32

from qjax.sampling.options import USUAL_TOP_LOGPROBS, Constraint, RandomKey, Sampling
from qjax.text.detokenizing import TextStream
from qjax.text.outputs import Completion, FinishReason, Piece, Timing
from qjax.weights.banks import HostAdapter


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    """A prompt, its settings and its tokens so far.

    Attributes:
        max_tokens: Already cut to what the context leaves.
        min_tokens: While it has fewer tokens, the sampler must choose none of `end_token_ids`, and nothing ends it.
        text: None if there is no tokenizer.
        prefix_scope: Only requests with equal scopes, and the same `adapter`, reuse each other's pages.
        on_end: Called in the step in which it finishes or fails.
        is_watched: Whether someone sees its tokens as they come, so that prompts must not hold them up for long.
        cancelled: Set from any thread. The engine drops the request at its next step.
        failure: Why the engine gave it up, if it did, as a sentence.
        reused_tokens: How many of the prompt's tokens came from pages that an earlier request had computed.
    """

    prompt_token_ids: list[int]
    max_tokens: int
    min_tokens: int = 0
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    key: RandomKey = (0, 0)
    end_token_ids: frozenset[int] = frozenset()
    text: TextStream | None = None
    constraint: Constraint | None = None
    adapter: HostAdapter | None = None
    prefix_scope: Hashable = None
    on_end: Callable[["Request"], object] | None = None

    is_watched: bool = True
    cancelled: bool = False
    failure: str | None = None
    admitted: bool = False
    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    _failure_type: type[Exception] = RuntimeError

    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    _texts: list[str] = dataclasses.field(default_factory=list)
    _logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    _started: float = dataclasses.field(default_factory=time.perf_counter)
    _first_token_time: float = 0.0
    _last_token_time: float = 0.0

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.cancelled or self.failure is not None

    @property
    def max_cached_length(self) -> int:
        """The last token is never fed back, so it takes no room in the cache."""
        return len(self.prompt_token_ids) + self.max_tokens - 1

    @property
    def page_scope(self) -> Hashable:
        """All but its tokens that must agree for a page to be reused."""
        return self.prefix_scope, self.adapter and self.adapter.identity

    @property
    def adjusts(self) -> bool:
        return self.sampling.adjusts or self.min_tokens > 0

    @property
    def may_run(self) -> bool:
        """Whether a run of steps reports all that it asks for."""
        return (self.sampling.logprobs or 0) <= USUAL_TOP_LOGPROBS

    def fail(self, reason: str, error_type: type[Exception] = RuntimeError) -> None:
        if not self.done:
            self._failure_type, self.failure = error_type, reason
            self._announce_end()

    def raise_if_stopped(self) -> None:
        """Raises if it has failed or was cancelled, so that it will never finish."""
        if self.failure is not None:
            raise self._failure_type(self.failure)
        if self.cancelled and self.finish_reason is None:
            raise RuntimeError("This generation was cancelled.")

    def append(self, token_id: int, logprobs: dict[int, float] | None = None) -> None:
        self._last_token_time = time.perf_counter()
        if not self.token_ids:
            self._first_token_time = self._last_token_time
        self.token_ids.append(token_id)
        if logprobs is not None:
            self._logprobs.append(logprobs)

        may_stop = len(self.token_ids) > self.min_tokens
        stopped = may_stop and token_id in self.end_token_ids
        exhausted = len(self.token_ids) == self.max_tokens
        text = ""
        if self.text is not None:
            if not stopped:
                text = self.text.push(token_id, may_stop=may_stop)
            if stopped or exhausted:
                text += self.text.finish(may_stop=may_stop)
            stopped = stopped or self.text.stopped
        self._texts.append(text)
        if stopped or exhausted:
            self.finish_reason = "stop" if stopped else "length"
            self._announce_end()

    def has_piece(self, index: int) -> bool:
        return index < len(self._texts)

    def piece(self, index: int) -> Piece:
        return Piece(
            text=self._texts[index],
            token_ids=[self.token_ids[index]],
            finish_reason=self.finish_reason if index == len(self.token_ids) - 1 else None,
            logprobs=None if self.sampling.logprobs is None else [self._logprobs[index]],
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text="".join(self._texts),
            token_ids=self.token_ids,
            prompt_token_ids=list(self.prompt_token_ids),
            finish_reason=self.finish_reason,
            logprobs=None if self.sampling.logprobs is None else self._logprobs,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            timing=Timing(self._started, self._first_token_time, self._last_token_time),
        )

    def _announce_end(self) -> None:
        if (on_end := self.on_end) is not None:
            on_end(self)


@dataclasses.dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    """Asks for the log-probability of each token of the prompt but the first, and generates nothing."""

    max_tokens: int = 0
    top_k: int = 0
    _chunks: list[Sequence[np.ndarray]] = dataclasses.field(default_factory=list)

    def record(self, start: int, stop: int, scores: Sequence[np.ndarray]) -> None:
        """Takes the predictions of tokens `start` to `stop`. After a preemption, it starts again from 0."""
        self._chunks = self._chunks if start else []
        self._chunks.append(scores)
        if stop == self.max_cached_length:
            self.finish_reason = "length"
            self._announce_end()

    def scores(self) -> tuple[Float32[np.ndarray, " T"], Int32[np.ndarray, "T top_k"], Float32[np.ndarray, "T top_k"]]:
        """Each token's log-probability, and the likeliest tokens in its place with theirs."""
        chosen, top_ids, top = (np.concatenate(parts) for parts in zip(*self._chunks, strict=True))
        return chosen, top_ids[:, : self.top_k], top[:, : self.top_k]
