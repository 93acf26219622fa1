"""The keywords of `generate`, `chat` and `stream`, and the checked settings that they become."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from checkpoints_convert.generation import GenerationDefaults
from qjax.engine import checks

DEFAULT_MAX_TOKENS = 256
# Requests for up to this many log-probabilities share their programs.
USUAL_TOP_LOGPROBS = 20

RandomKey = tuple[int, int]


class GenerateOptions(TypedDict, total=False):
    """The options that `generate`, `chat` and `stream` share. `LLM.generate` describes them."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | Sequence[int] | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: int | None
    response_format: Mapping[str, Any] | None
    add_special_tokens: bool
    skip_special_tokens: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is chosen from the logits, and what is reported about it. The defaults are plain greedy decoding."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    logprobs: int | None = None

    @property
    def adjusts(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a completion ends. `max_tokens=None` leaves only the context as its limit."""

    max_tokens: int | None
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()


def refuse_unknown(names: Iterable[str]) -> None:
    known = list(GenerateOptions.__annotations__)
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {similar[0]!r}?" if similar else f"The options are {', '.join(known)}."
            raise TypeError(f"Unknown option {name!r}. {hint}")


def read_sampling(options: GenerateOptions, defaults: GenerationDefaults, vocab_size: int) -> Sampling:
    def setting(name: str, neutral: float) -> Any:
        choices = (options.get(name), getattr(defaults, name, None), neutral)
        return next(choice for choice in choices if choice is not None)

    return Sampling(
        temperature=checks.number("temperature", setting("temperature", 0), minimum=0),
        top_k=min(checks.integer("top_k", setting("top_k", 0), minimum=0), vocab_size),
        top_p=checks.number("top_p", setting("top_p", 1), above=0, maximum=1),
        min_p=checks.number("min_p", setting("min_p", 0), minimum=0, maximum=1),
        repetition_penalty=checks.number("repetition_penalty", setting("repetition_penalty", 1), above=0),
        presence_penalty=checks.number("presence_penalty", setting("presence_penalty", 0)),
        frequency_penalty=checks.number("frequency_penalty", setting("frequency_penalty", 0)),
        logit_bias=_read_logit_bias(options.get("logit_bias"), vocab_size),
        logprobs=checks.optional_integer("logprobs", options.get("logprobs"), minimum=0),
    )


def read_stopping(options: GenerateOptions, eos_token_ids: Iterable[int], vocab_size: int) -> Stopping:
    token_ids = set() if checks.flag("ignore_eos", options.get("ignore_eos", False)) else set(eos_token_ids)
    if (stop_token_ids := options.get("stop_token_ids")) is not None:
        token_ids.update(checks.token_ids("stop_token_ids", stop_token_ids, vocab_size))
    return Stopping(
        max_tokens=checks.optional_integer("max_tokens", options.get("max_tokens", DEFAULT_MAX_TOKENS), minimum=1),
        token_ids=frozenset(token_ids),
        strings=_read_stop_strings(options.get("stop")),
    )


def random_keys(seed: Any, num_prompts: int, num_samples: int) -> list[list[RandomKey]]:
    """A key for each sample of each prompt. With a list of seeds, every prompt counts as the first of its own call."""
    seed = checks.plain(seed)
    if checks.is_list(seed):
        if len(seed) != num_prompts:
            raise ValueError(f"seed must have one entry for each prompt: got {len(seed)} for {num_prompts}.")
        return [random_keys(checks.integer("Each seed", own), 1, num_samples)[0] for own in seed]
    entropy = np.random.SeedSequence().entropy if seed is None else checks.integer("seed", seed) % 2**128

    def key(prompt: int, sample: int) -> RandomKey:
        high, low = np.random.SeedSequence(entropy, spawn_key=(prompt, sample)).generate_state(2).tolist()
        return high, low

    return [[key(prompt, sample) for sample in range(num_samples)] for prompt in range(num_prompts)]


def _read_logit_bias(bias: object, vocab_size: int) -> dict[int, float]:
    if bias is None:
        return {}
    if not isinstance(bias, Mapping):
        raise checks.refusal("logit_bias", "a dict from token ids to numbers", bias)
    token_ids = checks.token_ids("logit_bias", list(bias), vocab_size)
    return {i: checks.number(f"logit_bias[{i}]", value) for i, value in zip(token_ids, bias.values(), strict=True)}


def _read_stop_strings(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = tuple(stop) if checks.is_list(stop) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.refusal("stop", "a non-empty string or a list of them", stop)
    if any("\ud800" <= character <= "\udfff" for string in strings for character in string):
        raise ValueError("stop has a lone surrogate, which is not valid text.")
    return strings
