"""Finds stop strings in text as it arrives."""

import re
from collections.abc import Mapping, Sequence

from qjax.text.markers import THINK_CLOSE, THINK_OPEN, Reasoning

# A skipped token that a stop string spells is searched for as a lone surrogate, which no valid text has.
_MARKS = [chr(code) for code in range(0xD800, 0xE000)]
_MARK = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Holds back whatever may become one of the `strings`. `skipped` has the tokens in them that give no text.

    Given `reasoning`, the text is a reply, and only a string that spells `</think>` can start before its answer.

    Attributes:
        found: Whether one has appeared. Neither it nor anything after it is released.
        marks: What to pass as the text of each of the `skipped` tokens.
    """

    def __init__(self, strings: Sequence[str], skipped: Mapping[int, str], reasoning: Reasoning | None = None) -> None:
        self.found = False
        self.marks = dict(zip(sorted(skipped, key=lambda i: -len(skipped[i])), _MARKS, strict=False))
        self._strings = {*strings}
        for string in strings:
            for token_id, mark in self.marks.items():
                string = string.replace(skipped[token_id], mark)
            self._strings.add(string)
        self._may_reason = reasoning == "possible"
        # As much of what comes before the answer as tells where it starts. None once it has.
        self._lead = None if reasoning is None else f"{THINK_OPEN} " if reasoning == "open" else ""
        self._answer_length = 0
        self._held = ""
        self._num_early = 0  # of the held characters, those at which no string may end

    def release(self, fresh: str, *, may_stop: bool, is_last: bool) -> str:
        """Adds text, and returns what has become certain."""
        if not self._strings:
            return fresh
        text = self._held = self._held + fresh
        if not may_stop:
            self._num_early = len(text)
        if not self._follow_reply(fresh, is_last):
            return ""

        def find(string: str) -> int:
            start = 0 if THINK_CLOSE in string else len(text) - self._answer_length
            return text.find(string, max(0, start, self._num_early - len(string) + 1))

        if matches := [index for index in map(find, self._strings) if index >= 0]:
            self.found, cut = True, min(matches)
        elif is_last:
            cut = len(text)
        else:
            cut = next(i for i in range(len(text) + 1) if any(string.startswith(text[i:]) for string in self._strings))
        self._held, self._num_early = text[cut:], self._num_early - cut
        return _MARK.sub("", text[:cut])

    def _follow_reply(self, fresh: str, is_last: bool) -> bool:
        """Counts the answer's characters as `ReplyParser` will find them. False while reasoning may be starting."""
        self._answer_length += len(fresh)
        if self._lead is None:
            return True
        self._lead = lead = (self._lead + fresh).lstrip()
        if lead.startswith(THINK_OPEN):
            thought, closed, rest = lead.partition(THINK_CLOSE)
            self._answer_length = len(rest.lstrip())
            self._lead = None if self._answer_length else f"{THINK_OPEN} {closed or thought[-len(THINK_CLOSE) :]}"
        elif THINK_OPEN.startswith(lead):
            return is_last or not self._may_reason
        else:
            self._lead = None
        return True
