"""Reads the body of a request. Every parameter is used, or cannot change the answer, or is refused."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, cast

from qjax import checks
from qjax.sampling.grammar import ToolChoice
from qjax.sampling.options import GenerateOptions
from qjax.server import limits
from qjax.server.clients import SCOPE_FIELDS
from qjax.server.errors import ApiError
from qjax.text import prompts
from qjax.text.messages import read_tools

_COMMON = {*GenerateOptions.__annotations__, *SCOPE_FIELDS, "model", "n", "stream", "stream_options"}
_COMMON |= {"max_completion_tokens"}
_CHAT = {*_COMMON, "messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"}
_CHAT |= {"add_generation_prompt"}
_TEXT = {*_COMMON, "prompt", "echo", "best_of"}
_WITHOUT_EFFECT = {"metadata", "store", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention"}
# Not implemented, but accepted with the value that asks for nothing.
_NEUTRAL = {"suffix": "", "modalities": ["text"], "functions": [], "function_call": "none", "echo": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reporting:
    """What the answer shows, and how. `num_top` is None unless it shows log-probabilities."""

    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    echo: bool = False
    only_echo: bool = False
    num_top: int | None = None
    skip_special_tokens: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameters:
    """`prompts` has one list of messages for a chat. The library checks them, and the values in `options`."""

    is_chat: bool
    prompts: list[Any]
    n: int
    options: GenerateOptions
    reporting: Reporting
    tools: Any = None
    tool_choice: ToolChoice = dataclasses.field(default_factory=ToolChoice)
    template_variables: Any = None

    @property
    def has_schema(self) -> bool:
        return bool(self.tools) or self.options.get("response_format") is not None


def read_parameters(body: Mapping[str, Any], *, is_chat: bool) -> Parameters:
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        is_neutral = name in _NEUTRAL and value == _NEUTRAL[name]
        if not (name in (_CHAT if is_chat else _TEXT) or name in _WITHOUT_EFFECT or is_neutral):
            raise _unsupported(name, f"The parameter {name[:100]!r} is not supported.")
    required = "messages" if is_chat else "prompt"
    if required not in body:
        raise ValueError(f"{required} is required.")

    n = _at_most("n", checks.integer("n", body.get("n", 1), minimum=1), limits.MAX_N)
    if body.get("best_of", n) != n:
        raise _unsupported("best_of", "best_of is not supported, unless it equals n.")
    echo = checks.flag("echo", body.get("echo", False))
    max_tokens = _read_max_tokens(body, minimum=0 if echo else 1)
    options: dict[str, Any] = {name: body[name] for name in GenerateOptions.__annotations__ if name in body} | {
        "max_tokens": 1 if max_tokens == 0 else max_tokens,
        "logprobs": _read_logprobs(body, is_chat),
        "logit_bias": _read_logit_bias(body.get("logit_bias", {})),
    }
    _check_stop(body.get("stop", []))
    if "seed" in body:
        checks.integer("seed", body["seed"])
    include_usage, continuous_usage = _read_stream_options(body.get("stream_options", {}))
    tools, tool_choice = _read_tools(body)
    return Parameters(
        is_chat=is_chat,
        prompts=body[required] if not is_chat and prompts.is_batch(body[required]) else [body[required]],
        n=n,
        options=cast(GenerateOptions, options),
        reporting=Reporting(
            stream=checks.flag("stream", body.get("stream", False)),
            include_usage=include_usage,
            continuous_usage=include_usage and continuous_usage,
            echo=echo,
            only_echo=max_tokens == 0,
            num_top=options["logprobs"],
            skip_special_tokens=options.get("skip_special_tokens", True),
        ),
        tools=tools,
        tool_choice=tool_choice,
        template_variables=_read_template_variables(body),
    )


def _unsupported(name: str, message: str) -> ApiError:
    return ApiError(400, message, param=name[:100], code="unsupported_parameter")


def _at_most(name: str, value: int, limit: int) -> int:
    if value > limit:
        raise checks.refusal(name, f"at most {limit}", value)
    return value


def _read_max_tokens(body: Mapping[str, Any], minimum: int) -> int | None:
    names = [name for name in ("max_tokens", "max_completion_tokens") if name in body]
    # -1, which sets no limit, is what llama.cpp's and LM Studio's clients send.
    values = {checks.integer(name, body[name], minimum=minimum) for name in names if body[name] != -1}
    if len(values) > 1:
        raise ValueError("max_tokens and max_completion_tokens differ. Give one of them.")
    return values.pop() if values else None


def _read_logprobs(body: Mapping[str, Any], is_chat: bool) -> int | None:
    name = "top_logprobs" if is_chat else "logprobs"
    count = checks.optional_integer(name, body.get(name), minimum=0)
    _at_most(name, count or 0, limits.MAX_LOGPROBS)
    if not is_chat:
        return count
    if checks.flag("logprobs", body.get("logprobs", False)):
        return count or 0
    if count:
        raise ValueError("top_logprobs needs logprobs to be true.")
    return None


def _read_logit_bias(bias: Any) -> dict[int, Any]:
    if not (isinstance(bias, Mapping) and all(re.fullmatch(r"-?[0-9]{1,10}", key) for key in bias)):
        raise checks.refusal("logit_bias", "an object from token ids to numbers", bias)
    return {int(key): value for key, value in bias.items()}


def _check_stop(stop: Any) -> None:
    strings = stop if isinstance(stop, list) else [stop]
    too_long = any(isinstance(string, str) and len(string) > limits.MAX_STOP_LENGTH for string in strings)
    if too_long or len(strings) > limits.MAX_STOP_STRINGS:
        expected = f"at most {limits.MAX_STOP_STRINGS} strings of at most {limits.MAX_STOP_LENGTH} characters"
        raise checks.refusal("stop", expected, stop)


def _read_stream_options(options: Any) -> list[bool]:
    names = ("include_usage", "continuous_usage_stats")
    if not isinstance(options, Mapping) or options.keys() - {*names, "include_obfuscation"}:
        raise checks.refusal("stream_options", "an object with 'include_usage' or 'continuous_usage_stats'", options)
    return [options.get(name) is not None and checks.flag(f"stream_options.{name}", options[name]) for name in names]


def _read_template_variables(body: Mapping[str, Any]) -> Any:
    variables = body.get("chat_template_kwargs", {})
    if "add_generation_prompt" not in body or not isinstance(variables, Mapping):
        return variables
    return {**variables, "add_generation_prompt": checks.flag("add_generation_prompt", body["add_generation_prompt"])}


def _read_tools(body: Mapping[str, Any]) -> tuple[Any, ToolChoice]:
    tools = read_tools(body.get("tools"))
    names = [tool["function"]["name"] for tool in tools]
    parallel = checks.flag("parallel_tool_calls", body.get("parallel_tool_calls", True))
    match choice := body.get("tool_choice", "auto"):
        case "none":
            return None, ToolChoice()
        case "auto":
            return tools, ToolChoice(parallel=parallel)
        case "required" if tools:
            return tools, ToolChoice(required=True, parallel=parallel)
        case {"type": "function", "function": {"name": name}} if name in names:
            return tools, ToolChoice(required=True, name=name, parallel=False)
    raise checks.refusal("tool_choice", "'auto', 'none', or with tools 'required' or one of their functions", choice)
