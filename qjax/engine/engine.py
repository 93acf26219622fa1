"""The loop that joins the scheduler to the runner, and keeps the host a step ahead of the device."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp

from qjax.engine.capacity import Capacity
from qjax.engine.outputs import Completion, Piece
from qjax.engine.request import Request
from qjax.engine.runner import Launch, Runner
from qjax.engine.sampling import NOT_FINITE
from qjax.engine.scheduler import Scheduler
from qjax.model import Decoder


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


class Engine:
    """Serves all callers from one batch. Whoever waits for a token drives the loop, so there is no thread."""

    def __init__(
        self, model: Decoder, capacity: Capacity, num_tokens: int, *, eager: bool = False, progress: bool | None = False
    ) -> None:
        """`progress` says whether compiles are shown, as in `qjax.progress`."""
        self._progress = progress
        self._prompt_tokens = self._generated_tokens = 0
        self.capacity = capacity
        self.scheduler = Scheduler(capacity.num_pages, capacity.max_num_seqs)
        self._open_runner: Runner | None = Runner(model, capacity, num_tokens, eager=eager)
        self._in_flight: Launch | None = None
        self._lock = threading.Lock()

    @property
    def runner(self) -> Runner:
        if self._open_runner is None:
            raise RuntimeError("This LLM is closed. Load it again with qjax.load.")
        return self._open_runner

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to do, if only to take back a cancelled request's pages."""
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def add(self, requests: Sequence[Request]) -> None:
        """Queues requests, from any thread. Each ends with a `finish_reason` or a `failure`, unless cancelled."""
        with self._lock:
            for request in requests:
                self.scheduler.add(request)

    def step(self) -> None:
        """Launches one step and reads the one before, from any thread.

        If the step as a whole raises, the requests that were running get a `failure`, and the engine stays usable.
        """
        with self._lock:
            if not self.has_work:
                return
            try:
                self._step()
            except BaseException as error:
                self._abort(f"a step that it shared with another call raised {error!r}")
                raise

    def stats(self) -> Stats:
        """Never waits for a step."""
        return Stats(
            running=len(self.scheduler.running),
            waiting=sum(not request.done for request in list(self.scheduler.waiting)),
            total_pages=self.capacity.num_pages,
            free_pages=len(self.scheduler.free_pages),
            preemptions=0,
            prompt_tokens_computed=self._prompt_tokens,
            prompt_tokens_reused=0,
            generated_tokens=self._generated_tokens,
        )

    def warmup(self) -> None:
        """Compiles every shape of step, so that no later request waits for a compile."""
        with self._lock:
            self.runner.warmup()

    def complete(
        self, requests: Sequence[Request], on_finished: Callable[[Request], object] | None = None
    ) -> list[Completion]:
        """Runs `requests` to their ends, or raises the first failure. `on_finished` is called once for each."""
        with self._serving(requests):
            for request in requests:
                self._run_until(request, request.max_tokens)
                if on_finished is not None:
                    on_finished(request)
        return [request.completion() for request in requests]

    def stream(self, request: Request) -> Iterator[Piece]:
        with self._serving([request]):
            for index in range(request.max_tokens):
                self._run_until(request, index + 1)
                with self._lock:
                    piece = request.piece(index)
                yield piece
                if piece.finish_reason is not None:
                    return

    def use_model(self, model: Decoder) -> None:
        old, new = self.runner.model, model
        if (new.config.vocab_size, new.page_bytes, new.mesh) != (old.config.vocab_size, old.page_bytes, old.mesh) or (
            new.config.max_position_embeddings < self.capacity.max_model_len
        ):
            raise ValueError(
                "The new model must have the old one's vocabulary, context, devices and bytes for each page of the KV "
                "cache. "
                "Use qjax.load for a model of another shape."
            )
        with self._lock:
            self._abort("llm.model was replaced")
            self.runner.use_model(model)

    def close(self) -> None:
        with self._lock:
            self._abort("the LLM was closed")
            self._open_runner = None

    @contextlib.contextmanager
    def _serving(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            self.add(requests)
            yield
        finally:
            # The garbage collector may close an abandoned stream in the middle of a step, so this takes no lock.
            for request in requests:
                request.cancelled = True

    def _run_until(self, request: Request, num_tokens: int) -> None:
        """Steps until `request` has finished or has that many tokens."""
        while True:
            with self._lock:
                if request.finish_reason is not None or len(request.token_ids) >= num_tokens:
                    return
                request.raise_if_stopped()
            self.step()

    def _step(self) -> None:
        """Launches a step, and only then reads the one before it."""
        self.scheduler.release_done()
        previous, self._in_flight = self._in_flight, self._launch()
        if previous is None:
            return
        for request, token_id, logprobs in previous.results():
            # A request that ended a step ago was launched once more before the host knew.
            if request.done:
                continue
            if token_id == NOT_FINITE:
                request.fail(str(_not_finite_error(self.runner.model)), ValueError)
                continue
            try:
                if request.constraint is not None:
                    request.constraint.advance(token_id)
                request.append(token_id, logprobs)
                self._generated_tokens += 1
            except Exception as error:
                request.fail(f"This completion could not take token {token_id}: {error!r}")
        self.scheduler.release_done()

    def _launch(self) -> Launch | None:
        runner = self.runner
        if request := self.scheduler.admit():
            self._prompt_tokens += len(request.prompt_token_ids)
            return runner.prefill(request)
        if not (requests := self.scheduler.decoding()):
            return None
        if self._in_flight is not None and any(request.constraint is not None for request in requests):
            return None
        if not runner.can_continue(requests):
            if self._in_flight is not None:
                return None  # A new batch starts from the tokens that are still on their way.
            runner.assemble(requests)
        return runner.decode(requests)

    def _abort(self, reason: str) -> None:
        """Starts afresh, since a step that is cut short can leave any of the state half changed."""
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            request.fail(f"This generation cannot go on, because {reason}.")
        self.scheduler = Scheduler(self.capacity.num_pages, self.capacity.max_num_seqs)
        self._in_flight = None
        if self._open_runner is not None:
            self._open_runner.reset()


def _not_finite_error(model: Decoder) -> ValueError:
    if model.dtype == jnp.float16:
        return ValueError(
            "The logits are not finite: the model's activations overflow float16. Load it with dtype='bfloat16'."
        )
    return ValueError("The logits are not finite. Look for NaN or infinity in the model's weights and scales.")
