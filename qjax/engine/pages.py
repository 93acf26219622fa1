"""Who holds each page of the KV cache, and which full pages a later sequence may reuse."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pallas_kernels.kv_pages import PAGE_SIZE

# The serial number of the page before, and this page's tokens. A dict compares keys in full, and serial numbers
# never repeat, so equal keys mean equal prefixes even when hashes collide. A first page has its scope, in a tuple.
_Key = tuple[Hashable, tuple[int, ...]]


class _Published(NamedTuple):
    page: int
    serial: int


class PagePool:
    """A page that nobody holds is free. It keeps its prefix until there is no empty page left to take."""

    def __init__(self, num_pages: int) -> None:
        self._holders = [0] * num_pages
        self._empty = list(range(num_pages))
        self._kept: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._published: dict[_Key, _Published] = {}
        self._keys: dict[int, _Key] = {}
        self._serials = itertools.count()

    @property
    def free(self) -> list[int]:
        return [*self._empty, *self._kept]

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._kept)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def find(self, token_ids: Sequence[int], scope: Hashable = None) -> list[int]:
        """The pages that hold the longest known prefix of `token_ids`."""
        pages = []
        serial: Hashable = (scope,)
        for index in range(len(token_ids) // PAGE_SIZE):
            if (found := self._published.get(_key(serial, token_ids, index))) is None:
                break
            pages.append(found.page)
            serial = found.serial
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._kept.pop(page, None)

    def take(self) -> int:
        """A page to write in."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._kept.popitem(last=False)
            del self._published[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, token_ids: Sequence[int], pages: Sequence[int], scope: Hashable = None) -> None:
        """Offers the full ones of `pages`, which hold `token_ids` and will not be written again."""
        serial: Hashable = (scope,)
        for index in range(len(token_ids) // PAGE_SIZE):
            key, page = _key(serial, token_ids, index), pages[index]
            if key not in self._published:
                if page in self._keys:  # It followed another's copy of the page before, which has been taken since.
                    del self._published[self._keys[page]]
                self._published[key], self._keys[page] = _Published(page, next(self._serials)), key
            serial = self._published[key].serial

    def release(self, pages: Sequence[int]) -> None:
        # A sequence's last pages are the first to be taken, since they are useless without those before.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._keys:
                self._kept[page] = None
            else:
                self._empty.append(page)


def _key(serial_before: Hashable, token_ids: Sequence[int], index: int) -> _Key:
    return serial_before, tuple(token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
