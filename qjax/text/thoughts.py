"""Finds where a reply's reasoning ends and its answer starts."""

from collections.abc import Callable

from qjax.text.conventions import Reasoning, Thought
from qjax.text.cursor import Cursor, Emit, Reader


def read_lead(cursor: Cursor, thought: Thought, is_open: bool, begin: Callable[[], Emit]) -> Reader[bool]:
    """Reads thoughts and headers, with the white space after them, and returns whether there were any.

    `begin` is called for each thought, and gives what takes its text.
    """
    has_read = False
    while True:
        may_open = thought.repeats or not has_read
        if (may_open and (yield from cursor.match(thought.opening, cut_after=1))) or (is_open and not has_read):
            yield from cursor.until((thought.closing,), begin())
            yield from cursor.take(thought.closing)
        else:
            for header in thought.headers:
                if (yield from cursor.match(header, cut_after=1)):
                    break
            else:
                return has_read
        has_read = True
        yield from cursor.span(r"\s")


def reasoning_after(text: str, thought: Thought, may_reason: bool, begun: str = "") -> Reasoning:
    """`begun` is as much of the reply as the prompt's `text` ends with."""
    ending, begun = text.rstrip(), begun.strip()
    if begun:
        was_opened = begun.startswith(thought.opening) or ending.removesuffix(begun).rstrip().endswith(thought.opening)
        return "open" if was_opened and thought.closing not in begun else "none"
    if ending.endswith(thought.opening):
        return "open"
    return "possible" if may_reason and not ending.endswith((thought.closing, *thought.headers[:1])) else "none"
