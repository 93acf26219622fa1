"""Prints a model's text as it is made."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from qjax.text.outputs import Piece

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_stream(pieces: Iterable["Piece"]) -> str:
    """Returns the answer. Reasoning goes to standard error, so that a pipe gets the answer alone."""
    texts, is_reasoning = [], False
    for piece in pieces:
        if piece.reasoning:
            _write(piece.reasoning, sys.stderr)
            is_reasoning = True
        if is_reasoning and (piece.text or piece.finish_reason):
            _write("\n\n", sys.stderr)
            is_reasoning = False
        _write(piece.text, sys.stdout)
        texts.append(piece.text)
    print(flush=True)
    return "".join(texts)


def _write(text: str, file: TextIO) -> None:
    if file.isatty():  # a terminal would obey the model's escape sequences
        text = _CONTROL_CHARACTER.sub("", text)
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)
