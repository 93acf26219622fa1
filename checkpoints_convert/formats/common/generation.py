"""End tokens and sampling defaults, as each kind of checkpoint states them."""

import dataclasses
import math
import reprlib
import warnings
from collections.abc import Callable
from typing import Any

from checkpoints_convert.checkpoint import GenerationDefaults
from checkpoints_convert.files.settings import Settings, is_index, is_integer, is_number, list_of

_GGUF = "general.sampling."


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


_RULES: dict[str, Callable[[Any], bool]] = {
    "suppress_tokens": list_of(is_integer),
    "begin_suppress_tokens": list_of(is_integer),
    "bad_words_ids": list_of(lambda word: list_of(is_integer)(word) and bool(word)),
    "no_repeat_ngram_size": is_index,
    "min_new_tokens": is_index,
    "min_length": is_index,
    "stop_strings": lambda value: _is_text(value) or list_of(_is_text)(value),
    # These two are vLLM's and OpenAI's.
    "presence_penalty": is_number,
    "frequency_penalty": is_number,
}
# The other keys by which transformers chooses tokens, with the values that change nothing. Those that are left out
# limit the length, tune one of these, or say how to run.
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "sequence_bias": [],
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "force_bos_token_to_be_generated": False,
    "forced_eos_token_id": None,
    "forced_decoder_ids": [],
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
}
_NEUTRAL_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def read_generation_defaults(config: Settings, generation: Settings, vocab_size: int) -> GenerationDefaults:
    top_k = generation.checked("top_k", lambda k: is_integer(k) and k >= -1, "an integer of at least -1", None)
    end_tokens = dict.fromkeys(
        _end_tokens(config) + _end_tokens(config.section("text_config")) + _end_tokens(generation)
    )
    rules = {key: value for key, accepts in _RULES.items() if (value := generation.get(key)) and accepts(value)}
    malformed = dict.fromkeys(key for key in _RULES if generation.get(key) and key not in rules)
    return GenerationDefaults(
        eos_token_ids=tuple(token for token in end_tokens if 0 <= token < vocab_size),  # some write -1 for none
        temperature=_temperature(generation),
        top_k=0 if top_k == -1 else top_k,  # vLLM's spelling of "off"
        top_p=generation.checked("top_p", _is_share, "in [0, 1]", None),
        min_p=generation.checked("min_p", _is_share, "in [0, 1]", None),
        repetition_penalty=generation.positive("repetition_penalty", None),
        rules=rules,
        unfollowed=_changed(generation, _NEUTRAL | malformed),
        unfollowed_in_sampling=_changed(generation, _NEUTRAL_IN_SAMPLING),
    )


def _is_share(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1


def _changed(settings: Settings, neutral: dict[str, Any]) -> tuple[str, ...]:
    changed = (key for key, value in neutral.items() if settings.get(key) not in (None, value))
    return tuple(f"{key}={reprlib.repr(settings.get(key))}" for key in changed)


def _temperature(generation: Settings) -> float | None:
    """None means greedy. As in vLLM, a temperature counts without `do_sample`; but an explicit false is obeyed."""
    temperature = generation.checked("temperature", lambda t: is_number(t) and t >= 0, "at least 0", None)
    if not generation.flag("do_sample", temperature is not None):
        return None
    return 1.0 if temperature is None else float(temperature)


def _end_tokens(settings: Settings) -> list[int]:
    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    ids = settings.checked("eos_token_id", lambda ids: all(map(is_integer, as_list(ids))), "one or more token ids", [])
    return as_list(ids)


def read_gguf_generation(metadata: Settings, eos_token_ids: tuple[int, ...]) -> GenerationDefaults:
    """llama.cpp takes any number, and one past either end of a setting's range means what that end does."""

    def number(key: str, lowest: float, highest: float = math.inf) -> Any:
        value = metadata.checked(_GGUF + key, is_number, "a number", None)
        # The file holds the float32 nearest to what its author wrote.
        return None if value is None else min(max(float(f"{value:.7g}"), lowest), highest)

    window, top_k = number("penalty_last_n", -1), number("top_k", 0)
    defaults = GenerationDefaults(
        eos_token_ids,
        temperature=number("temp", 0),
        top_k=None if top_k is None else int(top_k),
        top_p=number("top_p", 0, 1),
        min_p=number("min_p", 0, 1),
        repetition_penalty=None if window == 0 else number("penalty_repeat", 0) or None,
    )
    penalizes = defaults.repetition_penalty not in (None, 1)
    in_sampling: dict[str, Any] = {_GGUF + "mirostat": 0}
    if (number("xtc_threshold", 0) or 0) <= 0.5:
        in_sampling[_GGUF + "xtc_probability"] = 0
    if not _is_our_order(metadata.text(_GGUF + "sequence", ""), defaults):
        in_sampling[_GGUF + "sequence"] = None
    banned = metadata.checked("tokenizer.ggml.suppress_tokens", _RULES["suppress_tokens"], "a list of token ids", [])
    return dataclasses.replace(
        defaults,
        rules={"suppress_tokens": banned} if banned else {},
        unfollowed=_changed(metadata, {_GGUF + "penalty_last_n": -1} if penalizes else {}),
        unfollowed_in_sampling=_changed(metadata, in_sampling),
    )


def _is_our_order(sequence: str, defaults: GenerationDefaults) -> bool:
    """Whether a list of llama.cpp's samplers has those that the file turns on, in the order that qjax runs them."""
    is_on = {
        "penalties": defaults.repetition_penalty not in (None, 1),
        "temperature": defaults.temperature not in (None, 1),
        "top_k": bool(defaults.top_k),
        "top_p": defaults.top_p not in (None, 1),
        "min_p": bool(defaults.min_p),
    }
    ours = [name for name, on in is_on.items() if on]
    theirs = [name for name in sequence.split(";") if name in ours]
    # A temperature does not change which tokens are the likeliest.
    return not sequence or ";".join(theirs).replace("top_k;temperature", "temperature;top_k") == ";".join(ours)


def write_generation_config(defaults: GenerationDefaults) -> dict[str, Any]:
    """The keys of a `generation_config.json`."""
    if lost := (*defaults.unfollowed, *defaults.unfollowed_in_sampling):
        warnings.warn(f"generation_config.json is written without {', '.join(lost)}, which qjax lacks.", stacklevel=5)
    keys = {key: getattr(defaults, key) for key in ("top_k", "top_p", "min_p", "repetition_penalty")}
    keys |= {"do_sample": bool(defaults.temperature), "temperature": defaults.temperature or None}
    keys["eos_token_id"] = list(defaults.eos_token_ids) or None
    if defaults.temperature and defaults.top_k is None:
        keys["top_k"] = 0  # transformers would keep 50
    return {key: value for key, value in keys.items() if value is not None} | defaults.rules


def write_generation(defaults: GenerationDefaults) -> dict[str, Any]:
    return {key: value for key, value in vars(defaults).items() if value not in ((), {}) or key == "eos_token_ids"}


def read_generation(entry: Settings) -> GenerationDefaults:
    def number(key: str) -> float | None:
        return entry.checked(key, is_number, "a number", None)

    rules = entry.section("rules")
    return GenerationDefaults(
        eos_token_ids=tuple(entry.checked("eos_token_ids", list_of(is_index), "a list of token ids")),
        temperature=number("temperature"),
        top_k=entry.checked("top_k", is_integer, "an integer", None),
        top_p=number("top_p"),
        min_p=number("min_p"),
        repetition_penalty=number("repetition_penalty"),
        rules={
            key: rules.checked(key, _RULES.get(key, lambda _: False), "a rule that qjax knows") for key in rules.values
        },
        unfollowed=tuple(entry.texts("unfollowed", [])),
        unfollowed_in_sampling=tuple(entry.texts("unfollowed_in_sampling", [])),
    )
