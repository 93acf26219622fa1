"""Turns the scheduler's work into arrays, and launches it without waiting for the device."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float32, Int32

from qjax.engine import buckets, hosts
from qjax.engine.capacity import Capacity
from qjax.engine.programs import Programs
from qjax.engine.request import Request, ScoringRequest
from qjax.engine.sampler import Sampler, compile_stages, read_logprobs
from qjax.engine.sampling import Logprobs
from qjax.engine.scheduler import Row, Slot, Work
from qjax.model import Decoder


class Launch:
    """A step that the device may still be working on. Its small results travel to the host as soon as they exist."""

    def __init__(
        self, work: Work, places: Sequence[int], tokens: Int32[Array, "*steps B"] | None, logprobs: Logprobs | None
    ) -> None:
        self.work = work
        self._places = places
        self._tokens = tokens
        self._logprobs = logprobs
        for array in (tokens, *(logprobs or ())):
            if array is not None:
                array.copy_to_host_async()

    def tokens(self) -> Iterator[tuple[Row, int, dict[int, float] | None]]:
        """Waits for the step, and yields each row with its token and, if it asked, its log-probabilities."""
        assert self._tokens is not None
        is_run = self._tokens.ndim == 2
        arrays = self._tokens, *(self._logprobs or ())
        tokens, *report = (array.tolist() if is_run else [array.tolist()] for array in arrays)
        for whole, place in zip(self.work.rows, self._places, strict=True):
            slot, start, stop = whole
            # A run is told as if its steps had come one by one.
            for step, row in enumerate([Row(slot, at, at + 1) for at in range(start, stop)] if is_run else [whole]):
                token, logprobs = tokens[step][place], None
                if (num_top := slot.request.sampling.logprobs) is not None and row.gives_token:
                    chosen, top_ids, top = (field[step][place] for field in report)
                    logprobs = dict(zip(top_ids[:num_top], top[:num_top], strict=True))
                    logprobs.setdefault(token, chosen)
                yield row, token, logprobs

    def scores(self) -> list[np.ndarray]:
        """Waits for a scoring step, and gives the fields of `Logprobs` without their padding."""
        assert self._logprobs is not None
        (row,) = self.work.rows
        return [np.asarray(array)[row.start - row.stop :] for array in self._logprobs]


@dataclasses.dataclass
class _Batch:
    """The inputs of the next decode step. Each step makes them for the one after, so little is uploaded between.

    Attributes:
        places: The row of each slot that has not ended.
        table_size: The table's width, and how many pages its rows held when it was uploaded.
    """

    places: dict[Slot, int]
    sampler: Sampler
    logits: Float32[Array, "B V"]
    tokens: Int32[Array, " B"]
    lengths: Int32[Array, " B"]
    max_lengths: Int32[Array, " B"]
    page_table: Int32[Array, "B W"] | None = None
    table_size: tuple[int, int] | None = None


class Runner:
    """Only the first `num_tokens` ids are ever chosen."""

    def __init__(
        self, model: Decoder, capacity: Capacity, num_tokens: int, *, eager: bool, progress: bool | None
    ) -> None:
        self.programs = Programs(model, capacity, num_tokens, eager=eager, progress=progress)
        self._capacity = capacity
        self._num_tokens = num_tokens
        self._placement = model.placement
        self._batch: _Batch | None = None
        self._sampled_sizes: set[int] = set()

    @property
    def model(self) -> Decoder:
        return self.programs.model

    def forget_batch(self) -> None:
        self._batch = None

    def can_run_ahead(self, work: Work) -> bool:
        """Whether `work` can be launched before the tokens of the last step have reached the host."""
        if work.shape.kind != "decode":
            return True
        return self._continues_batch(work) and all(row.slot.request.constraint is None for row in work.rows)

    def launch(self, work: Work) -> Launch:
        if work.shape.kind == "decode":
            return self._decode(work)
        return self._score(work) if work.shape.kind == "score" else self._prefill(work)

    def warmup(self) -> None:
        capacity = self._capacity
        shapes = buckets.all_shapes(
            capacity.max_num_seqs, capacity.chunk_size, capacity.max_model_len, capacity.run_length
        )
        self.programs.warmup(shapes)
        for shape in shapes:
            if shape.kind != "score":
                self._compile_sampling(shape.rows)
        for length in sorted({shape.length for shape in shapes if shape.kind == "score"}):
            logits = self.programs.new_logits(length)
            for top_k in (0, 1):
                self._read_scores(logits, np.zeros(length, np.int32), top_k)

    def _prefill(self, work: Work) -> Launch:
        shape, rows = work
        inputs = [
            _padded([slot.prefix[start:stop] for slot, start, stop in rows], shape.rows, shape.length),
            _column([row.stop - row.start for row in rows], shape.rows),
            _padded([row.slot.pages for row in rows], shape.rows, shape.width),
        ]
        if shape.kind == "continue":
            inputs.append(_column([row.start for row in rows], shape.rows))
        logits, tokens = self.programs.run(shape, *self._put(inputs))
        # The greedy token of a chunk that is not the last only tells whether its logits are finite.
        sampler = self._sampler([row.slot.request if row.gives_token else None for row in rows], shape.rows)
        return Launch(work, range(len(rows)), *sampler(logits, tokens))

    def _score(self, work: Work) -> Launch:
        shape, ((slot, start, stop),) = work
        assert isinstance(slot.request, ScoringRequest)
        padding = [0] * (shape.length - (stop - start))
        token_ids = np.array(padding + slot.request.prompt_token_ids[start : stop + 1], np.int32)
        inputs = token_ids[None, :-1], _column([stop], 1), _padded([slot.pages], 1, shape.width)
        (logits,) = self.programs.run(shape, *self._put(inputs))
        return Launch(work, [0], None, self._read_scores(logits, token_ids[1:], slot.request.top_k))

    def _read_scores(self, logits: Float32[Array, "T V"], targets: Int32[np.ndarray, " T"], top_k: int) -> Logprobs:
        with self.programs.compiling_once(f"log-probabilities, {len(targets)} tokens{', top' if top_k else ''}"):
            return read_logprobs(logits, self._put(targets), top_k or None)

    def _decode(self, work: Work) -> Launch:
        shape, rows = work
        batch = self._batch = self._continued(work) if self._continues_batch(work) else self._assembled(work)
        table_size = shape.width, sum(len(row.slot.pages) for row in rows)
        if batch.page_table is None or table_size != batch.table_size:
            table = np.zeros((shape.rows, shape.width), np.int32)
            for slot, place in batch.places.items():
                table[place, : len(slot.pages)] = slot.pages
            batch.page_table, batch.table_size = self._put(table), table_size
        inputs = batch.tokens, batch.lengths, batch.max_lengths, batch.page_table
        places = [batch.places[row.slot] for row in rows]
        if shape.length > 1:
            settings = batch.sampler.for_a_run(shape.length, spare=batch.logits)
            chosen, report, batch.tokens, batch.lengths, steps = self.programs.run(shape, *settings, *inputs)
            return Launch(work, places, chosen, batch.sampler.ran(chosen, report, steps))
        batch.logits, tokens, batch.lengths = self.programs.run(shape, batch.logits, *inputs)
        batch.tokens, logprobs = batch.sampler(batch.logits, tokens)
        return Launch(work, places, batch.tokens, logprobs)

    def _continues_batch(self, work: Work) -> bool:
        batch = self._batch
        return (
            batch is not None
            and batch.tokens.shape == (work.shape.rows,)
            and all(row.slot in batch.places for row in work.rows)
        )

    def _continued(self, work: Work) -> _Batch:
        """The batch on the device. Rows that have ended become padding, since their pages are no longer theirs."""
        batch = self._batch
        assert batch is not None
        if len(work.rows) == len(batch.places):
            return batch
        places = {row.slot: batch.places[row.slot] for row in work.rows}
        lengths = np.zeros(work.shape.rows, np.int32)
        lengths[list(places.values())] = [row.start + 1 for row in work.rows]
        return dataclasses.replace(batch, places=places, lengths=self._put(lengths), page_table=None)

    def _assembled(self, work: Work) -> _Batch:
        """A new batch. Every token launched for its requests must have arrived."""
        self._batch = None  # Its penalty tables may be large.
        size, requests = work.shape.rows, [row.slot.request for row in work.rows]
        columns = [
            [request.token_ids[-1] for request in requests],
            [row.start + 1 for row in work.rows],
            [request.max_cached_length for request in requests],
        ]
        places = {row.slot: place for place, row in enumerate(work.rows)}
        inputs = self._put([_column(each, size) for each in columns])
        return _Batch(places, self._sampler(requests, size), self.programs.new_logits(size), *inputs)

    def _sampler(self, requests: Sequence[Request | None], size: int) -> Sampler:
        self._compile_sampling(size)
        return Sampler(requests, (size, self.model.config.vocab_size), self._num_tokens, self._placement)

    def _compile_sampling(self, size: int) -> None:
        if size not in self._sampled_sizes:  # not for the whole process: JAX compiles anew under other settings
            with self.programs.compiling_once(f"sampling, batch {size}"):
                run_length = buckets.run_steps(size, self._capacity.run_length)
                compile_stages((size, self.model.config.vocab_size), run_length, self._num_tokens, self._placement)
            self._sampled_sizes.add(size)

    def _put(self, arrays: Any) -> Any:
        return hosts.put(arrays, self._placement)


def _padded(rows: Sequence[Sequence[int]], height: int, width: int) -> Int32[np.ndarray, "height width"]:
    """`rows`, each cut or padded with zeros to `width`, above rows of zeros."""
    array = np.zeros((height, width), np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row[:width]
    return array


def _column(values: Sequence[int], height: int) -> Int32[np.ndarray, " height"]:
    return _padded([values], 1, height)[0]
