"""The loop that joins the scheduler to the runner, and keeps the host a step ahead of the device."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from qjax.compiling import Urgency
from qjax.engine import hosts
from qjax.engine.launches import Launch
from qjax.engine.planning import free_beside
from qjax.engine.programs import Name, Programs, describe
from qjax.engine.request import Request, ScoringRequest
from qjax.engine.rounds import NO_DRAFT, REFUSED
from qjax.engine.runner import Runner
from qjax.engine.scheduler import Scheduler, Slot, Work
from qjax.model import Decoder
from qjax.model.banks import Room
from qjax.model.mesh import outside_any_mesh
from qjax.sampling.stages import NOT_FINITE
from qjax.text.outputs import Completion, Piece
from qjax.text.progress import notice, progress_bar

Compiles = dict[Name, concurrent.futures.Future[Any]]
Result = TypeVar("Result")

_CLOSED = "This LLM is closed. Load it again with qjax.load."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The engine's load now, and its totals since it was made.

    Attributes:
        free_pages: Those that no request holds, even if they keep a prefix for reuse.
        prompt_tokens_computed: Includes what is computed again after a preemption.
    """

    running: int
    waiting: int
    total_pages: int
    free_pages: int
    preemptions: int
    prompt_tokens_computed: int
    prompt_tokens_reused: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class Engine:
    """Serves all callers from one batch. Whoever waits for a token drives the loop: only compiles have threads."""

    def __init__(self, programs: Programs, num_tokens: int, *, progress: bool | None = False) -> None:
        """`progress` says whether compiles are shown, as in `qjax.text.progress`."""
        self.capacity = programs.capacity
        self.scheduler = Scheduler(self.capacity, programs.drafting)
        self._open_runner: Runner | None = Runner(programs, num_tokens)
        self._mesh = programs.model.mesh
        self._progress = progress
        self._in_flight: Launch | None = None
        self._generated_tokens = self._drafted_tokens = self._accepted_tokens = 0
        # An interrupt can come between any two lines. These tell what it may have left half changed.
        self._unsettled = False
        self._receiving: Request | None = None
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    @property
    def runner(self) -> Runner:
        if (runner := self._open_runner) is None:
            raise RuntimeError(_CLOSED)
        return runner

    @property
    def model(self) -> Decoder:
        return self.runner.programs.model

    @property
    def is_closed(self) -> bool:
        return self._open_runner is None

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to do, if only to take back a cancelled request's pages."""
        return self._open_runner is not None and bool(
            self.scheduler.waiting or self.scheduler.running or self._in_flight
        )

    def add(self, requests: Sequence[Request]) -> None:
        """Queues requests, without waiting for a step. Each gets a `finish_reason` or a `failure`, unless cancelled."""
        for request in requests:
            if not 0 < len(request.prompt_token_ids) <= request.max_cached_length + 1 <= self.capacity.max_model_len:
                raise ValueError(
                    f"A prompt of {len(request.prompt_token_ids)} tokens with max_tokens={request.max_tokens} cannot "
                    f"run: it must not be empty, nor go beyond max_model_len={self.capacity.max_model_len}."
                )
        self._agree_on_keys([request for request in requests if request.sampling.temperature > 0])
        self.scheduler.add(requests)
        if self._open_runner is None:  # checked last, since another thread may close it at any time
            self.scheduler.waiting.clear()
            for request in requests:
                request.fail(_CLOSED)
            raise RuntimeError(_CLOSED)

    def step(self) -> None:
        """Launches one step and reads the one before, from any thread.

        If the step as a whole raises, the requests that were running get a `failure`. After an interrupt they are
        computed again. Either way the engine stays usable.
        """
        with self._turn():
            compiles = self._guarded(self._step) if self.has_work else {}
        for name, compiling in compiles.items():  # without the lock, and with nothing for an interrupt to spoil
            with notice(f"compiling {describe(name)}", self._progress):
                concurrent.futures.wait([compiling])

    def stats(self) -> Stats:
        """Never waits for a step."""
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=sum(not request.done for request in scheduler.waiting.copy()),
            total_pages=self.capacity.num_pages,
            free_pages=sum(pool.num_free for pool in scheduler.pools),
            preemptions=scheduler.preemptions,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            prompt_tokens_reused=scheduler.prompt_tokens_reused,
            generated_tokens=self._generated_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def warmup(self) -> None:
        """Compiles every program and runs it on padding, so that no later request waits for either."""
        compiles = self.runner.programs.request(self.runner.programs.names, Urgency.SOON)
        with progress_bar("Compiling", len(compiles), self._progress if compiles else False) as advance:
            for _ in concurrent.futures.as_completed(compiles.values()):
                advance()
        with self._turn():
            self._guarded(self._run_on_padding)
            hosts.gather(self._mesh, np.zeros(1, np.int64))

    def run(self, requests: Sequence[Request], on_finished: Callable[[Request], object] | None = None) -> None:
        """Runs `requests` to their ends, or raises the first failure. `on_finished` is called once for each."""
        ended: collections.deque[Request] = collections.deque()
        unreported = set(requests)
        for request in requests:
            request.on_end, request.is_watched = ended.append, False

        def report(request: Request) -> None:
            request.raise_if_stopped()
            if on_finished is not None and request in unreported:
                unreported.remove(request)
                on_finished(request)

        with self._serving(requests):
            for request in requests:
                while not request.done:
                    self.step()
                    while ended:
                        report(ended.popleft())
                report(request)

    def complete(
        self, requests: Sequence[Request], on_finished: Callable[[Request], object] | None = None
    ) -> list[Completion]:
        """`run`, with the results in the order of `requests`."""
        self.run(requests, on_finished)
        return [request.completion() for request in requests]

    def stream(self, request: Request) -> Iterator[Piece]:
        with self._serving([request]):
            for index in range(request.max_tokens):
                while (piece := self._piece(request, index)) is None:
                    self.step()
                yield piece
                if piece.finish_reason is not None:
                    return

    @outside_any_mesh
    def use_model(self, model: Decoder) -> None:
        old, new = self.model, model
        before, after = ((each.config.vocab_size, each.pools, each.mesh, each.axes) for each in (old, new))
        if before != after or new.config.max_position_embeddings < self.capacity.max_model_len:
            raise ValueError(
                "The new model must have the old one's vocabulary, context, devices, windows and bytes for each page "
                "of the KV cache. Use qjax.load for a model of another shape."
            )
        with self._turn():
            self._fail_all("llm.model was replaced")
            self.runner.programs.use_model(model)

    def make_room(self, room: Room) -> None:
        """For requests with adapters. It may only grow, and those that are running go on."""
        with self._turn():
            self.runner.forget_adapters()
            free_beside(self.model, room)
            self.runner.programs.use_room(room)
            self.scheduler.max_adapters = room.slots

    def close(self) -> None:
        with self._turn():
            if self._open_runner is not None:
                self._open_runner.programs.close()
            self._open_runner = None
            self._fail_all("the LLM was closed")
            self.scheduler.waiting.clear()

    def _turn(self) -> threading.Lock:
        """The lock, once those who were already waiting have had it. Alone, a thread in a loop would keep it."""
        with self._next_in_line, self._lock:
            return self._lock

    @contextlib.contextmanager
    def _serving(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            self.add(requests)
            yield
        finally:
            # The garbage collector may close an abandoned stream in the middle of a step, so this takes no lock.
            for request in requests:
                request.cancelled, request.on_end = True, None

    def _piece(self, request: Request, index: int) -> Piece | None:
        with self._turn():
            if request.has_piece(index):
                return request.piece(index)
            request.raise_if_stopped()
            return None

    @outside_any_mesh
    def _agree_on_keys(self, requests: Sequence[Request]) -> None:
        """Without a seed, each process has drawn keys of its own. All take the first one's."""
        if requests and hosts.spans_processes(self._mesh):
            keys = hosts.gather(self._mesh, np.array([request.key for request in requests], np.int64).reshape(-1))[0]
            for request, (high, low) in zip(requests, keys.reshape(-1, 2).tolist(), strict=True):
                request.key = high, low

    @outside_any_mesh
    def _guarded(self, action: Callable[[], Result]) -> Result:
        if self._unsettled:  # A second interrupt cut the recovery short.
            self._restart()
        self._unsettled = True
        try:
            result = action()
        except BaseException as error:
            if isinstance(error, Exception):
                for slot in self.scheduler.running:
                    slot.request.fail(f"This generation cannot go on, because a step that it was in raised {error!r}.")
            else:
                # A notebook keeps the last traceback, whose frames would keep the weights after `close()`.
                traceback.clear_frames(error.__traceback__)
            self._restart()
            raise
        self._unsettled = False
        return result

    def _step(self) -> Compiles:
        """Gives the compiles that the next step has to wait for."""
        runner, previous, launch, compiles = self.runner, self._in_flight, None, {}
        if (work := self.scheduler.plan(all_read=previous is None)) is not None:
            queued, work, wanted = len(self.scheduler.waiting), runner.with_room(work), runner.wanted(work)
            compiles = runner.programs.request(runner.programs_for(work, wanted), Urgency.NOW)
            if hosts.spans_processes(self._mesh):  # which finish compiling at different times, and must plan alike
                compiles = {}
            if not compiles:
                launch = runner.launch(work, wanted)
                self.scheduler.launch(work)
        if previous is not None:
            self._read(previous)
            self.scheduler.release_done()
        if launch is not None:
            self._let_choose(launch, queued)
        self._in_flight = launch if self.scheduler.running else None
        return compiles if previous is None else {}

    def _let_choose(self, launch: Launch, queued: int = 0) -> None:
        """A guided run gives way once more requests wait than were `queued` when it was planned."""
        if launch.work.shape.is_guided:
            self.runner.guide(launch, self._read, gives_way=lambda: len(self.scheduler.waiting) > queued)
            for slot, _, stop in launch.work.singles:
                self.scheduler.take_back(slot, slot.launched - stop)
        elif launch.report is None:
            self.runner.choose(launch)

    def _run_on_padding(self) -> None:
        runner = self.runner
        for work in map(Work, runner.programs.shapes * 2):  # XLA builds its graphs at the second launch
            self._let_choose(launch := runner.launch(work, runner.wanted(work)))
        launch.choices()

    def _read(self, launch: Launch) -> None:
        choice, (shape, singles, chunks, _) = launch.choices(), launch.work
        tokens, place = choice.tokens.T.tolist(), 0
        for slot, start, stop in (*singles, *chunks):
            request, is_single = slot.request, place < len(singles)
            if isinstance(request, ScoringRequest):
                if not request.done:
                    self.scheduler.confirm(slot, stop)
                    request.record(start, stop, [field[0, place : place + stop - start] for field in choice[1:]])
                place += stop - start
                continue
            length = None
            steps: Iterable[int] = range(stop - start if is_single else 1)
            if shape.drafts:
                steps = self._kept_steps(slot, tokens[place], shape.drafts)
                self.scheduler.take_back(slot, stop - start - sum(token > REFUSED for token in tokens[place]))
                start = slot.confirmed
            for gained, step in enumerate(steps, 1):
                if request.done:  # One that ended a step ago was launched once more before the host knew.
                    break
                if (token_id := tokens[place][step]) == NOT_FINITE:
                    request.fail(_why_not_finite(self.model), ValueError)
                    break
                length = start + gained if is_single else stop
                if length >= len(slot.prefix):
                    self._deliver(request, token_id, _logprobs(choice, step, place, request.sampling.logprobs))
            if length is not None:
                self.scheduler.confirm(slot, length)
            place += 1

    def _kept_steps(self, slot: Slot, tokens: list[int], drafts: int) -> Iterator[int]:
        """Of rounds. Each is counted as it begins, unless the request has ended."""
        for first in range(0, len(tokens), drafts + 1):
            if slot.request.done or tokens[first] == NO_DRAFT:
                return
            own = tokens[first + 1 : first + drafts + 1]
            drafted, accepted = drafts - own.count(NO_DRAFT), sum(token > REFUSED for token in own)
            slot.outlook.record(accepted, drafts)
            slot.request.drafted_tokens += drafted
            self._drafted_tokens += drafted
            yield first
            for step in range(first + 1, first + 1 + accepted):
                if not slot.request.done:
                    slot.request.accepted_tokens += 1
                    self._accepted_tokens += 1
                    yield step

    def _deliver(self, request: Request, token_id: int, logprobs: dict[int, float] | None) -> None:
        self._receiving = request
        try:
            if request.constraint is not None:
                request.constraint.advance(token_id)
            request.append(token_id, logprobs)
            self._generated_tokens += 1
        except Exception as error:
            request.fail(f"This completion could not take token {token_id}: {error!r}")
        self._receiving = None

    def _fail_all(self, reason: str) -> None:
        self._restart()
        for request in self.scheduler.waiting.copy():
            request.fail(f"This generation cannot go on, because {reason}.")

    def _restart(self) -> None:
        self._unsettled = True
        if self._receiving is not None:
            self._receiving.fail("This generation cannot go on, because it was interrupted as it took a token.")
        self._in_flight = self._receiving = None
        self.scheduler.restart()
        if self._open_runner is not None:
            self._open_runner.forget()
        self._unsettled = False


def _logprobs(choice: Any, step: int, place: int, num_top: int | None) -> dict[int, float] | None:
    if num_top is None:
        return None
    token_id, chosen, top_ids, top = (field[step, place].tolist() for field in choice)
    logprobs = dict(zip(top_ids[:num_top], top[:num_top], strict=True))
    logprobs.setdefault(token_id, chosen)
    return logprobs


def _why_not_finite(model: Decoder) -> str:
    if model.dtype == jnp.float16:
        return "The logits are not finite: the model's activations overflow float16. Load it with dtype='bfloat16'."
    return "The logits are not finite. Look for NaN or infinity in the model's weights and scales."
