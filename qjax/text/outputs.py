"""What generation returns."""

import dataclasses
import html
import reprlib
from typing import Literal, NamedTuple, TypedDict

FinishReason = Literal["stop", "length", "tool_calls"]


class FunctionCall(TypedDict):
    """`arguments` is the text of a JSON object."""

    name: str
    arguments: str


class ToolCall(TypedDict):
    """A call in OpenAI's shape, which can go back into the messages as it is."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class CallPart(NamedTuple):
    """The next fragment of a call's `arguments`. `index` counts the calls that the reply has begun, from 0.

    The fragments of a call join to its `arguments` in `tool_calls`. A call that turns out cut off or malformed never
    reaches `tool_calls`, and its fragments never join to valid JSON: all that the model wrote for it comes as `text`.
    """

    index: int  # type: ignore[assignment]
    id: str
    name: str
    arguments: str


class Timing(NamedTuple):
    """Readings of `time.perf_counter()`: when the request was made, and when its first and last tokens arrived."""

    started: float
    first_token: float
    last_token: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One continuation of one prompt.

    Attributes:
        text: The continuation, without the end token or the stop string. From a chat, only the answer.
        reasoning: From a chat, what the model wrote as its thought, such as between `<think>` and `</think>`.
        tool_calls: From a chat with tools, the calls that the model made.
        token_ids: Every generated token, the end token included.
        finish_reason: "stop" after an end token or a stop string, "length" at `max_tokens` or the end of the context,
            and "tool_calls" in place of "stop" if there are calls.
        logprobs: If asked for, `{token id: log-probability}` for each step: the likeliest tokens and the chosen one.
        drafted_tokens: How many drafts the model checked. It kept `accepted_tokens` of them.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    drafted_tokens: int = dataclasses.field(default=0, compare=False)
    accepted_tokens: int = dataclasses.field(default=0, compare=False)
    timing: Timing | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        whole = [name for name in ("reasoning", "tool_calls") if getattr(self, name)]
        short = ["token_ids", "prompt_token_ids", *(["logprobs"] if self.logprobs else [])]
        fields = [f"{name}={getattr(self, name)!r}" for name in ("text", *whole, "finish_reason")]
        fields += [f"{name}={reprlib.repr(getattr(self, name))}" for name in short]
        return f"Completion({', '.join(fields)})"

    def _repr_html_(self) -> str:
        parts = []
        if self.reasoning:
            parts.append(f"<details><summary>Reasoning</summary>{_verbatim(self.reasoning)}</details>")
        if self.text:
            parts.append(_verbatim(self.text))
        parts += [_verbatim("\u2192 {name}({arguments})".format_map(call["function"])) for call in self.tool_calls]
        counts = f"{len(self.prompt_token_ids)} tokens in, {len(self.token_ids)} out"
        return f'<div>{"".join(parts)}<small style="opacity: 0.7">{counts} &middot; {self.finish_reason}</small></div>'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Piece:
    """A part of a streamed completion. Only the last has a `finish_reason`.

    `text` is empty while the tokens so far end inside a character, or in what may become a stop string or a
    tool call. `call_parts` has calls as they are written, and `tool_calls` has each whole, once it is complete.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    call_parts: list[CallPart] = dataclasses.field(default_factory=list)


def _verbatim(text: str) -> str:
    # Notebooks typeset dollar signs everywhere but in a <pre>, and HTML drops the newline that starts one.
    return f'<pre style="white-space: pre-wrap; overflow-wrap: anywhere">\n{html.escape(text)}</pre>'
