"""Small parts of llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from qjax.text.conventions import atoms

# The ids of the markers that llguidance treats as tokens. No text matches those, so a grammar must name them.
Whole = Mapping[str, int]

ANY = "(?s:.*)"
# One line with at most a space after each separator. Given free white space, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    """A regular expression for just this text, which can stand between Lark's slashes."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)


def without(*texts: str) -> str:
    """A terminal for any text that holds none of these."""
    return f"/{ANY}/ & ~/{ANY}({'|'.join(map(literal, dict.fromkeys(texts)))}){ANY}/"


def spelled(layout: str, whole: Whole, parts: Mapping[str, str] | None = None) -> str:
    """With a lexeme for each atom, since the lexer never goes back from a longer one that starts alike."""
    known = {marker: f"<[{token_id}]>" for marker, token_id in whole.items()} | dict(parts or {})
    return " ".join(known.get(atom) or json.dumps(atom, ensure_ascii=False) for atom in atoms(layout))


def json_rule(schema: Mapping[str, Any], is_strict: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": not is_strict}})
