"""Reads a completion or a chat in OpenAI's shape, into which the other APIs translate theirs."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, cast

from qjax import checks
from qjax.sampling.grammar import ToolChoice
from qjax.sampling.options import GenerateOptions
from qjax.server import fields, limits
from qjax.server.clients import SCOPE_FIELDS
from qjax.server.fields import Ignore
from qjax.text import prompts
from qjax.text.messages import read_tools

_FORMS = ("response_format", "regex", "choices")
_OPTIONS = {*GenerateOptions.__annotations__}
# Each API has its own words for the rest of the library's options, or none.
_ANY_ROUTE = _OPTIONS - {"max_tokens", "stop", "logprobs", "response_format"}
_ANY_ROUTE |= {*SCOPE_FIELDS, "model", "stream", "structured_outputs"}
_COMPLETIONS = {*_ANY_ROUTE, *_OPTIONS, "max_completion_tokens", "n", "best_of"}
_COMPLETIONS |= {"stream_options", "prompt_logprobs", "return_token_ids"}
ANY_CHAT = {*_ANY_ROUTE, "chat_template_kwargs", "add_generation_prompt", "reasoning_effort"}
CHAT = {*_COMPLETIONS, *ANY_CHAT, "messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs"}
TEXT = {*_COMPLETIONS, "prompt", "echo"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reporting:
    """What the answer shows, and how. `num_top` and `num_prompt_top` are None unless it shows log-probabilities."""

    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    echo: bool = False
    only_echo: bool = False
    num_top: int | None = None
    num_prompt_top: int | None = None
    token_ids: bool = False
    skip_special_tokens: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameters:
    """`prompts` has one list of messages for a chat. The library checks them, and the values in `options`.

    Attributes:
        may_fold: Whether any messages may be joined, and not only the first system messages, if the template
            refuses them as they are.
    """

    is_chat: bool
    prompts: list[Any]
    n: int
    options: GenerateOptions
    reporting: Reporting
    tools: Any = None
    tool_choice: ToolChoice = dataclasses.field(default_factory=ToolChoice)
    template_variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    may_fold: bool = False

    @property
    def has_schema(self) -> bool:
        return bool(self.tools) or any(self.options.get(name) is not None for name in _FORMS)


def read_parameters(
    body: Mapping[str, Any], ignore: Ignore, *, is_chat: bool = True, may_fold: bool = False
) -> Parameters:
    """`body` has only fields that `fields.take` has let through."""
    body = {name: value for name, value in body.items() if value is not None}
    required = "messages" if is_chat else "prompt"
    if required not in body:
        raise ValueError(f"{required} is required.")
    body |= _read_structured_outputs(body, ignore)

    n = _at_most("n", checks.integer("n", body.get("n", 1), minimum=1), limits.MAX_N)
    if body.get("best_of", n) != n:
        raise fields.unsupported("best_of", " It may only equal n.")
    echo = checks.flag("echo", body.get("echo", False))
    max_tokens = _read_max_tokens(body, minimum=0 if echo else 1)
    options: dict[str, Any] = {name: body[name] for name in _OPTIONS if name in body} | {
        "max_tokens": 1 if max_tokens == 0 else max_tokens,
        "logprobs": _read_logprobs(body, is_chat),
        "logit_bias": _read_logit_bias(body.get("logit_bias", {})),
    }
    _check_stop(body.get("stop", []))
    if "seed" in body:
        checks.integer("seed", body["seed"])
    stream = checks.flag("stream", body.get("stream", False))
    if stream and "prompt_logprobs" in body:
        raise ValueError("prompt_logprobs cannot be streamed.")
    include_usage, continuous_usage = _read_stream_options(body.get("stream_options", {}), ignore)
    tools, tool_choice = _read_tools(body)
    return Parameters(
        is_chat=is_chat,
        prompts=body[required] if not is_chat and prompts.is_batch(body[required]) else [body[required]],
        n=n,
        options=cast(GenerateOptions, options),
        reporting=Reporting(
            stream=stream,
            include_usage=include_usage,
            continuous_usage=include_usage and continuous_usage,
            echo=echo,
            only_echo=max_tokens == 0,
            num_top=options["logprobs"],
            num_prompt_top=_read_count(body, "prompt_logprobs"),
            token_ids=checks.flag("return_token_ids", body.get("return_token_ids", False)),
            skip_special_tokens=options.get("skip_special_tokens", True),
        ),
        tools=tools,
        tool_choice=tool_choice,
        template_variables=_read_template_variables(body),
        may_fold=may_fold,
    )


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


def _read_count(body: Mapping[str, Any], name: str) -> int | None:
    return _at_most(name, checks.integer(name, body[name], minimum=0), limits.MAX_LOGPROBS) if name in body else None


def _read_logprobs(body: Mapping[str, Any], is_chat: bool) -> int | None:
    count = _read_count(body, "top_logprobs" if is_chat else "logprobs")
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


def _read_stream_options(options: Any, ignore: Ignore) -> list[bool]:
    names = ("include_usage", "continuous_usage_stats")
    options = fields.take(options, names, ignore, "stream_options")
    return [checks.flag(f"stream_options.{name}", options.get(name, False)) for name in names]


def _read_structured_outputs(body: Mapping[str, Any], ignore: Ignore) -> dict[str, Any]:
    """vLLM's field, as the library's option."""
    if "structured_outputs" not in body:
        return {}
    names = ("json", "json_object", "regex", "choice")
    given = fields.take(body["structured_outputs"], names, ignore, "structured_outputs")
    forms = [(name, value) for name, value in given.items() if value is not False]
    if any(name in body for name in _FORMS):
        raise ValueError("structured_outputs cannot be used with response_format, regex or choices.")
    match forms:
        case [("regex", regex)]:
            return {"regex": regex}
        case [("choice", choices)]:
            return {"choices": choices}
        case [("json_object", True)]:
            return {"response_format": {"type": "json_object"}}
        case [("json", schema)]:
            try:
                schema = json.loads(schema) if isinstance(schema, str) else schema
            except ValueError as error:
                raise ValueError(f"structured_outputs.json is not valid JSON: {error}.") from None
            return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    raise checks.refusal("structured_outputs", f"an object with one of {', '.join(names)}", given)


def _read_template_variables(body: Mapping[str, Any]) -> dict[str, Any]:
    variables = body.get("chat_template_kwargs", {})
    if not isinstance(variables, Mapping):
        raise checks.refusal("chat_template_kwargs", "an object", variables)
    checks.flag("add_generation_prompt", body.get("add_generation_prompt", True))
    return {**variables, **{name: body[name] for name in ("add_generation_prompt", "reasoning_effort") if name in body}}


def _read_tools(body: Mapping[str, Any]) -> tuple[Any, ToolChoice]:
    tools = read_tools(body.get("tools"))
    names = {tool["function"]["name"] for tool in tools}
    parallel = checks.flag("parallel_tool_calls", body.get("parallel_tool_calls", True))
    match choice := body.get("tool_choice", "auto"):
        case "none":
            return None, ToolChoice()
        case "auto":
            return tools, ToolChoice(parallel=parallel)
        case "required" if tools:
            return tools, ToolChoice(required=True, parallel=parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            return tools, ToolChoice(required=True, allowed=(name,), parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            chosen = tuple(dict.fromkeys(_allowed_name(each, names) for each in allowed))
            return tools, ToolChoice(required=mode == "required", allowed=chosen, parallel=parallel)
    raise checks.refusal("tool_choice", "auto, none, or with tools required, a function or allowed_tools", choice)


def _allowed_name(tool: Any, names: set[str]) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            return name
    raise checks.refusal("Each allowed tool of tool_choice", "one of the functions in tools", tool)
