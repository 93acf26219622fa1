"""Agents send system messages at any point, and several of a role in a row. Many templates refuse such a chat."""

import itertools
from collections.abc import Iterator
from typing import Any

from qjax.text.messages import read_messages

Messages = list[dict[str, Any]]


def foldings(messages: Messages) -> Iterator[Messages]:
    """The chat itself, then forms of it in which more and more messages have joined the one before. None loses text."""
    yield messages
    for followers_of_a_tool in (("system",), ("system", "user")):
        joins = {"system": ("system",), "user": ("system", "user"), "tool": followers_of_a_tool}
        if (folded := _fold(messages, joins)) != messages:
            yield folded


def with_one_system_message(messages: Any) -> Iterator[Any]:
    """The chat itself, then with the system messages at its start joined. Nothing has checked it yet."""
    yield messages
    if isinstance(messages, list) and len(first := list(itertools.takewhile(_is_system, messages))) > 1:
        yield [*_fold(read_messages(first, ""), {"system": ("system",)}), *messages[len(first) :]]


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _fold(messages: Messages, joins: dict[str, tuple[str, ...]]) -> Messages:
    groups: list[Messages] = []
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        if groups and role in joins.get(groups[-1][0]["role"], ()):
            groups[-1].append(message)
        else:
            groups.append([message | {"role": "user" if groups and role == "system" else role}])
    return [group[0] | {"content": "\n\n".join(each["content"] for each in group)} for group in groups]
