"""Decides what each step computes, and in which pages. There is no device in here."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import PAGE_SIZE, STRIP, pages_for, round_up
from qjax.engine.capacity import Capacity
from qjax.engine.drafts import Drafting, Outlook
from qjax.engine.pools import Holding, Key, Marks, PagePool, StatePool, extend_keys
from qjax.engine.request import Request, ScoringRequest
from qjax.engine.shapes import MOST_GUIDED_STEPS, Shape

# Admission leaves one free page for this many of the running sequences that may need more.
_SEQUENCES_PER_SPARE_PAGE = 8
# A chat's next turn may lack the end of this prompt, such as the opening of the answer's reasoning.
_UNSURE_TOKENS = 64
# A guided run's tokens reach a stream only at its end.
_AWAITED_GUIDED_STEPS = 16


@dataclasses.dataclass(eq=False)
class Slot:
    """A request's stay in the cache, from its admission until it ends or is preempted.

    Attributes:
        prefix: The tokens to prefill: the prompt, and what was generated before a preemption.
        keys: Of its full pages, if they may be reused.
        marks: Where it leaves its recurrent state for others.
        row: Where the device keeps its last token and its tables for penalties.
        holdings: Its pages in each pool.
        launched: How many tokens are in the cache once the device has caught up. During rounds, at most.
        confirmed: How many of those are known to have given finite logits. Only they are offered for reuse.
    """

    request: Request
    prefix: list[int]
    keys: list[Key] | None
    marks: Marks = None
    row: int = -1
    holdings: list[Holding] = dataclasses.field(default_factory=list)
    launched: int = 0
    confirmed: int = 0

    @functools.cached_property
    def outlook(self) -> Outlook:
        return Outlook(self.request)

    @property
    def is_scored(self) -> bool:
        return isinstance(self.request, ScoringRequest)


class Span(NamedTuple):
    """A launch caches this slot's tokens from `start` to `stop`."""

    slot: Slot
    start: int
    stop: int


class Work(NamedTuple):
    """Sequences that decode, each by a token for every step of the launch, and chunks of prompts.

    Attributes:
        follows: These rounds go on from wherever those that are under way end.
    """

    shape: Shape
    singles: Sequence[Span] = ()
    chunks: Sequence[Span] = ()
    follows: bool = False


class Scheduler:
    """Admits requests in order. When pages run out the newest gives way, so the oldest always gets on.

    Each step is `plan`, then `launch` if the plan is carried out, and `confirm` for each span once it has been read.
    """

    def __init__(self, capacity: Capacity, drafting: Drafting | None = None) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Slot] = []
        self.preemptions = self.prompt_tokens_computed = self.prompt_tokens_reused = 0
        self.max_adapters = 0  # the most that running requests may have among them
        self._capacity = capacity
        self._shapes = capacity.shapes
        self._has_just_scored = False
        self._drafting = drafting
        self.restart()

    def add(self, requests: Sequence[Request]) -> None:
        """The only method that another thread may call during a step."""
        self.waiting.extend(list(requests))

    def plan(self, *, all_read: bool) -> Work | None:
        """The next step, if any. Unless `all_read`, the last one launched has not been read yet."""
        self.release_done()
        if not self._a_prompt_is_stuck():
            self._admit()
        # The step under way may free pages, and a request that is preempted needs all of its tokens.
        while (work := self._plan()) is None and all_read and self.running:
            self.waiting.appendleft(self.running[-1].request)
            self._release(self.running[-1])
            self.preemptions += 1
        return work if work is None or self._drafting is None else self._with_drafts(work, self._drafting, all_read)

    def launch(self, work: Work) -> None:
        self._last: Work | None = work
        for slot, _, stop in (*work.singles, *work.chunks):
            slot.launched = stop
        self.prompt_tokens_computed += sum(stop - start for _, start, stop in work.chunks)
        self._has_just_scored = any(span.slot.is_scored for span in work.chunks)

    def confirm(self, slot: Slot, length: int) -> None:
        """Notes that a slot's first `length` tokens gave finite logits."""
        before, after, slot.confirmed = slot.confirmed // PAGE_SIZE, length // PAGE_SIZE, length
        if slot.keys is not None and after > len(slot.keys):
            request, start = slot.request, len(slot.keys) * PAGE_SIZE
            generated = request.token_ids[max(start - len(request.prompt_token_ids), 0) :]
            extend_keys(slot.keys, (request.prompt_token_ids[start:] + generated)[: length - start], request.page_scope)
        for pool, holding in zip(self.pools, slot.holdings, strict=True):
            for index, key in enumerate((slot.keys or [])[before:after], before):
                pool.publish(holding, index, key)
            pool.release_behind(holding, length)

    def take_back(self, slot: Slot, count: int) -> None:
        """For the positions that rounds or a guided run had room for, and did not reach."""
        slot.launched -= count

    def release_done(self) -> None:
        """Takes back the rows and pages of requests that have ended.

        A step that is under way may still write for them. That goes into pages that are not offered for reuse, and
        the device does it before any step of their next holder.
        """
        for slot in [slot for slot in self.running if slot.request.done]:
            self._release(slot)

    def restart(self) -> None:
        """Forgets all pages, and queues the running requests again. It works wherever a step was cut short."""
        queued = set(self.waiting.copy())
        self.waiting.extendleft([slot.request for slot in reversed(self.running) if slot.request not in queued])
        self.running = []
        sizes = zip(self._capacity.pools, self._capacity.pages, strict=True)
        self.pools = [StatePool(count) if pool.recurrent else PagePool(count, pool.window) for pool, count in sizes]
        self._free_rows = list(reversed(range(self._capacity.max_num_seqs)))
        self._next: Slot | None = None
        self._last = None

    def _admit(self) -> None:
        while self.waiting and self._free_rows:
            if not self.waiting[0].done:
                if self._next is None or self._next.request is not self.waiting[0]:
                    self._next = self._slot_for(self.waiting[0])
                if not self._start(self._next):
                    return
                self.running.append(self._next)
            self._next = None
            self.waiting.popleft()

    def _slot_for(self, request: Request) -> Slot:
        if isinstance(request, ScoringRequest):
            return Slot(request, request.prompt_token_ids[:-1], None)
        slot = Slot(request, request.prompt_token_ids + request.token_ids, None)
        if self._capacity.reuses_prefixes:
            slot.keys = []
            extend_keys(slot.keys, slot.prefix, request.page_scope)
        return slot

    def _start(self, slot: Slot) -> bool:
        """Takes a row and pages, if it can run now."""
        if (adapter := slot.request.adapter) and (
            len({each.request.adapter for each in self.running} - {None, adapter}) >= self.max_adapters
        ):
            return False
        # The last token is always computed, for its logits.
        keys, length = (slot.keys or [])[: (len(slot.prefix) - 1) // PAGE_SIZE], len(slot.prefix)
        matches = {pool: pool.match(keys) for pool in self.pools}
        paged = [counts for pool, counts in matches.items() if isinstance(pool, PagePool)]
        count, shared = max(set.intersection(*matches.values())), max(set(range(len(keys) + 1)).intersection(*paged))
        if self._is_on_its_way(keys, count, shared):
            return False
        if slot.keys is not None and len(paged) < len(self.pools):
            slot.marks = _marks(slot, count, shared)
        spare = sum(map(_may_grow, self.running)) // _SEQUENCES_PER_SPARE_PAGE
        if any(pool.cost(keys[:count], length, slot.marks) + spare > pool.num_free for pool in self.pools):
            return False
        slot.holdings = [pool.start(keys[:count], length, slot.marks) for pool in self.pools]
        slot.row, slot.launched, slot.confirmed = self._free_rows.pop(), count * PAGE_SIZE, count * PAGE_SIZE
        if not slot.request.admitted:  # What it finds after a preemption is mostly its own work.
            slot.request.admitted, slot.request.reused_tokens = True, slot.launched
            self.prompt_tokens_reused += slot.launched
        return True

    def _is_on_its_way(self, keys: list[Key], count: int, shared: int) -> bool:
        """Whether a running request is about to offer more, as the first of `n` samples is.

        That is the page after those that are `shared` already, or a state beyond the `count` that could be reused.
        """
        return count < len(keys) and any(
            (slot.keys or [])[end - 1 : end] == [keys[end - 1]]
            for slot in self.running
            for end in (shared + 1, *(slot.marks or ()))
            if count < end <= len(keys) and slot.confirmed < end * PAGE_SIZE
        )

    def _plan(self) -> Work | None:
        """None if there is nothing to do, or if a sequence has no page for its next token."""
        if self._a_prompt_is_stuck():
            return None
        prefilling = [slot for slot in self.running if slot.launched < len(slot.prefix)]
        decoding = [slot for slot in self.running if len(slot.prefix) <= slot.launched < slot.request.max_cached_length]
        scored, prompts = [slot for slot in prefilling if slot.is_scored], [s for s in prefilling if not s.is_scored]
        # Every token of a scoring step gets logits, so it takes turns with the other steps.
        takes_turn = scored and not (self._has_just_scored and (decoding or prompts))
        if takes_turn and (chunks := self._chunks(scored, self._shapes.scoring.tokens)):
            return Work(self._shapes.scoring, (), chunks)
        singles = [self._span(slot, 1) for slot in decoding]
        if any(span.stop == span.start for span in singles):
            return None
        if prompts:
            pending = sum(round_up(len(slot.prefix) - slot.launched, STRIP) for slot in prompts)
            is_watched = any(slot.request.is_watched for slot in decoding)
            shape = self._shapes.to_prefill(len(singles), pending, is_watched=is_watched)
            if chunks := self._chunks(prompts, shape.tokens - round_up(len(singles), STRIP)):
                return Work(shape, singles, chunks)
        if not singles:
            return Work(self._shapes.scoring, (), chunks) if (chunks := self._chunks(scored, STRIP)) else None
        may_run, has_masks = all(s.request.may_run for s in decoding), any(s.request.constraint for s in decoding)
        shape = self._shapes.to_decode(len(singles), singles[0].start, may_run=may_run, has_masks=has_masks)
        steps = shape.steps
        if shape.is_guided:
            is_awaited = self.waiting or any(slot.request.is_watched for slot in decoding)
            steps = _AWAITED_GUIDED_STEPS if is_awaited else MOST_GUIDED_STEPS
        return Work(shape, singles if steps == 1 else [self._span(slot, steps) for slot in decoding])

    def _with_drafts(self, plain: Work, drafting: Drafting, all_read: bool) -> Work | None:
        """Only the device knows where rounds end, so anything else that follows them waits.

        Rounds that look for a match wait for plain steps too, since the host hands them the text.
        """
        slots, shape, unread = [span.slot for span in plain.singles], None, None if all_read else self._last
        outlooks = [slot.outlook for slot in slots]
        if not plain.chunks and all(slot.request.may_run and not slot.request.constraint for slot in slots):
            shape = drafting.shape_for(outlooks)
        if unread is not None and unread.shape.drafts:
            if shape is None or [span.slot for span in unread.singles] != slots or not drafting.goes_on(outlooks):
                return None
        elif unread is not None and shape is not None and drafting.by_match:
            return None
        if shape is None:
            return plain
        spans = [self._span(slot, shape.steps * (shape.drafts + 1)) for slot in slots]
        return Work(shape, spans, (), follows=unread is not None and unread.shape.drafts > 0)

    def _a_prompt_is_stuck(self) -> bool:
        """Windowed pages are taken as a prompt goes along. Each that has read its last chunk takes its next one now."""
        idle = (slot for slot in self.running if slot.confirmed == slot.launched < len(slot.prefix))
        return any(self._span(slot, 1).stop == slot.launched for slot in idle)

    def _chunks(self, slots: Sequence[Slot], room: int) -> list[Span]:
        chunks: list[Span] = []
        for slot in slots:
            span = self._span(slot, min(room, len(slot.prefix) - slot.launched))
            if span.stop > span.start:
                chunks.append(span)
            if not (room := room - round_up(span.stop - span.start, STRIP)):
                break
        return chunks

    def _span(self, slot: Slot, count: int) -> Span:
        """A slot's next `count` tokens, or as many as every pool has pages for."""
        stop = min(slot.launched + count, slot.request.max_cached_length)
        for pool, holding in zip(self.pools, slot.holdings, strict=True):
            if stop >= len(holding.pages) * PAGE_SIZE:
                stop = pool.grow(holding, stop)
        return Span(slot, slot.launched, stop)

    def _release(self, slot: Slot) -> None:
        for pool, holding in zip(self.pools, slot.holdings, strict=True):
            pool.release(holding)
        self.running.remove(slot)
        self._free_rows.append(slot.row)


def _marks(slot: Slot, count: int, shared: int) -> set[int]:
    """Near the end of its prompt, and where it parts from an earlier one, unless the `count` that it reuses is near."""
    ends = {(len(tokens) - 1 - _UNSURE_TOKENS) // PAGE_SIZE for tokens in (slot.request.prompt_token_ids, slot.prefix)}
    parting = [shared] if count + pages_for(_UNSURE_TOKENS) + 1 < shared < max(ends) else []
    return {mark for mark in (*ends, *parting) if mark > count}


def _may_grow(slot: Slot) -> bool:
    return any(len(holding.pages) * PAGE_SIZE < slot.request.max_cached_length for holding in slot.holdings)
