"""The subschemas of a JSON schema, and the limits on their number and arrangement."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from qjax.text.schema_types import listed, pointed_at

MAX_DEPTH = 100
MAX_REFERENCES = 500
MAX_PROPERTIES = 5000
MAX_CHOICES = 1000
MAX_PATTERN_LENGTH = 2000
MAX_REQUIRED_REPEATS = 64

_COMBINERS = ("anyOf", "oneOf", "allOf")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HOLDERS = ("items", "prefixItems", "additionalItems", "additionalProperties")
# An escape, a class, the start of a group, a count with its least number, or any other character.
_PART_OF_PATTERN = re.compile(r"(?s)\\[pPxu]\{.*?\}|\\.|\[(?:\\.|[^]\\])*\]|\(\??|\{(\d+)(,\d*)?\}|.")

Node = dict[str, Any]


def refuse_depth(schema: Node) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        held = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in held if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def refuse_required_repeats(pattern: str) -> None:
    """In `(.+ ?){3000}`, each step takes time for every number of repeats that the text so far could be."""
    # How often a part of varying length is required, in each open group and in the last thing read. 0 is no such part.
    groups, last = [0], 0
    for part in _PART_OF_PATTERN.finditer(pattern):
        if part[1]:
            last = max(last * max(int(part[1]), 1), bool(part[2]))
        elif part[0] in ("?", "*", "+", "|"):
            last = max(last, 1)
        elif part[0].startswith("("):
            groups, last = [*groups, 0], 0
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 0
        groups[-1] = max(groups[-1], last)
    if max(groups) > MAX_REQUIRED_REPEATS:
        raise ValueError(f"{pattern[:100]!r} requires a group of varying length more than {MAX_REQUIRED_REPEATS} times")


class SchemaGraph:
    """A schema's subschemas, and where each `$ref` leads."""

    def __init__(self, root: Node) -> None:
        self.nodes, seen = [root], {id(root)}
        self._targets: dict[str, Any] = {}
        for node in self.nodes:  # which grows
            children = [child for keyword in _MAPS for child in named(node, keyword).values()]
            children += [child for keyword in (*_COMBINERS, *_HOLDERS) for child in listed(node, keyword)]
            if isinstance(reference := node.get("$ref"), str):
                children.append(self._targets.setdefault(reference, pointed_at(root, reference)))
            for child in children:
                if isinstance(child, dict) and id(child) not in seen:
                    seen.add(id(child))
                    self.nodes.append(child)
        for node in self.nodes:
            for name in (str(node.get("$id")), f"#{node.get('$anchor')}"):
                if name in self._targets:
                    self._targets[name] = node

    def refuse_excess(self) -> None:
        def at_most(limit: int, count: int, what: str) -> None:
            if count > limit:
                raise ValueError(f"it has {count} {what}, and the limit is {limit}")

        at_most(MAX_REFERENCES, len(self._targets), 'different "$ref"s')
        at_most(MAX_PROPERTIES, sum(map(_num_properties, self.nodes)), "properties")
        for node in self.nodes:
            for pattern in patterns_of(node):
                at_most(MAX_PATTERN_LENGTH, len(pattern), "characters in one pattern")
        # The parser follows all the subschemas of a value at once, and each step takes time for each of their choices.
        for place in self._places():
            count = sum(map(_num_choices, place))
            at_most(MAX_CHOICES, count, "properties and alternatives for one value")

    def refuse_endless(self) -> None:
        """A completion that entered a `$ref` with no way out could never finish."""
        endless = {id(node): node for node in reversed(self.nodes)}

        def can_end(node: Node) -> bool:
            needed = [self.target(node), *listed(node, "allOf")]
            if listed(node, "type") == ["object"]:
                needed += [named(node, "properties").get(str(name)) for name in listed(node, "required")]
            if listed(node, "type") == ["array"] and isinstance(least := node.get("minItems"), int):
                needed += [*listed(node, "prefixItems"), *listed(node, "items")][:least]
            choices = [[each] for each in needed] + [listed(node, "anyOf"), listed(node, "oneOf")]
            return not any(choice and all(id(each) in endless for each in choice) for choice in choices)

        while [endless.pop(key) for key, node in list(endless.items()) if can_end(node)]:
            pass
        for reference, target in self._targets.items():
            if id(target) in endless:
                raise ValueError(f"{reference[:100]!r} must hold itself without end, so no token can satisfy it")

    def target(self, node: Node) -> Any:
        return self._targets.get(str(node.get("$ref")))

    def _places(self) -> Iterator[list[Node]]:
        """For each place in a document, the subschemas that may describe the value there."""
        groups, seen = [self.nodes[:1]], set()
        for group in groups:  # which grows
            place: dict[int, Node] = {}
            while group:
                if isinstance(node := group.pop(), dict) and id(node) not in place:
                    place[id(node)] = node
                    group += [self.target(node), *(each for keyword in _COMBINERS for each in listed(node, keyword))]
            if (key := frozenset(place)) in seen:
                continue
            seen.add(key)
            yield list(place.values())
            inside = collections.defaultdict(list)
            for node in place.values():
                for keyword in ("properties", "patternProperties"):
                    for name, child in named(node, keyword).items():
                        inside[keyword, name].append(child)
                for keyword in _HOLDERS:
                    for index, child in enumerate(listed(node, keyword)):
                        inside[keyword, str(index)].append(child)
            groups += inside.values()


def _num_properties(node: Node) -> int:
    return len({*named(node, "properties"), *named(node, "patternProperties"), *map(str, listed(node, "required"))})


def _num_choices(node: Node) -> int:
    """Strings and numbers are the lexer's, which takes any number of them at no cost."""
    holds = node.keys() & {*_HOLDERS} or any(kind in ("array", "object") for kind in listed(node, "type"))
    constants = sum(isinstance(value, dict | list) for value in (node.get("const"), *listed(node, "enum")))
    return max(_num_properties(node), bool(holds), constants)


def patterns_of(node: Node) -> list[str]:
    return [each for each in (node.get("pattern"), *named(node, "patternProperties")) if isinstance(each, str)]


def named(node: Node, keyword: str) -> Node:
    return value if isinstance(value := node.get(keyword), dict) else {}
