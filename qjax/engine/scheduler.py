"""Decides which requests run, and which cache pages each owns. There is no device in here."""

import collections

from qjax.engine.buckets import pages_for
from qjax.engine.request import Request


class Scheduler:
    """Admits requests in order of arrival. Each gets all the pages it may need, so a running one never waits."""

    def __init__(self, num_pages: int, max_num_seqs: int) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.free_pages = list(range(num_pages))
        self._max_num_seqs = max_num_seqs

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def release_done(self) -> None:
        """Takes back the places and pages of finished and cancelled requests."""
        for request in [request for request in self.running if request.done]:
            self.running.remove(request)
            self.free_pages += request.pages
            request.pages = []

    def admit(self) -> Request | None:
        """Starts the oldest waiting request, if there is room for it."""
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._max_num_seqs:
            return None
        num_pages = pages_for(self.waiting[0].max_cached_length)
        if num_pages > len(self.free_pages):
            return None
        request = self.waiting.popleft()
        request.pages = self.free_pages[-num_pages:]
        del self.free_pages[-num_pages:]
        self.running.append(request)
        return request

    def decoding(self) -> list[Request]:
        """The running requests that may need another token beyond those already launched."""
        return [request for request in self.running if request.launched < request.max_tokens]
