"""Comparing a model's outputs with those of another model or another engine."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from qjax.evaluation.checking.judging import judge
from qjax.evaluation.checking.verdict import Verdict
from qjax.llm import LLM
from qjax.loading import Source
from qjax.model import Decoder
from qjax.text.outputs import Completion
from qjax.text.prompts import Chat, Prompt, is_batch, is_chat

__all__ = ["Verdict", "check", "check_logprobs_close", "check_teacher_forced", "greedy_outputs"]

# Lengths are rounded up to this, so that similar outputs share one compiled forward pass.
_LENGTH_STEP = 64


class _Output(NamedTuple):
    """vLLM's tuple. A log-probability is a number, or an object that has one as `.logprob`."""

    token_ids: Sequence[int]
    text: str
    logprobs: Sequence[Mapping[int, Any]] | None
    prompt_logprobs: Sequence[Mapping[int, Any] | None] | None = None


def check(source: Source | LLM, *, against: str = "transformers", **options: Any) -> Verdict:
    """Assert that qjax gives the tokens and log-probabilities of another implementation, as `qjax check` does.

    A reference that cannot judge is an `AssertionError` too. Options not listed here are those of `qjax.load`.

    Args:
        against: "transformers", which needs PyTorch, or the URL of an OpenAI-style server with the same model.
        against_dtype: How that computes. By default "float32" for transformers, and "bfloat16" for a server.
        original: What transformers opens in place of `source`. It must hold the same weights.
        served_model_name: Which of the server's models. By default, its first.
        api_key: The server's key.
        tokens: The length of the long text. By default 1024, or well past the model's windows.
    """
    __tracebackhide__ = True
    verdict = judge(source, against=against, **options)
    if verdict.outcome != "pass":
        raise AssertionError(verdict)
    return verdict


def greedy_outputs(
    llm: LLM, prompts: Sequence[Prompt] | Sequence[Chat], *, max_tokens: int, num_logprobs: int
) -> list[Completion]:
    """Continue texts, token ids or chats with the likeliest tokens, whatever the checkpoint's sampling defaults are."""
    if not is_batch(prompts):
        raise ValueError(f"prompts must be a non-empty list of prompts or of chats, not {prompts!r}")
    complete: Any = llm.chat if is_chat(prompts[0]) else llm.generate
    plain = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_tokens": 0, "stop": []}
    return complete(prompts, max_tokens=max_tokens, logprobs=num_logprobs, temperature=0, **plain)


def check_logprobs_close(
    *,
    outputs_0_lst: Sequence[Completion | tuple],
    outputs_1_lst: Sequence[Completion | tuple],
    name_0: str,
    name_1: str,
) -> None:
    """Assert that where two greedy outputs first differ, each one's token is among the other's top log-probabilities.

    An output is a `Completion`, or `(token_ids, text, logprobs)` with the prompt's log-probabilities as an optional
    fourth entry. Those must list the same tokens at every position. A permitted difference gives a warning, and what
    follows it is not compared. Neither are lengths or the log-probabilities' values, so this is a weak check.
    It is vLLM's, except that no outputs, or an output with no tokens, fail.
    """
    if len(outputs_0_lst) != len(outputs_1_lst):
        raise AssertionError(f"{name_0} has {len(outputs_0_lst)} outputs, but {name_1} has {len(outputs_1_lst)}")
    pairs = zip(_read_outputs(outputs_0_lst, name_0), _read_outputs(outputs_1_lst, name_1), strict=True)
    for index, (first, second) in enumerate(pairs):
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


def check_teacher_forced(
    llm: LLM,
    outputs: Sequence[Completion | tuple],
    *,
    tolerance: float,
    prompt_token_ids: Sequence[Sequence[int]] | None = None,
) -> float:
    """Assert that `llm`, fed the tokens of `outputs`, gives the log-probabilities that they list. Returns the gap.

    The gap is the mean absolute difference over every listed token of every step, so a near tie ends nothing.
    `llm` runs its plain forward pass, which no sampling setting touches.

    Args:
        outputs: `Completion`s or vLLM's tuples, from any model with the same vocabulary. They need not be greedy.
        tolerance: The largest gap that passes, in nats.
        prompt_token_ids: The prompt of each output. Only tuples need them.
    """
    read = _read_outputs(outputs, "the reference")
    prompts = _prompts_of(outputs) if prompt_token_ids is None else prompt_token_ids
    if len(prompts) != len(read) or not all(len(prompt) for prompt in prompts):
        raise ValueError(f"prompt_token_ids must hold one non-empty prompt for each of the {len(read)} outputs")
    longest = max(len(prompt) + len(output.token_ids) - 1 for prompt, output in zip(prompts, read, strict=True))
    context = llm.model.config.max_position_embeddings
    if longest > context:
        raise ValueError(f"a prompt and its output take {longest} positions, but the model has {context}")
    width = min(-(-longest // _LENGTH_STEP) * _LENGTH_STEP, context)

    entries = [
        entry
        for index, (prompt, output) in enumerate(zip(prompts, read, strict=True))
        for entry in _compare_steps(llm.model, index, prompt, output, width)
    ]
    gaps = np.array([abs(entry.found - entry.listed) for entry in entries])
    gap = float(gaps.mean())
    if not gap <= tolerance:  # NaN fails too
        worst = entries[gaps.argmax()]
        raise AssertionError(
            f"log-probabilities differ by {gap:.3g} on average, and the tolerance is {tolerance:.3g}. The worst is "
            f"token {worst.token} at prompt {worst.prompt}, step {worst.step}: the model gives {worst.found:.4g}, "
            f"and the reference lists {worst.listed:.4g}"
        )
    return gap


class _Entry(NamedTuple):
    prompt: int
    step: int
    token: int
    listed: float
    found: float


def _compare_steps(model: Decoder, index: int, prompt: Sequence[int], output: _Output, width: int) -> list[_Entry]:
    steps = output.logprobs
    if steps is None or len(steps) != len(output.token_ids) or not all(steps):
        raise AssertionError(f"prompt {index}: the reference needs logprobs for each of its tokens")
    vocab_size, fed = model.config.vocab_size, [*prompt, *output.token_ids[:-1]]
    for token in (*fed, *(token for top in steps for token in top)):
        if not 0 <= token < vocab_size:
            raise AssertionError(f"prompt {index}: token {token} is outside the model's vocabulary of {vocab_size}")

    start, top_ids = len(prompt) - 1, np.zeros((width, max(map(len, steps))), np.int32)
    for step, top in enumerate(steps):
        top_ids[start + step, : len(top)] = list(top)
    found = np.asarray(_logprobs_of(model, np.pad(np.array(fed, np.int32), (0, width - len(fed))), top_ids))
    return [
        _Entry(index, step, token, float(getattr(value, "logprob", value)), float(found[start + step, rank]))
        for step, top in enumerate(steps)
        for rank, (token, value) in enumerate(top.items())
    ]


@jax.jit
def _logprobs_of(
    model: Decoder, token_ids: Int32[np.ndarray, " T"], top_ids: Int32[np.ndarray, "T K"]
) -> Float32[Array, "T K"]:
    return jnp.take_along_axis(jax.nn.log_softmax(model(token_ids[None])[0]), top_ids, axis=-1)


def _read_outputs(outputs: Sequence[Completion | tuple], name: str) -> list[_Output]:
    if len(outputs) == 0:
        raise AssertionError(f"{name} has no outputs")
    read = list(map(_as_output, outputs))
    for index, output in enumerate(read):
        if len(output.token_ids) == 0:
            raise AssertionError(f"prompt {index}: {name} has no tokens")
    return read


def _as_output(output: Completion | tuple) -> _Output:
    if not isinstance(output, tuple | list):
        return _Output(output.token_ids, output.text, output.logprobs)
    if len(output) not in (3, 4):
        raise ValueError(f"an output is (token_ids, text, logprobs[, prompt_logprobs]), not {len(output)} entries")
    return _Output(*output)


def _prompts_of(outputs: Sequence[Completion | tuple]) -> list[list[int]]:
    prompts = [output.prompt_token_ids for output in outputs if not isinstance(output, tuple | list)]
    if len(prompts) != len(outputs):
        raise ValueError("a tuple does not hold its prompt, so pass prompt_token_ids")
    return prompts


def _listed_prompt_tokens(output: _Output) -> list[set[int] | None] | None:
    if output.prompt_logprobs is None:
        return None
    return [None if top is None else set(top) for top in output.prompt_logprobs]
