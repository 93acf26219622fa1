"""Rewrites a call's arguments as JSON while they arrive, from any notation. Nothing is evaluated."""

import contextlib
import json
import re
import sys
from collections.abc import Callable

from qjax.text.conventions import JSON, Notation, atoms
from qjax.text.cursor import Cursor, Emit, Reader
from qjax.text.schema_types import type_of

WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 90  # so that a call can go back into the messages
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Models and templates mix Python's literals into JSON.
_QUOTES = ('"""', "'''", '"', "'")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class MalformedError(Exception):
    """The text is not what its convention asks for, or ends too soon."""


def expect(cursor: Cursor, layout: str, *, cut_after: int | None = None) -> Reader[dict[str, str]]:
    if (found := (yield from cursor.match(layout, cut_after=cut_after))) is None:
        raise MalformedError
    return found


def read_keys(cursor: Cursor, notation: Notation, read_value: Callable[[str], Reader[None]]) -> Reader[None]:
    """Goes through an object, and has `read_value` read what follows each key."""
    before, between, after = re.split("KEY|VALUE", notation.entry.replace('"', ""))

    def read_entry() -> Reader[None]:
        yield from expect(cursor, before)
        yield from cursor.span(r"\s")
        parts: list[str] = []
        if not (notation.quote and (yield from _string(cursor, notation, parts.append))):
            yield from cursor.until((atoms(between)[0], "\n"), parts.append)
            parts = ["".join(parts).strip()]
            if notation is JSON or not re.fullmatch(r".+" if notation.needs_separator else r"[\w.-]+", parts[0]):
                raise MalformedError
        yield from expect(cursor, between)
        if between.endswith("\n"):
            yield from cursor.take("\n")
        yield from read_value("".join(parts))
        yield from cursor.match(after)

    yield from expect(cursor, notation.opening)
    yield from _items(cursor, notation.closing, notation.separator, notation.needs_separator, read_entry)


def read_object(
    cursor: Cursor, notation: Notation, emit: Emit, types_of: Callable[[str], set[str]] | None = None, depth: int = 0
) -> Reader[None]:
    """Emits all but the closing brace, and nothing before the first key."""
    lead = "{"

    def read_value(key: str) -> Reader[None]:
        nonlocal lead
        emit(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
        lead = ", "
        if notation.ends and types_of:
            yield from _typed(cursor, notation, emit, types_of(key))
        else:
            yield from read_literal(cursor, notation, emit, depth + 1)

    yield from read_keys(cursor, notation, read_value)
    if lead == "{":
        emit(lead)


def read_literal(cursor: Cursor, notation: Notation, emit: Emit, depth: int = 1) -> Reader[None]:
    inner = notation if notation.nests else JSON
    yield from cursor.span(r"\s")
    first = yield from cursor.peek()
    if depth > _MAX_DEPTH:
        raise MalformedError
    if first == "{":
        yield from read_object(cursor, inner, emit, depth=depth)
        emit("}")
    elif (yield from cursor.take("[")):
        lead = ""

        def read_item() -> Reader[None]:
            nonlocal lead
            emit(lead)
            lead = ", "
            yield from read_literal(cursor, inner, emit, depth + 1)

        emit("[")
        yield from _items(cursor, "]", ",", True, read_item)
        emit("]")
    elif (yield from _is_quoted(cursor, notation)):
        emit('"')
        yield from _string(cursor, notation, _escaping(emit))
        emit('"')
    elif word := (yield from cursor.first_of(WORDS)):
        emit(WORDS[word])
    else:
        start = cursor.position
        number = _NUMBER.match((yield from cursor.span("-+.0-9eE")))
        cursor.rewind(start + (number.end() if number else 0))
        if (
            not number
            or number.end() > sys.int_info.default_max_str_digits
            or abs(float(number[0])) > sys.float_info.max
        ):
            raise MalformedError
        emit(number[0])


def _items(
    cursor: Cursor, closing: str, separator: str, needs_separator: bool, read_item: Callable[[], Reader[None]]
) -> Reader[None]:
    may_go_on = True
    while not (yield from cursor.match(closing)):
        if not may_go_on:
            raise MalformedError
        yield from read_item()
        may_go_on = bool((yield from cursor.match(separator))) or not needs_separator


def _typed(cursor: Cursor, notation: Notation, emit: Emit, types: set[str]) -> Reader[None]:
    """A value that may be a string without quotes. It is one unless it reads as another of the `types`."""
    start = cursor.position
    yield from cursor.span(r"\s")
    is_quoted = yield from _is_quoted(cursor, notation)
    is_container = (yield from cursor.peek()) in ("[", "{")
    if (is_quoted and notation.quote) or (is_container and types and "string" not in types):
        yield from read_literal(cursor, notation, emit)
        return
    if not is_quoted and types != {"string"}:
        parts: list[str] = []
        with contextlib.suppress(MalformedError):
            yield from read_literal(cursor, notation, parts.append)
            kind = type_of(json.loads(text := "".join(parts)))
            fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            if fits and (yield from cursor.is_before((*notation.ends, notation.closing))):
                emit(text)
                return
    cursor.rewind(start)
    padding = "\n" * ("VALUE\n" in notation.entry)
    stops = tuple(lead + atoms(end)[0].strip() for end in notation.ends if end[:4] != "NAME" for lead in (padding, ""))
    emit('"')
    while (yield from cursor.until(stops, _escaping(emit))):
        if (yield from cursor.is_before(notation.ends)):
            emit('"')
            return
        _escaping(emit)((yield from cursor.read(1)))
    raise MalformedError


def _quotes(notation: Notation) -> tuple[str, ...]:
    return (notation.quote, *_QUOTES) if notation.nests else _QUOTES


def _is_quoted(cursor: Cursor, notation: Notation) -> Reader[bool]:
    start = cursor.position
    quote = yield from cursor.first_of(_quotes(notation))
    cursor.rewind(start)
    return bool(quote)


def _string(cursor: Cursor, notation: Notation, emit: Emit) -> Reader[bool]:
    """Emits the characters of a string, if one comes. A raw tab or newline is taken as it is."""
    if not (quote := (yield from cursor.first_of(_quotes(notation)))):
        return False
    while stop := (yield from cursor.until((quote, "\\") if quote in _QUOTES else (quote,), emit)):
        yield from cursor.take(stop)
        if stop == quote:
            return True
        emit((yield from _escaped(cursor)))
    raise MalformedError


def _escaped(cursor: Cursor) -> Reader[str]:
    letter = yield from cursor.read(1)
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    digits = yield from cursor.read(_HEX_DIGITS.get(letter, 0))
    if not re.fullmatch("[0-9A-Fa-f]+", digits) or len(digits) < _HEX_DIGITS[letter]:
        raise MalformedError
    try:
        if 0xD800 <= int(digits, 16) < 0xDC00 and (yield from cursor.take("\\u")):
            return bytes.fromhex(digits + (yield from cursor.read(4))).decode("utf-16-be")
        return bytes.fromhex(digits.zfill(8)).decode("utf-32-be")
    except ValueError:  # such as a lone surrogate
        raise MalformedError from None


def _escaping(emit: Emit) -> Emit:
    return lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])
