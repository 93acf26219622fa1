"""Comparing two engines' greedy outputs, with the meaning of vLLM's `check_logprobs_close`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

StepLogprobs = Mapping[int, Any]


class GeneratedText(Protocol):
    """What is read from a `Completion`."""

    @property
    def token_ids(self) -> Sequence[int]: ...
    @property
    def text(self) -> str: ...
    @property
    def logprobs(self) -> Sequence[StepLogprobs] | None: ...


class _Output(NamedTuple):
    token_ids: Sequence[int]
    text: str
    logprobs: Sequence[StepLogprobs] | None
    prompt_logprobs: Sequence[StepLogprobs | None] | None = None


def check_logprobs_close(
    *,
    outputs_0_lst: Sequence[GeneratedText | tuple],
    outputs_1_lst: Sequence[GeneratedText | tuple],
    name_0: str,
    name_1: str,
) -> None:
    """Assert that where two outputs first differ, each one's token is among the other's top log-probabilities.

    An output is a `Completion`, or `(token_ids, text, logprobs)` with the prompt's log-probabilities as an optional
    fourth entry. Those must list the same tokens at every position. A permitted difference gives a warning, and what
    follows it is not compared. Neither are lengths or the log-probabilities' values, so this is a weak check.
    """
    if len(outputs_0_lst) != len(outputs_1_lst):
        raise AssertionError(f"{name_0} has {len(outputs_0_lst)} outputs, but {name_1} has {len(outputs_1_lst)}")
    for index, pair in enumerate(zip(outputs_0_lst, outputs_1_lst, strict=True)):
        first, second = map(_as_output, pair)
        texts = f"\n  {name_0}: {first.text!r}\n  {name_1}: {second.text!r}"
        if _listed_prompt_tokens(first) != _listed_prompt_tokens(second):
            raise AssertionError(f"prompt {index}: {name_0} and {name_1} list different top tokens within the prompt")

        steps = enumerate(zip(first.token_ids, second.token_ids, strict=False))
        step = next((step for step, (a, b) in steps if a != b), None)
        if step is not None:
            where = f"prompt {index}, step {step}"
            for name, chooser, other_name, other in ((name_0, first, name_1, second), (name_1, second, name_0, first)):
                if other.logprobs is None:
                    raise AssertionError(f"{where}: the tokens differ, and {other_name} has no logprobs{texts}")
                token, top = int(chooser.token_ids[step]), list(other.logprobs[step])
                if token not in top:
                    raise AssertionError(f"{where}: {name} chose {token}, which is not in {other_name}'s {top}{texts}")
            warnings.warn(f"{where}: the outputs part at a near tie{texts}", stacklevel=2)
        elif first.text != second.text:
            warnings.warn(f"prompt {index}: the tokens agree, but the texts differ{texts}", stacklevel=2)


def _as_output(output: GeneratedText | tuple) -> _Output:
    if not isinstance(output, tuple | list):
        return _Output(output.token_ids, output.text, output.logprobs)
    if len(output) not in (3, 4):
        raise ValueError(f"an output is (token_ids, text, logprobs[, prompt_logprobs]), not {len(output)} entries")
    return _Output(*output)


def _listed_prompt_tokens(output: _Output) -> list[set[int] | None] | None:
    if output.prompt_logprobs is None:
        return None
    return [None if top is None else set(top) for top in output.prompt_logprobs]
