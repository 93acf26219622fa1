"""A tool's schema as rules for arguments that are not JSON. llguidance still does each part that is."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from qjax.sampling.lark import ANY, Whole, json_rule, literal, spelled, without
from qjax.sampling.schema_shape import Node, SchemaGraph, named
from qjax.text.conventions import Notation, atoms
from qjax.text.schema_types import listed, type_of

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_WORDS = {True: "true|True", False: "false|False", None: "null|None"}
# How a string without quotes must not start, if it could be read as one of these.
_LOOKS = {
    "number": r"-?[0-9][-+.0-9eE]*[^\S\n]*([\n<](?s:.*))?",
    "boolean": r"([tT]rue|[fF]alse)[^\S\n]*([\n<](?s:.*))?",
    "null": r"(null|None)[^\S\n]*([\n<](?s:.*))?",
    **dict.fromkeys(("array", "object"), r"[\[{](?s:.*)"),
}

_DATE = (
    r"\d{3}[1-9]|\d\d[1-9]\d",
    r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31",
    r"\d\d(0[48]|[2468][048]|[13579][26])|2000",
)
_DAY = "(({})-({})|({})-02-29)".format(*_DATE)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"
_LABEL, _BYTE = "[0-9A-Za-z]([-0-9A-Za-z]{0,30}[0-9A-Za-z])?", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# The usual spellings of each format. llguidance has its own only between JSON's quotes.
_FORMATS = {
    "date": _DAY,
    "time": _TIME,
    "date-time": f"{_DAY}T{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?)",
    "email": rf"[-+\w]+(\.[-+\w]+)*@{_LABEL}(\.{_LABEL}){{1,6}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": rf"[a-z]+://({_LABEL}(\.{_LABEL})*(:\d{{1,5}})?)?([/?]([-\w.~!$&'()*+,;=:@/?]|%[0-9A-F]{{2}})*)?(#[-\w.]*)?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def write_arguments(schema: Node, is_strict: bool, notation: Notation, prefix: str, whole: Whole) -> str:
    """The body of a rule, and then the rules that it needs, whose names start with `prefix`."""
    writer = _Writer(schema, is_strict, notation, prefix, whole)
    try:
        body = " | ".join(writer.object(node) for node in writer.alternatives(schema) if node["type"] == "object")
    except RecursionError:
        raise ValueError('its "$ref"s are nested too deeply') from None
    return "\n".join([body, *(f"{name}: {rule}" for name, rule in writer.rules.items())])


class _Writer:
    """It may allow less than the schema does, such as one order of keys, and never more."""

    def __init__(self, schema: Node, is_strict: bool, notation: Notation, prefix: str, whole: Whole) -> None:
        self.rules: dict[str, str] = {}
        self._root, self._graph = schema, SchemaGraph(schema)
        self._is_strict, self._notation, self._prefix, self._whole = is_strict, notation, prefix, whole
        self._names: dict[str, str] = {}
        self._before, self._after = notation.entry.split("VALUE")

    def alternatives(self, node: Any) -> Iterator[Node]:
        """Schemas of one type each, with no `$ref` or combination at their top."""
        if node is False:
            return
        node = node if isinstance(node, dict) else {}
        keyword = next((each for each in ("$ref", "allOf", "anyOf", "oneOf") if each in node), None)
        rest = {key: value for key, value in node.items() if key != keyword and key not in _NOTES}
        if keyword is None:
            constants = [rest.pop("const")] if "const" in rest else rest.get("enum")
            for kind in listed(rest, "type") or _TYPES:
                own = [each for each in constants or () if type_of(each) in (kind, kind == "number" and "integer")]
                if own or constants is None:
                    yield rest | {"type": kind} | ({"enum": own} if own else {})
            return
        parts = [self._graph.target(node)] if keyword == "$ref" else listed(node, keyword)
        groups = [[each for part in parts for each in self.alternatives(part)]]
        found = list(self.alternatives(rest))
        for group in [list(self.alternatives(part)) for part in parts] if keyword == "allOf" else groups:
            found = [both for one in found for other in group if (both := self._both(one, other))]
        yield from found

    def object(self, node: Node) -> str:
        self._refuse(*node.keys() & {"patternProperties", "maxProperties", "enum"})
        if node.get("minProperties", 0) > len(required := listed(node, "required")):
            self._refuse("minProperties")
        notation, known = self._notation, named(node, "properties")
        others = node.get("additionalProperties", not known)
        known = known | {key: node.get("additionalProperties") for key in required if key not in known}
        separator = spelled(notation.separator, self._whole)

        def entry(key: str, schema: Any) -> str:
            return self._rule(f"{spelled(self._before, self._whole, {'KEY': key})} {self._value(schema)}")

        # What may still come if nothing has been written, and if something has.
        first = later = '""'
        if others is not False:
            taken = f" & ~/{'|'.join(map(literal, known))}/" if known else ""
            other = entry(self._rule(f"/[A-Za-z_][0-9A-Za-z_]*/{taken}", is_terminal=True), others)
            first, later = f"({other} ({separator} {other})*)?", f"({separator} {other})*"
        for key in reversed(sorted(known, key=str.lower) if notation.nests else list(known)):
            if known[key] is False:
                continue
            ending = atoms(self._before.partition("KEY")[2])[0]
            if ending in key or not re.fullmatch(r"[^\s\"'}](.*\S)?" if notation.needs_separator else r"[\w.-]+", key):
                raise ValueError(f"this model's calls have no way to write the key {key[:100]!r}")
            own = entry(json.dumps(key, ensure_ascii=False), known[key])
            first = self._rule(f"{own} {later}" + ("" if key in required else f" | {first}"))
            later = self._rule(f"({separator} {own}){'' if key in required else '?'} {later}")
        return f"{spelled(notation.opening, self._whole)} {first} {spelled(notation.closing, self._whole)}"

    def _value(self, schema: Any) -> str:
        """With what follows it in its entry."""
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self._rule("")  # before its parts, which may hold it again
            nodes = list(self.alternatives(schema))
            is_free = all(node.keys() == {"type"} for node in nodes) and {node["type"] for node in nodes} >= {*_TYPES}
            if is_free and not self._notation.quote:
                nodes = [{"type": "string"}]
            self.rules[name] = " | ".join(self._of_type(node, nodes) for node in nodes)
        return self._names[key]

    def _of_type(self, node: Node, siblings: Sequence[Node]) -> str:
        kind, notation = node["type"], self._notation
        if kind == "string" and notation.quote != '"':
            return self._string(node, siblings)
        if kind in ("boolean", "null"):
            words = node.get("enum", [True, False] if kind == "boolean" else [None])
            body = f"/{'|'.join(_WORDS[word] for word in words)}/"
        elif kind in ("object", "array") and notation.nests:
            body = self.object(node) if kind == "object" else self._array(node)
        else:
            body = self._rule(json_rule(self._standing_alone(node), self._is_strict))
        return f"{body} {spelled(self._after, self._whole)}"

    def _array(self, node: Node) -> str:
        self._refuse(*node.keys() & {"enum", "additionalItems"})
        separator = spelled(self._notation.separator, self._whole)
        fixed = listed(node, "prefixItems")[: node.get("maxItems")]
        items = f" {separator} ".join(map(self._value, fixed))
        least, most = max(0, int(node.get("minItems", 0)) - len(fixed)), node.get("maxItems")
        if node.get("items") is not False and most != len(fixed):
            item, shift = self._value(node.get("items")), 0 if fixed else 1
            limit = "" if most is None else int(most) - len(fixed) - shift
            more = f"({separator} {item}){{{max(0, least - shift)},{limit}}}" if limit != 0 else ""
            items = f"{items} {more}" if fixed else f"({item} {more}){'' if least else '?'}"
        return f'"[" {items} "]"'

    def _string(self, node: Node, siblings: Sequence[Node]) -> str:
        quote = self._notation.quote
        padding, closing, rest = re.split(r"(<.*?>)", quote or self._after, maxsplit=1)
        limits = [without(closing, *(atoms(end)[0] for end in self._notation.ends))]
        looks = {_LOOKS.get(each["type"].replace("integer", "number")) for each in siblings if not quote} - {None}
        limits += [rf"~/\s*{look}/" for look in sorted(map(str, looks))]
        if "enum" in node:
            limits.append(f"/{'|'.join(map(literal, node['enum']))}/")
        if node.keys() & {"minLength", "maxLength"}:
            most = int(node["maxLength"]) if "maxLength" in node else ""
            limits.append(f"/(?s:.){{{int(node.get('minLength', 0))},{most}}}/")
        if pattern := node.get("pattern"):  # which may match anywhere
            start, end = pattern.startswith("^"), re.search(r"(?<!\\)\$\Z", pattern)
            inner = pattern.removeprefix("^")[: -1 if end else None]
            pattern = pattern if start and end else f"{'' if start else ANY}(?:{inner}){'' if end else ANY}"
            limits.append(f"/{regex_to_lark(pattern, 'dw')}/")
        if node.get("format") in _FORMATS:
            limits.append(f"/{regex_to_lark(_FORMATS[node['format']], 'dw')}/")
        elif "format" in node:
            self._refuse(f"format: {node['format']}")
        # The lexer never goes back, so a closing marker that is text belongs to the same lexeme.
        inside, outside = (padding, closing + rest) if closing in self._whole else (padding + closing, rest)
        text = self._rule(f"({' & '.join(limits)}) {json.dumps(inside) if inside else ''}", is_terminal=True)
        return f"{spelled(quote, self._whole)} {text} {spelled(outside, self._whole)}"

    def _both(self, one: Node, other: Node) -> Node | None:
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = one | other | {"type": min(types)}
        for key in (one.keys() & other.keys()) - {"type"}:
            if key == "required":
                both[key] = [*dict.fromkeys(one[key] + other[key])]
            elif key == "properties":
                both[key] = one[key] | other[key]
                both[key] |= {
                    name: {"allOf": [one[key][name], other[key][name]]} for name in one[key] if name in other[key]
                }
            elif one[key] != other[key]:
                self._refuse(f"{key}, given twice for one value,")
        for each in (one, other):
            is_closed = each.get("additionalProperties", True) is not True
            if is_closed and named(both, "properties").keys() - named(each, "properties"):
                self._refuse("additionalProperties, beside another schema's properties,")
        return both

    def _standing_alone(self, node: Node) -> Node:
        """With the whole schema inside it, if it refers to that."""
        if '"$ref"' not in json.dumps(node):
            return node
        alone: Node = json.loads(json.dumps(node), object_hook=_redirected)
        return alone | {"$defs": {"all": json.loads(json.dumps(self._root), object_hook=_redirected)}}

    def _rule(self, body: str, *, is_terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        self.rules[name := name.upper() if is_terminal else name] = body
        return name

    def _refuse(self, *keywords: str) -> None:
        if keywords and self._is_strict:
            raise ValueError(f"{min(keywords)} is not supported in the notation of this model's calls")


def _redirected(holder: Node) -> Node:
    if isinstance(reference := holder.get("$ref"), str) and reference.partition("/")[0] == "#":
        holder["$ref"] = f"#/$defs/all{reference[1:]}"
    return holder
