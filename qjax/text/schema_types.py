"""The types that a JSON schema allows for an argument, which tell a number from a string where nothing is quoted."""

import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def types_of_argument(parameters: Any, key: str) -> set[str]:
    """Empty if the schema does not say."""
    found = []
    for node in _branches([parameters], parameters):
        properties = node.get("properties")
        is_named = isinstance(properties, Mapping) and key in properties
        found.append(properties[key] if is_named else node.get("additionalProperties"))  # type: ignore[index]
    types: set[str] = set()
    for node in _branches(found, parameters):
        constants = [node["const"]] if "const" in node else listed(node, "enum")
        types.update(map(type_of, constants) if constants else map(str, listed(node, "type")))
        if node.get("nullable") is True:
            types.add("null")
    return types


def pointed_at(root: Any, reference: str) -> Any:
    start, *path = urllib.parse.unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for key in path:
        held = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
        found = held.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(held, Mapping) else None
    return found


def listed(node: Mapping[str, Any], keyword: str) -> list[Any]:
    return list(value) if isinstance(value := node.get(keyword, []), list | tuple) else [value]


def _branches(nodes: Sequence[Any], root: Any) -> list[Mapping[str, Any]]:
    """With all that they refer to or combine."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = list(nodes)
    while waiting:
        if isinstance(node := waiting.pop(), Mapping) and id(node) not in found:
            found[id(node)] = node
            waiting += [each for keyword in ("anyOf", "oneOf", "allOf") for each in listed(node, keyword)]
            waiting.append(pointed_at(root, str(node.get("$ref"))))
    return list(found.values())
