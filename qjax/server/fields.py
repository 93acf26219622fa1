"""Sorts the fields of a request. An operator cannot change what a client sends, so an unknown one is only logged."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from qjax import checks
from qjax.server import limits
from qjax.server.errors import ApiError

Ignore = Callable[[str], None]

# Hints, and settings of a hosted service. They are not logged, since nothing in the answer depends on them.
_WITHOUT_EFFECT = {
    *("metadata", "client_metadata", "store", "service_tier", "prediction", "verbosity", "truncation", "cache_control"),
    *("prompt_cache_options", "prompt_cache_retention", "include_obfuscation", "summary"),
}
# These would change the answer. Where one is not taken, it may only be empty, or have the value that asks for nothing.
_REFUSED: dict[str, Any] = {
    # OpenAI's and Anthropic's
    **dict.fromkeys(("suffix", "audio", "functions", "moderation", "background", "container", "compaction")),
    **dict.fromkeys(("previous_response_id", "conversation", "thread")),
    **{"modalities": ["text"], "function_call": "none", "best_of": 1, "resumption": {"type": "disabled"}},
    # Those of one route, on another
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "system", "tools", "echo", "response_format")),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences")),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids")),
    **{"n": 1},
    # vLLM's
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "truncate_prompt_tokens", "allowed_token_ids")),
    **dict.fromkeys(("bad_words", "logits_processors", "prompt_embeds", "chat_template", "documents", "lora_request")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag")),
    **dict.fromkeys(("logprob_token_ids", "return_tokens_as_token_ids", "repetition_detection", "whitespace_pattern")),
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties")),
    **{"length_penalty": 1, "thinking_token_budget": -1},
    # Those of our library, SGLang, llama.cpp and transformers
    **dict.fromkeys(("adapter", "lora_path", "lora")),
    **dict.fromkeys(("grammar", "json_schema", "mirostat", "max_new_tokens", "min_new_tokens")),
    **{"n_predict": -1, "repeat_penalty": 1, "typical_p": 1},
}
# Other servers' own, though each is close to one of ours.
_LOOKALIKES = ("speed", "mode", "models", "reasoning_format")
_ADVICE = {
    **dict.fromkeys(("previous_response_id", "conversation", "thread"), " This server stores nothing: send it all."),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), " Use structured_outputs."),
    **dict.fromkeys(("adapter", "lora_path", "lora", "lora_request"), " Give an adapter's name as the model."),
}


def take(value: Any, taken: Collection[str], ignore: Ignore, within: str = "") -> dict[str, Any]:
    """The `taken` fields, less the nulls, of a body or of the object at its field `within`."""
    if not isinstance(value, Mapping):
        raise checks.refusal(within, "an object", value)
    if len(value) > limits.MAX_FIELDS:
        raise ValueError(f"{within or 'The body'} has {len(value)} fields, and the limit is {limits.MAX_FIELDS}.")
    given = {name: each for name, each in value.items() if each is not None and name not in _WITHOUT_EFFECT}
    for name in (name for name in given if name not in taken):
        path = f"{within}.{name}".removeprefix(".")[: limits.MAX_NAME_LENGTH]
        if name in _REFUSED:
            if given[name] and given[name] != _REFUSED[name]:
                raise unsupported(path, _ADVICE.get(name, ""))
        elif name not in _LOOKALIKES and (meant := _meant_by(name[: limits.MAX_NAME_LENGTH], taken)):
            raise unsupported(path, f" Did you mean {meant!r}?")
        else:
            ignore(path)
    return {name: each for name, each in given.items() if name in taken}


def unsupported(name: str, advice: str = "") -> ApiError:
    return ApiError(400, f"The parameter {name!r} is not supported.{advice}", param=name, code="unsupported_parameter")


def _meant_by(name: str, taken: Collection[str]) -> str | None:
    """A looser match is more often another server's field than a slip of the hand."""
    letters = re.sub(r"[_ -]", "", name.lower())
    known = {each.replace("_", ""): each for each in taken}
    swapped = [each for each in known if sorted(each) == sorted(letters)]
    return next(map(known.get, swapped or difflib.get_close_matches(letters, known, 1, 0.85)), None)
