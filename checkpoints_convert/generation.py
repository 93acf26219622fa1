"""End tokens and sampling defaults, as each kind of checkpoint states them."""

import dataclasses
from typing import Any

from checkpoints_convert.settings import Settings, is_integer, is_number


@dataclasses.dataclass(frozen=True)
class GenerationDefaults:
    """The checkpoint's end tokens, and its sampling settings: None where it has none."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_generation_defaults(config: Settings, generation: Settings, vocab_size: int) -> GenerationDefaults:
    top_k = generation.checked("top_k", lambda k: is_integer(k) and k >= -1, "an integer of at least -1", None)
    end_tokens = dict.fromkeys(
        _end_tokens(config) + _end_tokens(config.section("text_config")) + _end_tokens(generation)
    )
    return GenerationDefaults(
        eos_token_ids=tuple(token for token in end_tokens if 0 <= token < vocab_size),  # some write -1 for none
        temperature=_temperature(generation),
        top_k=0 if top_k == -1 else top_k,  # vLLM's spelling of "off"
        top_p=generation.checked("top_p", lambda p: is_number(p) and 0 < p <= 1, "in (0, 1]", None),
        min_p=generation.checked("min_p", lambda p: is_number(p) and 0 <= p <= 1, "in [0, 1]", None),
        repetition_penalty=generation.positive("repetition_penalty", None),
    )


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
    return GenerationDefaults(eos_token_ids)


def write_generation(defaults: GenerationDefaults) -> dict[str, Any]:
    return {
        "eos_token_ids": defaults.eos_token_ids,
        "temperature": defaults.temperature,
        "top_k": defaults.top_k,
        "top_p": defaults.top_p,
        "min_p": defaults.min_p,
        "repetition_penalty": defaults.repetition_penalty,
    }


def read_generation(entry: Settings) -> GenerationDefaults:
    def number(key: str) -> float | None:
        return entry.checked(key, is_number, "a number", None)

    def are_ids(value: Any) -> bool:
        return isinstance(value, list) and all(is_integer(each) and each >= 0 for each in value)

    return GenerationDefaults(
        eos_token_ids=tuple(entry.checked("eos_token_ids", are_ids, "a list of token ids")),
        temperature=number("temperature"),
        top_k=entry.checked("top_k", is_integer, "an integer", None),
        top_p=number("top_p"),
        min_p=number("min_p"),
        repetition_penalty=number("repetition_penalty"),
    )
