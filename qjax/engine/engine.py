"""The loop that joins the scheduler to the runner, and keeps the host a step ahead of the device."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from qjax.engine.capacity import Capacity
from qjax.engine.outputs import Completion, Piece
from qjax.engine.request import Request
from qjax.engine.runner import Launch, Runner
from qjax.engine.sampling import NOT_FINITE
from qjax.engine.scheduler import Scheduler
from qjax.model import Decoder


class Engine:
    """Serves all callers from one batch. Whoever waits for a token drives the loop, so there is no thread."""

    def __init__(self, model: Decoder, capacity: Capacity, num_tokens: int, *, eager: bool = False) -> None:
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

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        with self._serving(requests):
            for request in requests:
                self._run_until(request, request.max_tokens)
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
            with self._lock:
                for request in requests:
                    self.scheduler.add(request)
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
                if request.failure is not None:
                    raise RuntimeError(f"This generation cannot go on, because {request.failure}.")
                try:
                    self._step()
                except BaseException as error:
                    self._abort(f"a step that it shared with another call raised {error!r}")
                    raise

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
                raise _not_finite_error(self.runner.model)
            request.append(token_id, logprobs)
        self.scheduler.release_done()

    def _launch(self) -> Launch | None:
        runner = self.runner
        if request := self.scheduler.admit():
            return runner.prefill(request)
        if not (requests := self.scheduler.decoding()):
            return None
        if not runner.can_continue(requests):
            if self._in_flight is not None:
                return None  # A new batch starts from the tokens that are still on their way.
            runner.assemble(requests)
        return runner.decode(requests)

    def _abort(self, reason: str) -> None:
        """Starts afresh, since a step that is cut short can leave any of the state half changed."""
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            request.failure = reason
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
