"""Reads the text that a command is given in a file or on standard input."""

import os
import sys
from pathlib import Path

from qjax.text.files import decode


def read_text(file: str) -> str:
    """The file "-" is standard input."""
    name = "standard input" if file == "-" else file
    if file == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("Give the text, name a file that has it, or pipe it to standard input.")
    text = decode(sys.stdin.buffer.read() if file == "-" else Path(os.path.expanduser(file)).read_bytes(), name)
    if not text:
        raise ValueError(f"There is no text in {name}.")
    return text
