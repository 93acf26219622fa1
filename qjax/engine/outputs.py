"""What generation returns."""

import dataclasses
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Timing(NamedTuple):
    """Readings of `time.perf_counter()`: when the request was made, and when its first and last tokens arrived."""

    started: float
    first_token: float
    last_token: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One continuation of one prompt.

    Attributes:
        text: The continuation, without the end token or the stop string.
        token_ids: Every generated token, the end token included.
        finish_reason: "stop" after an end token or a stop string, "length" at `max_tokens` or the end of the context.
        logprobs: If asked for, `{token id: log-probability}` for each step: the likeliest tokens and the chosen one.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[dict[int, float]] | None = None
    timing: Timing | None = dataclasses.field(default=None, repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Piece:
    """A part of a streamed completion. Only the last has a `finish_reason`.

    `text` is empty while the tokens so far end inside a character, or in what may become a stop string.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[dict[int, float]] | None = None
