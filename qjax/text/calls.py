"""Reads tool calls in the forms of a convention, and passes on their arguments as they are written."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from qjax.text.arguments import MalformedError, expect, read_keys, read_literal, read_object
from qjax.text.conventions import JSON, Form
from qjax.text.cursor import Cursor, Emit, Reader
from qjax.text.schema_types import types_of_argument


class Listener(Protocol):
    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...

    def add_text(self, text: str) -> None: ...


class CallReader:
    """Until a call has begun, with its name and first key, other forms are tried. After that it is whole or text.

    `parameters` has the schema of each offered tool.
    """

    def __init__(self, cursor: Cursor, parameters: Mapping[str, Any], listener: Listener) -> None:
        self._cursor = cursor
        self._parameters = parameters
        self._listener = listener
        self._has_begun = False

    def read(self, forms: Sequence[Form]) -> Reader[bool]:
        """Reads calls in the first of the forms that fits, or nothing."""
        for form in forms:
            if (yield from self._read_all(form)):
                return True
        return False

    def _read_all(self, form: Form) -> Reader[bool]:
        cursor = self._cursor
        first = start = cursor.position
        while start == first or form.separator is not None:
            self._has_begun = False
            try:
                if start == first:
                    yield from expect(cursor, form.opening)
                elif (yield from cursor.match(form.separator or "")) and not (yield from cursor.peek()):
                    return True
                yield from self._read_one(form)
            except MalformedError:
                if self._has_begun:  # What it quotes is not searched for more calls.
                    self._listener.add_text(cursor.since(start))
                    return True
                cursor.rewind(start)
                break
            start = cursor.position
        if start > first:
            yield from cursor.match(form.closing, cut_after=0)
        return start > first

    def _read_one(self, form: Form) -> Reader[None]:
        cursor = self._cursor
        if form.is_object:
            head, tail = form.call.partition("{")[0], form.call.rpartition("}")[2]
            yield from expect(cursor, head)
            yield from self._read_envelope(form)
        else:
            head, _, tail = form.call.partition("ARGUMENTS")
            name = (yield from expect(cursor, head))["NAME"]
            types_of = functools.partial(types_of_argument, self._parameters.get(name))
            yield from read_object(cursor, form.notation, self._emitter(name, form), types_of)
        yield from expect(cursor, tail, cut_after=0)
        if form.place == "whole":
            end = cursor.position
            yield from cursor.span(r"\s")
            following = yield from cursor.peek()
            cursor.rewind(end)
            if following not in f"{{{form.separator}":
                raise MalformedError
        # Only now, so that the fragments of a broken call are never valid JSON.
        self._listener.add_arguments("}")
        self._listener.end_call()

    def _read_envelope(self, form: Form) -> Reader[None]:
        """`{"name": ..., "arguments": {...}}`. Any key but "type" and "id" beside those would be lost."""
        cursor = self._cursor
        texts: dict[str, list[str]] = {}

        def emitter() -> Emit:
            name = json.loads("".join(texts.get("name", ["null"])))
            if not (isinstance(name, str) and name):
                raise MalformedError
            return self._emitter(name, form)

        def read_value(key: str) -> Reader[None]:
            key = "arguments" if key == "parameters" else key
            if key in texts or key not in ("name", "arguments", "type", "id"):
                raise MalformedError
            texts[key] = []
            if key == "arguments" and "name" in texts and (yield from cursor.is_before(["{"])):
                yield from read_object(cursor, JSON, emitter())
            else:
                yield from read_literal(cursor, JSON, texts[key].append)

        yield from read_keys(cursor, JSON, read_value)
        if not self._has_begun:  # The arguments came first, as a string or not at all.
            text = "".join(texts.get("arguments", ["{}" if form.markers else ""]))
            again, parts = Cursor(), list[str]()
            again.feed(json.loads(text) if text.startswith('"') else text, is_last=True)
            yield from read_object(again, JSON, parts.append)
            yield from again.span(r"\s")
            if (yield from again.peek()):
                raise MalformedError
            emitter()("".join(parts))

    def _emitter(self, name: str, form: Form) -> Emit:
        if not (form.markers or name in self._parameters):  # Only the name tells it from an answer.
            raise MalformedError

        def emit(text: str) -> None:
            if not self._has_begun:
                self._has_begun = True
                self._listener.begin_call(name)
            self._listener.add_arguments(text)

        return emit
