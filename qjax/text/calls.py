"""Reads the text of tool calls. Whatever is malformed gives no call."""

import ast
import json
import re
from typing import Any, NamedTuple

_SEPARATOR = re.compile(r"[\s;]*")
_DECODER = json.JSONDecoder()
_MALFORMED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class Call(NamedTuple):
    """`arguments` is the text of a JSON object."""

    name: str
    arguments: str


def read_json_calls(text: str, *, needs_arguments: bool = False) -> list[Call]:
    """`{"name": ..., "arguments": {...}}`, once or several times. Llama 3 writes "parameters", and joins with ";"."""
    calls, text, position = [], text.strip(), 0
    try:
        while position < len(text):
            value, position = _DECODER.raw_decode(text, position)
            calls.append(_from_json(value, needs_arguments))
            position = _SEPARATOR.match(text, position).end()  # type: ignore[union-attr]
    except _MALFORMED:
        return []
    return calls


def read_builtin_call(text: str) -> list[Call]:
    """`name.call(key="value")`, which is how Llama 3 calls its built-in tools. Nothing is evaluated."""
    if not re.match(r"\s*\w+\.call\(", text):
        return []
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Attribute(ast.Name(name), "call"), [], keywords) if all(each.arg for each in keywords):
                return [_call(name, {each.arg: ast.literal_eval(each.value) for each in keywords})]
    except _MALFORMED:
        pass
    return []


def ends_inside_string(text: str) -> bool:
    try:
        json.loads(text)
    except _MALFORMED as error:
        return isinstance(error, json.JSONDecodeError) and error.msg.startswith("Unterminated string")
    return False


def _from_json(value: Any, needs_arguments: bool) -> Call:
    if not isinstance(value, dict):
        raise TypeError("not an object")
    match sorted(value.keys() - {"type", "id"}):
        case ["arguments", "name"] | ["name", "parameters"]:
            arguments = value.get("arguments", value.get("parameters"))
            return _call(value["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
        case ["name"] if not needs_arguments:
            return _call(value["name"], {})
    raise ValueError("other keys, which a call would lose")


def _call(name: object, arguments: object) -> Call:
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise TypeError("not a name and an object")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # An escape can spell a lone surrogate.
    return call
