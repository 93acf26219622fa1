"""The keywords of `generate`, `chat` and `stream`, and the checked settings that they become."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, cast

import numpy as np
from jaxtyping import UInt32

from checkpoints_convert import GenerationDefaults
from qjax import checks

DEFAULT_MAX_TOKENS = 256
# Requests for up to this many log-probabilities share their programs.
USUAL_TOP_LOGPROBS = 20

RandomKey = tuple[int, int]

_Value = TypeVar("_Value")
# One value for all prompts, or a list with one for each.
Each: TypeAlias = _Value | Sequence[_Value]

# What other libraries call our options. Spelling alone would not find these, or would find the opposite.
_OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_completion_tokens", "n_predict"), "max_tokens"),
    **dict.fromkeys(("min_new_tokens", "min_length"), "min_tokens"),
    **dict.fromkeys(("stop_strings", "stop_sequences"), "stop"),
    **dict.fromkeys(("lora_request", "adapter_names"), "adapter"),
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
    "top_logprobs": "logprobs",
    "eos_token_id": "stop_token_ids",
}


class GenerateOptions(TypedDict, total=False):
    """The options that `generate`, `chat` and `stream` share. `LLM.generate` and `LLM.chat` describe them."""

    max_tokens: Each[int | None]
    min_tokens: Each[int | None]
    temperature: Each[float | None]
    top_k: Each[int | None]
    top_p: Each[float | None]
    min_p: Each[float | None]
    seed: Each[int | None]
    repetition_penalty: Each[float | None]
    presence_penalty: Each[float | None]
    frequency_penalty: Each[float | None]
    logit_bias: Each[Mapping[int, float] | None]
    stop: Each[str | Sequence[str] | None]
    stop_token_ids: Each[Sequence[int] | None]
    ignore_eos: Each[bool]
    logprobs: Each[int | None]
    response_format: Each[Mapping[str, Any] | type | None]
    regex: Each[str | None]
    choices: Each[Sequence[str] | None]
    add_special_tokens: Each[bool]
    skip_special_tokens: Each[bool]
    continue_final_message: Each[bool]


class LibraryOptions(GenerateOptions, total=False):
    """With those that no flag or field of a request is named after."""

    adapter: Each[str | None]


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


class Constraint(Protocol):
    """Limits a completion's tokens. If either method raises, or no token is allowed, that request alone fails.

    One that follows a `GrammarConstraint` has it as its `grammar`, so that a batch's masks are made side by side.
    """

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        """`ceil(vocab_size / 32)` words. Bit `i % 32` of word `i // 32` is set if token `i` may come next."""

    def advance(self, token_id: int) -> None:
        """Takes each chosen token once, the last one too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a completion ends. `max_tokens=None` leaves only the context as its limit."""

    max_tokens: int | None
    min_tokens: int = 0
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()


def refuse_unknown(names: Iterable[str]) -> None:
    known = list(LibraryOptions.__annotations__)
    for name in names:
        if name not in known:
            # A looser match is more often another option than a slip of the hand.
            similar = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, known, 1, 0.85)
            hint = f"Did you mean {similar[0]!r}?" if similar else f"The options are {', '.join(known)}."
            raise TypeError(f"Unknown option {name!r}. {hint}")


def for_each_prompt(options: GenerateOptions, num_prompts: int) -> list[GenerateOptions]:
    """Each prompt's own options. Without lists among them, that is `options` itself every time."""
    lists = {}
    for name, given in options.items():
        values = checks.plain(given)
        if not checks.is_list(values):
            continue
        # These are lists already, so it takes a list or a None inside to make a list of them.
        if name in ("stop", "stop_token_ids", "choices") and not any(
            value is None or checks.is_list(checks.plain(value)) or isinstance(value, set | frozenset)
            for value in values
        ):
            continue
        if len(values) != num_prompts:
            raise ValueError(f"{name} must have one entry for each prompt: got {len(values)} for {num_prompts}.")
        lists[name] = values
    if not lists:
        return [options] * num_prompts
    return [cast(GenerateOptions, {**options, **{name: lists[name][i] for name in lists}}) for i in range(num_prompts)]


def read_sampling(options: GenerateOptions, defaults: GenerationDefaults, vocab_size: int) -> Sampling:
    def setting(name: str, neutral: float) -> Any:
        choices = (options.get(name), getattr(defaults, name, defaults.rules.get(name)), neutral)
        return next(choice for choice in choices if choice is not None)

    top_k = checks.integer("top_k", setting("top_k", 0), minimum=-1)
    top_p = checks.number("top_p", setting("top_p", 1), minimum=0, maximum=1)
    sampling = Sampling(
        temperature=checks.number("temperature", setting("temperature", 0), minimum=0),
        top_k=min(max(top_k, 0), vocab_size) if top_p else 1,
        top_p=top_p or 1.0,
        min_p=checks.number("min_p", setting("min_p", 0), minimum=0, maximum=1),
        repetition_penalty=checks.number("repetition_penalty", setting("repetition_penalty", 1), above=0),
        presence_penalty=checks.number("presence_penalty", setting("presence_penalty", 0)),
        frequency_penalty=checks.number("frequency_penalty", setting("frequency_penalty", 0)),
        logit_bias=_read_logit_bias(options.get("logit_bias"), vocab_size),
        logprobs=checks.optional_integer("logprobs", options.get("logprobs"), minimum=0),
    )
    if unfollowed := defaults.unfollowed + (defaults.unfollowed_in_sampling if sampling.temperature else ()):
        raise ValueError(
            f"This checkpoint asks for {', '.join(unfollowed)}, which would change the choice of tokens, and which "
            "qjax cannot follow. To generate without its sampling defaults, load it with generation_config=None."
        )
    return sampling


def read_stopping(options: GenerateOptions, eos_token_ids: Iterable[int], vocab_size: int) -> Stopping:
    token_ids = set() if checks.flag("ignore_eos", options.get("ignore_eos", False)) else set(eos_token_ids)
    if (stop_token_ids := options.get("stop_token_ids")) is not None:
        token_ids.update(checks.token_ids("stop_token_ids", stop_token_ids, vocab_size))
    max_tokens: int | None = None
    if (given := options.get("max_tokens", DEFAULT_MAX_TOKENS)) is not None and checks.plain(given) != -1:
        max_tokens = checks.integer("max_tokens", given, minimum=1)
    min_tokens = checks.optional_integer("min_tokens", options.get("min_tokens"), minimum=0) or 0
    if max_tokens is not None and min_tokens > max_tokens:
        raise checks.refusal("min_tokens", f"at most max_tokens={max_tokens}", min_tokens)
    return Stopping(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        token_ids=frozenset(token_ids),
        strings=read_stop_strings(checks.plain(options.get("stop"))),
    )


def random_keys(seed: Any, prompt_index: int, num_samples: int) -> list[RandomKey]:
    """A key for each sample of a prompt."""
    entropy = np.random.SeedSequence().entropy if seed is None else checks.integer("seed", seed) % 2**128

    def key(sample: int) -> RandomKey:
        high, low = np.random.SeedSequence(entropy, spawn_key=(prompt_index, sample)).generate_state(2).tolist()
        return high, low

    return [key(sample) for sample in range(num_samples)]


def _read_logit_bias(bias: object, vocab_size: int) -> dict[int, float]:
    if bias is None:
        return {}
    if not isinstance(bias, Mapping):
        raise checks.refusal("logit_bias", "a dict from token ids to numbers", bias)
    token_ids = checks.token_ids("logit_bias", list(bias), vocab_size)
    return {i: checks.number(f"logit_bias[{i}]", value) for i, value in zip(token_ids, bias.values(), strict=True)}


def read_stop_strings(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = tuple(stop) if checks.is_list(stop) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.refusal("stop", "a non-empty string or a list of them", stop)
    if any("\ud800" <= character <= "\udfff" for string in strings for character in string):
        raise ValueError("stop has a lone surrogate, which is not valid text.")
    return strings
