"""Decides what each step computes, and in which pages. There is no device in here."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.kv_pages import PAGE_SIZE
from qjax.engine import buckets
from qjax.engine.buckets import MIN_PREFILL_ROWS, PREFILL_ROWS, Shape, pages_for
from qjax.engine.capacity import Capacity
from qjax.engine.pages import PagePool
from qjax.engine.request import Request, ScoringRequest

# Admission leaves one free page for this many of the running sequences that may need more.
_SEQUENCES_PER_SPARE_PAGE = 8


@dataclasses.dataclass(eq=False)
class Slot:
    """A request's stay in the cache, from its admission until it ends or is preempted.

    Attributes:
        prefix: The tokens to prefill: the prompt, and what was generated before a preemption.
        arrival: The same for slots that were admitted together, and larger for later ones.
        launched: How many tokens are in the cache once the device has caught up.
        confirmed: How many of those are known to have given finite logits. Only they are offered for reuse.
    """

    request: Request
    prefix: list[int]
    pages: list[int]
    arrival: int
    launched: int
    confirmed: int

    @property
    def prefilling(self) -> bool:
        return self.launched < len(self.prefix)

    @property
    def will_decode(self) -> bool:
        return max(self.launched, len(self.prefix)) < self.request.max_cached_length


class Row(NamedTuple):
    """A step caches this slot's tokens from `start` to `stop`."""

    slot: Slot
    start: int
    stop: int

    @property
    def gives_token(self) -> bool:
        return self.stop >= len(self.slot.prefix)


class Work(NamedTuple):
    shape: Shape
    rows: list[Row]


class Scheduler:
    """Admits requests in order. When pages run out the newest gives way, so the oldest always gets on.

    Each step is `plan`, then `launch` if the plan is carried out, and `confirm` for each row once it has been read.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Slot] = []
        self.pool = PagePool(capacity.num_pages)
        self.preemptions = self.prompt_tokens_computed = self.prompt_tokens_reused = 0
        self._capacity = capacity
        self._arrivals = 0
        self._prefilled_since_decode = 0
        self._steps_with_a_free_place = 0
        self._batch: Work | None = None

    @property
    def free_pages(self) -> list[int]:
        return self.pool.free

    def add(self, requests: Sequence[Request]) -> None:
        """The only method that another thread may call during a step."""
        self.waiting.extend(list(requests))

    def plan(self, *, all_read: bool) -> Work | None:
        """The next step, if any. Unless `all_read`, the last one launched has not been read yet."""
        self.release_done()
        self._admit()
        prefilling = [slot for slot in self.running if slot.prefilling]
        decoding = [slot for slot in self.running if not slot.prefilling and slot.will_decode]
        if prefilling:
            # Requests that came together start together. Older ones get a token for each chunk of newcomers.
            overdue = self._prefilled_since_decode >= self._capacity.chunk_size
            if not (overdue and decoding and decoding[0].arrival < prefilling[0].arrival):
                return self._prefill(prefilling)
        return self._decode(decoding, all_read) if decoding else None

    def launch(self, work: Work) -> None:
        for slot, _, stop in work.rows:
            slot.launched = stop
        if work.shape.kind == "decode":
            self._batch, self._prefilled_since_decode = work, 0
            if self.waiting and len(self.running) < self._capacity.max_num_seqs:
                self._steps_with_a_free_place += work.shape.length
        else:
            self._prefilled_since_decode += work.shape.rows * work.shape.length
            self.prompt_tokens_computed += sum(stop - start for _, start, stop in work.rows)

    def confirm(self, row: Row) -> None:
        """Notes that a row of a request that has not ended gave finite logits."""
        slot = row.slot
        slot.confirmed = row.stop
        if row.stop <= len(slot.prefix):
            self.pool.publish(slot.prefix[: row.stop], slot.pages, slot.request.prefix_scope)

    def release_done(self) -> None:
        """Takes back the places and pages of requests that have ended.

        A step that is under way may still write for them. That goes into pages that are not offered for reuse, and
        the device does it before any step of their next holder.
        """
        for slot in [slot for slot in self.running if slot.request.done]:
            self._release(slot)
        if not self.running:
            self._batch = None

    def restart(self) -> None:
        """Forgets all pages, and queues the running requests again. It works wherever a step was cut short."""
        queued = set(self.waiting.copy())
        self.waiting.extendleft([slot.request for slot in reversed(self.running) if slot.request not in queued])
        self.running, self._batch = [], None
        self.pool = PagePool(self._capacity.num_pages)

    def _admit(self) -> None:
        self._arrivals += 1
        most = self._capacity.max_num_seqs
        # With a long queue, places are filled a few at a time, so that prompts share steps and the batch stays put.
        group = min(PREFILL_ROWS, most // 4, len(self.waiting))
        if most - len(self.running) < group and self._steps_with_a_free_place < group:
            return
        while self.waiting and len(self.running) < most:
            if not self.waiting[0].done:
                if (slot := self._start(self.waiting[0])) is None:
                    return
                self.running.append(slot)
                self._steps_with_a_free_place = 0
            self.waiting.popleft()

    def _start(self, request: Request) -> Slot | None:
        """Takes the pages for a request's known tokens, if it can run now."""
        prefix, reused = request.prompt_token_ids + request.token_ids, []
        if isinstance(request, ScoringRequest):
            del prefix[-1]
        elif self._capacity.reuses_prefixes:
            # The last token is always computed, for its logits.
            reused = self.pool.find(prefix[:-1], request.prefix_scope)
            if self._is_on_its_way(request, prefix, len(reused)):
                return None
            if not buckets.worth_reusing(len(reused) * PAGE_SIZE, len(prefix), self._capacity.chunk_size):
                reused = []
        fresh = pages_for(len(prefix)) - len(reused)
        growing = sum(len(slot.pages) * PAGE_SIZE < slot.request.max_cached_length for slot in self.running)
        spare = growing // _SEQUENCES_PER_SPARE_PAGE
        if fresh + sum(not self.pool.is_held(page) for page in reused) + spare > self.pool.num_free:
            return None
        self.pool.share(reused)
        cached = len(reused) * PAGE_SIZE
        if not request.admitted:  # What it finds after a preemption is mostly its own work.
            request.admitted, request.reused_tokens = True, cached
            self.prompt_tokens_reused += cached
        pages = reused + [self.pool.take() for _ in range(fresh)]
        return Slot(request, prefix, pages, self._arrivals, launched=cached, confirmed=cached)

    def _is_on_its_way(self, request: Request, prefix: list[int], page: int) -> bool:
        """Whether a running request is about to offer this page of `prefix`, as the first of `n` samples is."""
        start, stop = page * PAGE_SIZE, (page + 1) * PAGE_SIZE
        return stop < len(prefix) and any(
            slot.confirmed < stop
            and slot.request.prefix_scope == request.prefix_scope
            and slot.prefix[start:stop] == prefix[start:stop]
            and slot.prefix[:start] == prefix[:start]
            and not isinstance(slot.request, ScoringRequest)
            for slot in self.running
        )

    def _prefill(self, slots: list[Slot]) -> Work:
        """The oldest slot's next chunk, with others of the same shape if they make up a step."""
        shape, first = self._next_chunk(slots[0])
        rows = [first]
        if buckets.can_share(shape):
            rows += [row for other, row in map(self._next_chunk, slots[1:]) if other == shape]
        if len(rows) < MIN_PREFILL_ROWS:
            return Work(shape, [first])
        return Work(shape._replace(rows=PREFILL_ROWS), rows[:PREFILL_ROWS])

    def _next_chunk(self, slot: Slot) -> tuple[Shape, Row]:
        start, stop, capacity = slot.launched, len(slot.prefix), self._capacity
        if isinstance(slot.request, ScoringRequest):
            shape, count = buckets.next_scored_chunk(start, stop, capacity.max_model_len)
        else:
            shape, count = buckets.next_chunk(start, stop, capacity.chunk_size, capacity.max_model_len)
        return shape, Row(slot, start, start + count)

    def _decode(self, slots: list[Slot], all_read: bool) -> Work | None:
        for slot in slots:
            while slot.pages and slot.launched == len(slot.pages) * PAGE_SIZE:
                if self.pool.num_free:
                    slot.pages.append(self.pool.take())
                elif all_read:
                    self._preempt(self.running[-1])
                else:
                    return None  # The step under way may end a request, and a preempted one needs all of its tokens.
        rows = [Row(slot, slot.launched, slot.launched + 1) for slot in slots if slot.pages]
        if not rows:
            return None
        ongoing = self._batch is not None and any(row.slot.pages for row in self._batch.rows)
        current = self._batch.shape.rows if self._batch and ongoing else 0
        # Counting those that are still prefilling skips the sizes in between, each of which would compile.
        size = buckets.batch_size(sum(slot.will_decode for slot in self.running), self._capacity.max_num_seqs, current)
        width = buckets.table_width(max(row.stop for row in rows), self._capacity.max_model_len)
        return self._run(rows, size) or Work(Shape("decode", size, 1, width), rows)

    def _run(self, rows: list[Row], size: int) -> Work | None:
        """Several steps at once, if there are pages for them. Just after a prefill more prompts are likely to come."""
        steps = buckets.run_steps(size, self._capacity.run_length)
        if steps == 1 or self._prefilled_since_decode:
            return None
        rows = [Row(slot, start, min(start + steps, slot.request.max_cached_length)) for slot, start, _ in rows]
        growing = [slot for slot, _, stop in rows if stop > len(slot.pages) * PAGE_SIZE]
        is_worth_it = any(stop - start == steps for _, start, stop in rows)
        if not is_worth_it or len(growing) > self.pool.num_free or not all(r.slot.request.samples_alone for r in rows):
            return None
        for slot in growing:
            slot.pages.append(self.pool.take())
        width = buckets.table_width(max(row.stop for row in rows), self._capacity.max_model_len)
        return Work(Shape("decode", size, steps, width), rows)

    def _preempt(self, slot: Slot) -> None:
        self.waiting.appendleft(slot.request)
        self._release(slot)
        self.preemptions += 1

    def _release(self, slot: Slot) -> None:
        request = slot.request
        confirmed = (request.prompt_token_ids + request.token_ids)[: slot.confirmed]
        self.pool.publish(confirmed, slot.pages, request.prefix_scope)
        self.pool.release(slot.pages)
        self.running.remove(slot)
        slot.pages = []
