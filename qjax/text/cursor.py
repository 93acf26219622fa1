"""Reads text that is still arriving. A reader is a generator, which yields whenever it must wait for more.

No method decides before it is certain, so a reader does the same however the text is cut.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from qjax.text.conventions import NOT_IN_NAMES, atoms

_Result = TypeVar("_Result")
Reader: TypeAlias = Generator[None, None, _Result]
Emit: TypeAlias = Callable[[str], object]


class Cursor:
    def __init__(self) -> None:
        self._past: list[str] = []
        self._text = ""
        self._index = self._offset = 0  # of the cursor in the text, and of the text in all that came
        self._ended = False

    def feed(self, text: str, *, is_last: bool) -> None:
        if self._index:
            self._past.append(self._text[: self._index])
        self._text, self._offset, self._index = self._text[self._index :] + text, self.position, 0
        self._ended = is_last

    @property
    def position(self) -> int:
        return self._offset + self._index

    def rewind(self, position: int) -> None:
        parts = [self._text]
        while position < self._offset:
            parts.append(self._past.pop())
            self._offset -= len(parts[-1])
        self._text, self._index = "".join(reversed(parts)), position - self._offset

    def since(self, position: int) -> str:
        length = self.position - position
        self.rewind(position)
        self._index += length
        return self._text[self._index - length : self._index]

    def read(self, length: int) -> Reader[str]:
        """Fewer characters only at the end."""
        while len(self._text) - self._index < length and not self._ended:
            yield
        text = self._text[self._index : self._index + length]
        self._index += len(text)
        return text

    def peek(self) -> Reader[str]:
        character = yield from self.read(1)
        self._index -= len(character)
        return character

    def take(self, literal: str, *, may_be_cut: bool = False) -> Reader[bool]:
        while literal.startswith(text := self._text[self._index : self._index + len(literal)]):
            if text == literal or (self._ended and may_be_cut):
                self._index += len(text)
                return True
            if self._ended:
                break
            yield
        return False

    def first_of(self, literals: Iterable[str]) -> Reader[str]:
        for literal in literals:
            if (yield from self.take(literal)):
                return literal
        return ""

    def span(self, characters: str) -> Reader[str]:
        """The longest run of a regular expression's class."""
        start, run = self.position, re.compile(f"[{characters}]*")
        while True:
            self._index = run.match(self._text, self._index).end()  # type: ignore[union-attr]
            if self._index < len(self._text) or self._ended:
                return self.since(start)
            yield

    def until(self, literals: tuple[str, ...], emit: Emit) -> Reader[str]:
        """Emits the text before the first of the literals, and returns that one unread. At the end, returns ""."""
        while True:
            found = _finder(literals, self._ended).search(self._text, self._index)
            assert found is not None
            text, self._index = self._text[self._index : found.start()], found.start()
            if text:
                emit(text)
            if found[1] or self._ended:
                return found[1] or ""
            yield

    def match(self, layout: str, *, cut_after: int | None = None) -> Reader[dict[str, str] | None]:
        """Reads a layout and gives its NAME or ID, or reads nothing. The text may end once `cut_after` atoms are in."""
        start, found = self.position, {"": ""}
        parts = [atom.strip() for atom in atoms(layout) if atom.strip()]
        for index, atom in enumerate(parts):
            yield from self.span(r"\s")
            if atom in ("NAME", "ID", "INDEX"):
                following = re.escape("".join(parts[index + 1 :])[:1])
                fits = found[atom] = yield from self.span(f"^{NOT_IN_NAMES}{following}")
            else:
                fits = atom * (yield from self.take(atom, may_be_cut=cut_after is not None and index >= cut_after))
            if not fits:
                self.rewind(start)
                return None
        return found

    def is_before(self, layouts: Iterable[str]) -> Reader[bool]:
        start = self.position
        for layout in layouts:
            if (yield from self.match(layout)):
                self.rewind(start)
                return True
        return False


@functools.cache
def _finder(literals: tuple[str, ...], has_ended: bool) -> re.Pattern[str]:
    """Finds a literal, as its group, or else an ending that may yet become one."""
    starts = [] if has_ended else [literal[:length] for literal in literals for length in range(1, len(literal))]
    whole = "|".join(map(re.escape, literals)) or "(?!)"
    return re.compile(rf"({whole})|(?:{'|'.join(map(re.escape, [*dict.fromkeys(starts), '']))})\Z")
