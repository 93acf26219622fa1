"""Finds stop strings in text as it arrives."""

import re
from collections.abc import Mapping, Sequence

from qjax.text.cursor import Cursor, Emit, Reader
from qjax.text.prompts import ChatPrompt
from qjax.text.thoughts import read_lead

# A skipped token that a stop string spells is searched for as a lone surrogate, which no valid text has.
_MARKS = [chr(code) for code in range(0xD800, 0xE000)]
_MARK = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Holds back whatever may become one of the `strings`. `skipped` has the tokens in them that give no text.

    Given `chat`, the text is its reply, and only a string that spells a thought's end can start before the answer.

    Attributes:
        found: The one that has appeared, if any has. Neither it nor anything after it is released.
        marks: What to pass as the text of each of the `skipped` tokens.
    """

    def __init__(self, strings: Sequence[str], skipped: Mapping[int, str], chat: ChatPrompt | None = None) -> None:
        self.found: str | None = None
        self.marks = dict(zip(sorted(skipped, key=lambda i: -len(skipped[i])), _MARKS, strict=False))
        self._strings = {string: string for string in strings}  # by what to search for
        for string in strings:
            marked = string
            for token_id, mark in self.marks.items():
                marked = marked.replace(skipped[token_id], mark)
            self._strings[marked] = string
        self._lead = _Lead(chat) if chat and strings else None
        self._num_released = 0
        self._held = ""
        self._num_early = 0  # of the held characters, those at which no string may end

    def release(self, fresh: str, *, may_stop: bool, is_last: bool) -> str:
        """Adds text, and returns what has become certain."""
        if not self._strings:
            return fresh
        text = self._held = self._held + fresh
        if not may_stop:
            self._num_early = len(text)
        # Where the answer starts in the text, and how much of the text is known to come before that.
        answer, settled = 0, len(text)
        if lead := self._lead:
            lead.feed(fresh, is_last=is_last)
            answer = len(text) if lead.end is None else lead.end - self._num_released
            settled = max(0, lead.settled - self._num_released) if lead.end is None else len(text)

        def find(string: str) -> int:
            start = 0 if lead and lead.closing in string else answer
            return text.find(string, max(0, start, self._num_early - len(string) + 1))

        if matches := [(index, given) for string, given in self._strings.items() if (index := find(string)) >= 0]:
            cut, self.found = min(matches)
        elif is_last:
            cut = len(text)
        else:
            cut = next(i for i in range(len(text) + 1) if any(string.startswith(text[i:]) for string in self._strings))
            cut = min(cut, settled)
        self._num_released += cut
        self._held, self._num_early = text[cut:], self._num_early - cut
        return _MARK.sub("", text[:cut])


class _Lead:
    """Follows what comes before the answer, as `ReplyParser` will.

    Attributes:
        end: Where the answer starts. None while that is not known, and reasoning is expected or has begun.
        settled: Where the reasoning so far ends.
    """

    def __init__(self, chat: ChatPrompt) -> None:
        self.closing = chat.thought.closing
        self.end = 0 if chat.reasoning == "none" else None
        self.settled = 0
        self._cursor = Cursor()
        self._reader: Reader[None] | None = self._read(chat)

    def feed(self, text: str, *, is_last: bool) -> None:
        if self._reader is not None:
            self._cursor.feed(text, is_last=is_last)
            next(self._reader, None)

    def _read(self, chat: ChatPrompt) -> Reader[None]:
        def settle(_: str) -> None:
            self.settled = self._cursor.position

        def begin() -> Emit:
            self.end = None
            return settle

        yield from read_lead(self._cursor, chat.thought, chat.reasoning == "open", begin)
        self.end, self._reader = self._cursor.position, None
