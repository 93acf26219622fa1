"""Who holds each page of a pool, and which full pages a later sequence may reuse."""

import array
import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Sequence

from pallas_kernels import PAGE_SIZE, pages_for

# A request's scope, and the SHA-256 of all its tokens up to the end of a page.
Key = tuple[Hashable, bytes]


def extend_keys(keys: list[Key], token_ids: Sequence[int], scope: Hashable) -> None:
    """Adds the keys of the full pages of `token_ids`, which follow the pages that have one."""
    for start in range(0, len(token_ids) - PAGE_SIZE + 1, PAGE_SIZE):
        page = array.array("q", token_ids[start : start + PAGE_SIZE]).tobytes()
        keys.append((scope, hashlib.sha256((keys[-1][1] if keys else b"") + page).digest()))


def window_pages(window: int) -> int:
    """The most pages that one token sees."""
    return pages_for(window - 1) + 1


@dataclasses.dataclass
class Holding:
    """A sequence's pages in one pool, in order. It holds those from `first` on: the rest are behind its window."""

    pages: list[int]
    first: int = 0


class PagePool:
    """A page that nobody holds is free. It keeps its prefix until there is no empty page left to take."""

    def __init__(self, num_pages: int, window: int | None = None) -> None:
        self._window = window
        self._holders = [0] * num_pages
        self._empty = list(range(num_pages))
        self._kept: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._published: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._kept)

    def match(self, keys: Sequence[Key]) -> set[int]:
        """The counts of pages after which a sequence could go on, since all that it would see of them is here."""
        counts, run = {0}, 0
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self._published else 0
            if run >= count - self._first_seen(count * PAGE_SIZE):
                counts.add(count)
        return counts

    def cost(self, reused: Sequence[Key], length: int) -> int:
        """How many free pages `start` would take."""
        first, end = self._at_the_start(len(reused), length)
        return end - len(reused) + sum(self._holders[self._published[key]] == 0 for key in reused[first:])

    def start(self, reused: Sequence[Key], length: int) -> Holding:
        """For a prompt of `length` tokens that starts with a match: all its pages, or one window's worth."""
        first, end = self._at_the_start(len(reused), length)
        holding = Holding([0] * first + [self._published[key] for key in reused[first:]], first)
        for page in holding.pages[first:]:
            self._holders[page] += 1
            self._kept.pop(page, None)
        self.grow(holding, end * PAGE_SIZE)
        return holding

    def grow(self, holding: Holding, length: int) -> int:
        """Takes pages for `length` tokens, as far as there are any. Gives the tokens that it has room for."""
        while len(holding.pages) * PAGE_SIZE < length and self.num_free:
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._kept.popitem(last=False)
                del self._published[self._keys.pop(page)]
            self._holders[page] = 1
            holding.pages.append(page)
        return min(length, len(holding.pages) * PAGE_SIZE)

    def publish(self, holding: Holding, index: int, key: Key) -> None:
        """Offers a full page, which will not be written again."""
        if key not in self._published:
            self._published[key], self._keys[holding.pages[index]] = holding.pages[index], key

    def release_behind(self, holding: Holding, position: int) -> None:
        """Lets go of the pages that no token from `position` on can see."""
        if (first := self._first_seen(position)) > holding.first:
            self._release(holding.pages[holding.first : first])
            holding.first = first

    def release(self, holding: Holding) -> None:
        # A sequence's last pages are the first to be taken, since they are useless without those before.
        self._release(holding.pages[holding.first :][::-1])
        holding.first = len(holding.pages)

    def _first_seen(self, position: int) -> int:
        return 0 if self._window is None else max(position - self._window + 1, 0) // PAGE_SIZE

    def _at_the_start(self, reused: int, length: int) -> tuple[int, int]:
        first, end = self._first_seen(reused * PAGE_SIZE), pages_for(length)
        return first, end if self._window is None else min(end, first + window_pages(self._window))

    def _release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._keys:
                self._kept[page] = None
            else:
                self._empty.append(page)
