"""One completion in the making."""

import dataclasses
import time
from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from qjax.engine.options import RandomKey, Sampling
from qjax.engine.outputs import Completion, FinishReason, Piece, Timing
from qjax.engine.text import TextStream


class Constraint(Protocol):
    """Limits a completion's tokens. If either method raises, or no token is allowed, that request alone fails."""

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        """`ceil(vocab_size / 32)` words. Bit `i % 32` of word `i // 32` is set if token `i` may come next."""

    def advance(self, token_id: int) -> None:
        """Takes each chosen token once, the last one too."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    """A prompt, its settings and its tokens so far.

    Attributes:
        max_tokens: Already cut to what the context leaves.
        text: None if there is no tokenizer.
        pages: The cache pages that the scheduler has given it, in the order of its tokens.
        launched: How many tokens the device has been asked for. This runs ahead of `token_ids`.
        cancelled: Set from any thread. The engine drops the request at its next step.
        failure: Why the engine gave it up, if it did, as a sentence.
        reused_tokens: How many of the prompt's tokens came from pages that an earlier request had computed.
    """

    prompt_token_ids: list[int]
    max_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    key: RandomKey = (0, 0)
    end_token_ids: frozenset[int] = frozenset()
    text: TextStream | None = None
    constraint: Constraint | None = None

    pages: list[int] = dataclasses.field(default_factory=list)
    launched: int = 0
    cancelled: bool = False
    failure: str | None = None
    reused_tokens: int = 0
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
    def launched_length(self) -> int:
        """The length of the sequence that the next step continues."""
        return len(self.prompt_token_ids) + self.launched

    @property
    def max_cached_length(self) -> int:
        """The last token is never fed back, so it takes no room in the cache."""
        return len(self.prompt_token_ids) + self.max_tokens - 1

    def fail(self, reason: str, error_type: type[Exception] = RuntimeError) -> None:
        if not self.done:
            self._failure_type, self.failure = error_type, reason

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

        stopped = token_id in self.end_token_ids
        exhausted = len(self.token_ids) == self.max_tokens
        text = ""
        if self.text is not None:
            if not stopped:
                text = self.text.push(token_id)
            if stopped or exhausted:
                text += self.text.finish()
            stopped = stopped or self.text.stopped
        self._texts.append(text)
        if stopped or exhausted:
            self.finish_reason = "stop" if stopped else "length"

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
            timing=Timing(self._started, self._first_token_time, self._last_token_time),
        )
