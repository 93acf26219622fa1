"""Owns the weights, the cache and the running batch on the device, and launches steps without waiting for them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Array, Int32, PyTree

from pallas_kernels.kv_pages import PAGE_SIZE
from qjax.engine import buckets
from qjax.engine.capacity import Capacity
from qjax.engine.request import Request
from qjax.engine.sampler import Sampler, compile_stages
from qjax.engine.sampling import Logprobs
from qjax.engine.steps import make_steps
from qjax.model import Decoder


class Launch:
    """A step that the device may still be working on. Its small results travel to the host as soon as they exist."""

    def __init__(self, rows: Mapping[Request, int], tokens: Int32[Array, " B"], logprobs: Logprobs | None) -> None:
        self._rows = rows
        self._tokens = tokens
        self._logprobs = logprobs
        for array in (tokens, *(logprobs or ())):
            array.copy_to_host_async()

    def results(self) -> Iterator[tuple[Request, int, dict[int, float] | None]]:
        """Waits for the step, and yields each request with its token and, if it asked, its log-probabilities."""
        tokens = self._tokens.tolist()
        chosen, top_ids, top = [array.tolist() for array in self._logprobs] if self._logprobs else ([], [], [])
        for request, row in self._rows.items():
            logprobs = None
            if (num_top := request.sampling.logprobs) is not None:
                logprobs = dict(zip(top_ids[row][:num_top], top[row][:num_top], strict=True))
                logprobs.setdefault(tokens[row], chosen[row])
            yield request, tokens[row], logprobs


@dataclasses.dataclass
class _Batch:
    """The inputs of the next decode step. Each step makes them for the one after, so nothing is uploaded between."""

    rows: dict[Request, int]
    tokens: Int32[Array, " B"]
    lengths: Int32[Array, " B"]
    max_lengths: Int32[Array, " B"]
    page_table: Int32[Array, "B W"]
    sampler: Sampler


class Runner:
    """Runs a model for requests that own their pages. Only the first `num_tokens` ids are ever chosen."""

    def __init__(self, model: Decoder, capacity: Capacity, num_tokens: int, *, eager: bool) -> None:
        self._capacity = capacity
        self._num_tokens = num_tokens
        self._eager = eager
        self._device = model.placement
        self._structure: object = jax.tree.structure(None)
        self._cache: PyTree = None
        self._batch: _Batch | None = None
        self._sampled_shapes: set[tuple[int, int]] = set()
        self.use_model(model)

    def use_model(self, model: Decoder) -> None:
        weights, structure = jax.tree.flatten(model)
        # Every input is committed to the device: a mix would compile once more when outputs come back as inputs.
        self._weights = _committed(weights)
        if structure != self._structure:
            self._steps = make_steps(structure, self._num_tokens, eager=self._eager)
            self._structure = structure
        self.model = model
        self.reset()

    def reset(self) -> None:
        """Forgets the cache, which a failed step may have consumed or filled with NaN. The next prompt makes one."""
        self._cache = self._batch = None

    def prefill(self, request: Request) -> Launch:
        if self._cache is None:
            self._cache = self._new_cache()
        prompt = request.prompt_token_ids
        context = self.model.config.max_position_embeddings
        length = buckets.prompt_length(len(prompt), self._capacity.max_model_len, context)
        inputs = (
            _padded([prompt], 1, length),
            np.array([len(prompt)], np.int32),
            _padded([request.pages], 1, buckets.pages_for(length)),
        )
        self._cache, logits, tokens = self._steps.prefill(
            self._weights, self._cache, *jax.device_put(inputs, self._device)
        )
        request.launched += 1
        return Launch({request: 0}, *self._sampler([request], 1)(logits, tokens))

    def can_continue(self, requests: Sequence[Request]) -> bool:
        """Whether the batch on the device can make the next token of all `requests`.

        It may also hold rows that have ended. They write only to the pages they had, and any request that is given
        those pages is new to the batch, so they are gone before it decodes.
        """
        if (batch := self._batch) is None:
            return False
        size, width = batch.page_table.shape
        return size == buckets.batch_size(len(requests), self._capacity.max_num_seqs, size) and all(
            request in batch.rows and request.launched_length <= width * PAGE_SIZE for request in requests
        )

    def assemble(self, requests: Sequence[Request]) -> None:
        """Uploads a new batch. Every token launched for `requests` must have arrived."""
        previous = self._batch
        ongoing = previous is not None and any(request in previous.rows for request in requests)
        current_size = len(previous.tokens) if previous and ongoing else 0
        size = buckets.batch_size(len(requests), self._capacity.max_num_seqs, current_size)
        lengths = [request.launched_length for request in requests]
        width = buckets.table_width(max(lengths), self._capacity.max_model_len)
        columns = [
            [request.token_ids[-1] for request in requests],
            lengths,
            [min(request.max_cached_length, width * PAGE_SIZE) for request in requests],
        ]
        inputs = (*_padded(columns, len(columns), size), _padded([request.pages for request in requests], size, width))
        tokens, device_lengths, max_lengths, page_table = jax.device_put(inputs, self._device)
        rows = {request: row for row, request in enumerate(requests)}
        self._batch = _Batch(rows, tokens, device_lengths, max_lengths, page_table, self._sampler(requests, size))

    def decode(self, requests: Sequence[Request]) -> Launch:
        """Launches the next step of the assembled batch, of which `requests` are still wanted."""
        batch = self._batch
        assert batch is not None
        self._cache, logits, tokens, batch.lengths = self._steps.decode(
            self._weights, self._cache, batch.tokens, batch.lengths, batch.max_lengths, batch.page_table
        )
        batch.tokens, logprobs = batch.sampler(logits, tokens)
        for request in requests:
            request.launched += 1
        return Launch({request: batch.rows[request] for request in requests}, batch.tokens, logprobs)

    def warmup(self) -> None:
        """Runs each shape of step on rows of padding, which write nothing."""
        if self._cache is None:
            self._cache = self._new_cache()
        longest, most = self._capacity.max_model_len, self._capacity.max_num_seqs
        context = self.model.config.max_position_embeddings
        for length in {buckets.prompt_length(n, longest, context) for n in range(1, longest)}:
            inputs = _padded([], 1, length), np.zeros(1, np.int32), _padded([], 1, buckets.pages_for(length))
            self._cache, *_ = self._steps.prefill(self._weights, self._cache, *jax.device_put(inputs, self._device))
        for size in {buckets.batch_size(n + 1, most) for n in range(most)}:
            self._sampler([Request(prompt_token_ids=[0], max_tokens=1)], size)
            for width in {buckets.table_width(n, longest) for n in range(1, longest)}:
                arrays = jax.device_put((*_padded([], 3, size), _padded([], size, width)), self._device)
                self._cache, *_ = self._steps.decode(self._weights, self._cache, *arrays)

    def _new_cache(self) -> PyTree:
        with jax.default_device(self.model.device):
            return _committed(self.model.init_cache(self._capacity.num_pages))

    def _sampler(self, requests: Sequence[Request], size: int) -> Sampler:
        shape = (size, self.model.config.vocab_size)
        if shape not in self._sampled_shapes:  # not for the whole process: JAX compiles anew under other settings
            compile_stages(shape, self._num_tokens, self._device)
            self._sampled_shapes.add(shape)
        return Sampler(requests, shape, self._num_tokens, self._device)


def _committed(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: jax.device_put(array, array.sharding), arrays)


def _padded(rows: Sequence[Sequence[int]], height: int, width: int) -> Int32[np.ndarray, "height width"]:
    """`rows`, each cut or padded with zeros to `width`, above rows of zeros."""
    array = np.zeros((height, width), np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row[:width]
    return array
