"""Who holds each page or slot of a pool, and which of them a later sequence may reuse."""

import array
import collections
import dataclasses
import hashlib
from collections.abc import Collection, Hashable, Sequence

from pallas_kernels import PAGE_SIZE, pages_for

# A request's scope, and the SHA-256 of all its tokens up to the end of a page.
Key = tuple[Hashable, bytes]
# The counts of pages after which a later sequence is likely to go on from this one. None if none may.
Marks = Collection[int] | None

# Between its marks, a sequence leaves a recurrent state behind at multiples of this many pages.
STATE_INTERVAL = 8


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
    """A sequence's table in one pool. It holds the pages from `first` on: it has no more use for the rest.

    Attributes:
        interim: The key of the last recurrent state that it left other than at a mark.
    """

    pages: list[int]
    first: int = 0
    marks: Marks = None
    interim: Key | None = None


class _Pages:
    """A page that nobody holds is free. It keeps its prefix until there is no `_empty` page left to take."""

    def __init__(self, num_pages: int) -> None:
        self._holders = [0] * num_pages
        self._empty = collections.deque(range(num_pages))  # taken from the right
        self._kept: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._published: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._kept)

    def _take(self) -> int:
        page = self._empty.pop() if self._empty else self._kept.popitem(last=False)[0]
        if page in self._keys:
            del self._published[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def _reuse(self, key: Key) -> int:
        page = self._published[key]
        if page in self._kept:
            del self._kept[page]
        elif not self._holders[page]:
            self._empty.remove(page)
        self._holders[page] += 1
        return page

    def _unheld(self, keys: Sequence[Key]) -> int:
        return sum(self._holders[self._published[key]] == 0 for key in keys)

    def _publish(self, page: int, key: Key) -> None:
        """It replaces an idle twin, which would be taken sooner, and leave a gap in this sequence's prefix."""
        if key in self._published and self._unheld([key]):
            self._take_first(key)
            del self._keys[self._published.pop(key)]
        if key not in self._published:
            self._published[key], self._keys[page] = page, key

    def _take_first(self, key: Key | None) -> None:
        """Has an idle page taken before any that is kept. Until then it can still be reused."""
        if key in self._published and (page := self._published[key]) in self._kept:
            del self._kept[page]
            self._empty.appendleft(page)

    def _release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._keys:
                self._kept[page] = None
            else:
                self._empty.append(page)


class PagePool(_Pages):
    """Pages of keys and values. Every full one can be reused, so it has no need of marks."""

    def __init__(self, num_pages: int, window: int | None = None) -> None:
        super().__init__(num_pages)
        self._window = window

    def match(self, keys: Sequence[Key]) -> set[int]:
        """The counts of pages after which a sequence could go on, since all that it would see of them is here."""
        counts, run = {0}, 0
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self._published else 0
            if run >= count - self._first_seen(count * PAGE_SIZE):
                counts.add(count)
        return counts

    def cost(self, reused: Sequence[Key], length: int, marks: Marks = None) -> int:
        """How many free pages `start` would take."""
        first, end = self._at_the_start(len(reused), length)
        return end - len(reused) + self._unheld(reused[first:])

    def start(self, reused: Sequence[Key], length: int, marks: Marks = None) -> Holding:
        """For a prompt of `length` tokens that starts with a match: all its pages, or one window's worth."""
        first, end = self._at_the_start(len(reused), length)
        holding = Holding([0] * first + list(map(self._reuse, reused[first:])), first)
        self.grow(holding, end * PAGE_SIZE)
        return holding

    def grow(self, holding: Holding, length: int) -> int:
        """Takes pages for `length` tokens, as far as there are any. Gives the tokens that it has room for."""
        while len(holding.pages) * PAGE_SIZE < length and self.num_free:
            holding.pages.append(self._take())
        return min(length, len(holding.pages) * PAGE_SIZE)

    def publish(self, holding: Holding, index: int, key: Key) -> None:
        """Offers a full page, which will not be written again."""
        self._publish(holding.pages[index], key)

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


class StatePool(_Pages):
    """Slots of recurrent state. Entry n of a table is the slot that page n's tokens update.

    A sequence that moves on to another slot leaves a state to reuse, and nothing is copied. It never has to, so it
    never waits for a slot once it has started. A table has the entry for the next token too, which tells whether
    the slot before it will be written again.
    """

    def match(self, keys: Sequence[Key]) -> set[int]:
        return {0, *(count for count, key in enumerate(keys, 1) if key in self._published)}

    def cost(self, reused: Sequence[Key], length: int, marks: Marks = None) -> int:
        """A pool that is too small for all of its marks still serves a sequence that is alone."""
        return min(self._unheld(reused[-1:]) + 1 + len(marks or ()), len(self._holders))

    def start(self, reused: Sequence[Key], length: int, marks: Marks = None) -> Holding:
        """A prompt's interim states are seldom wanted, so they take only slots that hold nothing better, and half."""
        count, end = len(reused), length // PAGE_SIZE + 1
        holding = Holding([self._reuse(key) for key in reused[-1:]] * count, max(count - 1, 0))
        stops = {end: self._take()}
        if marks is not None:
            holding.marks = {count, *marks}
            stops |= {mark: self._take() for mark in sorted(marks, reverse=True)[: self.num_free]}
            interim = [stop for stop in range(end - 1, count, -1) if stop % STATE_INTERVAL == 0 and stop not in stops]
            stops |= {stop: self._take() for stop in interim[: len(self._empty) // 2]}
        for stop, state in sorted(stops.items()):
            holding.pages += [state] * (stop - len(holding.pages))
        return holding

    def grow(self, holding: Holding, length: int) -> int:
        while (count := len(holding.pages)) * PAGE_SIZE <= length:
            moves = holding.marks is not None and count % STATE_INTERVAL == 0 and self.num_free
            holding.pages.append(self._take() if moves else holding.pages[-1])
        return length

    def publish(self, holding: Holding, index: int, key: Key) -> None:
        if holding.pages[index] != holding.pages[index + 1]:
            self._publish(holding.pages[index], key)

    def release_behind(self, holding: Holding, position: int) -> None:
        self._release_to(holding, (position - 1) // PAGE_SIZE)

    def release(self, holding: Holding) -> None:
        self._release_to(holding, len(holding.pages))

    def _release_to(self, holding: Holding, first: int) -> None:
        """Of a sequence's interim states, only the latest is worth keeping."""
        for index in range(holding.first, first):
            if holding.pages[index + 1 : index + 2] != [state := holding.pages[index]]:
                self._release([state])
                if state in self._keys and index + 1 not in (holding.marks or ()):
                    self._take_first(holding.interim)
                    holding.interim = self._keys[state]
        holding.first = max(holding.first, first)
