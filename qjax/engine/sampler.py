"""Keeps a batch's sampling state on the device, and runs only the stages that its requests need.

A single step already yields the greedy token, and everything else is a small program of its own, chosen here on the
host. A run of steps takes its settings from here, and samples by itself.
"""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from qjax.engine import buckets, hosts, sampling
from qjax.engine.hosts import Placement
from qjax.engine.request import Request
from qjax.engine.run_sampling import Draws
from qjax.sampling.options import USUAL_TOP_LOGPROBS, Sampling

_ENTRIES_PER_UPLOAD = 8192
_PLAIN_GREEDY = Request(prompt_token_ids=[], max_tokens=1)

_penalize = jax.jit(sampling.penalize)
_count = jax.jit(sampling.count, donate_argnames="counts")
_restrict = jax.jit(sampling.restrict)
_truncate = jax.jit(sampling.truncate, static_argnames="num_tokens")
_logprobs = jax.jit(sampling.logprobs, static_argnames="num_top")


@functools.partial(jax.jit, static_argnames="num_tokens")
def _draw(
    logits: Float32[Array, "B V"],
    greedy_tokens: Int32[Array, " B"],
    temperature: Float32[Array, " B"],
    keys: UInt32[Array, "B 2"],
    steps: Int32[Array, " B"],
    num_tokens: int,
) -> tuple[Int32[Array, " B"], Int32[Array, " B"]]:
    tokens = sampling.draw(logits, temperature, keys, steps, num_tokens)
    return sampling.unless_failed(tokens, greedy_tokens), steps + 1


@functools.partial(jax.jit, donate_argnames="table")
def _set_entries(
    table: Float32[Array, "B V"],
    row_ids: Int32[Array, " N"],
    token_ids: Int32[Array, " N"],
    values: Float32[Array, " N"],
) -> Float32[Array, "B V"]:
    return table.at[row_ids, token_ids].set(values, mode="drop")


class Sampler:
    """Chooses the tokens of the first rows of logits of the given `shape`, step after step. None is a greedy row."""

    def __init__(
        self, rows: Sequence[Request | None], shape: tuple[int, int], num_tokens: int, device: Placement
    ) -> None:
        requests = [request or _PLAIN_GREEDY for request in rows]
        self._shape = shape
        self._num_tokens = num_tokens
        self._device = device
        settings = [request.sampling for request in requests]
        self._adjusts = any(row.adjusts for row in settings)
        self._truncates = any(row.truncates for row in settings)
        self._constrained = {row: request for row, request in enumerate(requests) if request.constraint is not None}
        self._draws = self._adjusts or bool(self._constrained) or any(row.temperature > 0 for row in settings)
        self._num_top = max((row.logprobs for row in settings if row.logprobs is not None), default=None)
        self._report: sampling.Logprobs | None = None

        if self._adjusts:
            self._counts = self._table([_token_counts(request) for request in requests], sampling.UNSEEN)
            self._penalties = sampling.Penalties(
                repetition=self._rows([row.repetition_penalty for row in settings], np.float32),
                presence=self._rows([row.presence_penalty for row in settings], np.float32),
                frequency=self._rows([row.frequency_penalty for row in settings], np.float32),
                bias=self._table([row.logit_bias for row in settings], 0.0),
            )
        if self._truncates:
            self._filters = sampling.Filters(
                top_k=self._rows([row.top_k for row in settings], np.int32),
                top_p=self._rows([row.top_p for row in settings], np.float32),
                min_p=self._rows([row.min_p for row in settings], np.float32),
            )
        if self._draws:
            self._temperature = self._rows([row.temperature for row in settings], np.float32)
            self._keys = self._rows([request.key for request in requests], np.uint32)
            self._steps = self._rows([len(request.token_ids) for request in requests], np.int32)

    def __call__(
        self, logits: Float32[Array, "B V"], greedy_tokens: Int32[Array, " B"]
    ) -> tuple[Int32[Array, " B"], sampling.Logprobs | None]:
        tokens, scores = greedy_tokens, logits
        if self._adjusts:
            scores = _penalize(scores, self._penalties, self._counts)
        if self._constrained:
            scores = _restrict(scores, self._allowed())
        if self._truncates:
            scores = _truncate(scores, self._temperature, self._filters, self._num_tokens)
        if self._draws:
            tokens, self._steps = _draw(scores, tokens, self._temperature, self._keys, self._steps, self._num_tokens)
        if self._adjusts:
            self._counts = _count(self._counts, tokens)
        return tokens, None if self._num_top is None else read_logprobs(logits, tokens, self._num_top)

    def for_a_run(self, length: int, spare: Float32[Array, "B V"]) -> tuple[Draws, sampling.Logprobs]:
        """A run's settings and report. Every request must be one that `samples_alone`. Tell `ran` what comes back."""
        settings, yes = greedy_draws(spare, self._device), _flag(True, self._device)
        if self._adjusts:
            settings = settings._replace(adjusts=yes, penalties=self._penalties, counts=self._counts)
        if self._truncates:
            settings = settings._replace(truncates=yes, filters=self._filters)
        if self._draws:
            settings = settings._replace(draws=yes, temperature=self._temperature, keys=self._keys, steps=self._steps)
        if self._num_top is not None:
            settings = settings._replace(reports=yes)
        return settings, self._report or blank_report(length, self._shape, self._device)

    def ran(
        self, chosen: Int32[Array, "steps B"], report: sampling.Logprobs, steps: Int32[Array, " B"]
    ) -> sampling.Logprobs | None:
        """Gives the report away if a row asked for it. If not, the next run takes it again."""
        self._steps = steps
        if self._adjusts:
            self._counts = _count(self._counts, chosen)
        if self._num_top is not None:
            return report
        self._report = report
        return None

    def _allowed(self) -> UInt32[Array, "B words"]:
        allowed = _everything_allowed(self._shape)
        for row, request in self._constrained.items():
            if request.constraint is None or request.done:
                continue
            try:
                allowed[row] = _checked_mask(request.constraint.allowed(), allowed.shape[1], self._num_tokens)
            except Exception as error:
                request.fail(f"The constraint on this completion failed: {error!r}")
        return hosts.put(allowed, self._device)

    def _rows(self, values: Sequence[Any], dtype: type[np.generic]) -> Array:
        """Padding rows repeat the last request's value."""
        padding = [values[-1]] * (self._shape[0] - len(values))
        return hosts.put(np.array([*values, *padding], dtype), self._device)

    def _table(self, rows: Sequence[Mapping[int, float]], fill: float) -> Float32[Array, "B V"]:
        """A dense table from its few entries, which travel in parts of one size so that their number is no shape."""
        row_ids = np.repeat(np.arange(len(rows), dtype=np.int32), [len(row) for row in rows])
        token_ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        values = np.fromiter(itertools.chain.from_iterable(row.values() for row in rows), np.float32)
        # Padding entries name a row past the last, and are dropped.
        padding = (0, -len(values) % _ENTRIES_PER_UPLOAD)
        columns = [np.pad(column, padding, constant_values=self._shape[0]) for column in (row_ids, token_ids, values)]
        table = jnp.full(self._shape, fill, jnp.float32, device=self._device)
        for part in zip(*(column.reshape(-1, _ENTRIES_PER_UPLOAD) for column in columns), strict=True):
            table = _set_entries(table, *part)
        return table


def greedy_draws(spare: Float32[Array, "B V"], device: Placement) -> Draws:
    """Settings with no stage on. Their tables are never read, so any `spare` array of that shape does for both."""
    no, (keys, integers, floats) = _flag(False, device), _zeros(len(spare), device)
    penalties, filters = sampling.Penalties(floats, floats, floats, spare), sampling.Filters(integers, floats, floats)
    return Draws(no, no, no, no, penalties, spare, filters, floats, keys, integers)


def blank_report(length: int, shape: tuple[int, ...], device: Placement) -> sampling.Logprobs:
    """Room for the log-probabilities of a run whose steps have logits of this `shape`."""
    top = length, shape[0], min(USUAL_TOP_LOGPROBS, shape[1])
    arrays = np.zeros(top[:2], np.float32), np.zeros(top, np.int32), np.zeros(top, np.float32)
    return sampling.Logprobs(*hosts.put(arrays, device))


def read_logprobs(logits: Float32[Array, "B V"], tokens: Int32[Array, " B"], num_top: int | None) -> sampling.Logprobs:
    """With at least `num_top` of the likeliest tokens. None skips the search for them."""
    if num_top is not None:
        num_top = USUAL_TOP_LOGPROBS if num_top <= USUAL_TOP_LOGPROBS else buckets.power_of_two(num_top)
    return _logprobs(logits, tokens, min(num_top or 0, logits.shape[1]))


def compile_stages(shape: tuple[int, int], run_length: int, num_tokens: int, device: Placement) -> None:
    """Runs every stage once for logits of this shape, so that no later choice of settings has to wait for a compile."""
    everything = Sampling(temperature=1.0, top_k=1, logit_bias={0: 1.0}, logprobs=0)
    sampler = Sampler([Request(prompt_token_ids=[0], max_tokens=1, sampling=everything)], shape, num_tokens, device)
    logits = jnp.full(shape, 0.0, jnp.float32, device=device)
    sampler(logits, hosts.put(np.zeros(shape[0], np.int32), device))
    _restrict(logits, hosts.put(_everything_allowed(shape), device))
    if run_length > 1:
        _count(logits, hosts.put(np.zeros((run_length, shape[0]), np.int32), device))


@functools.cache
def _flag(value: bool, device: Placement) -> Bool[Array, ""]:
    return hosts.put(np.array(value), device)


@functools.cache
def _zeros(rows: int, device: Placement) -> tuple[UInt32[Array, "B 2"], Int32[Array, " B"], Float32[Array, " B"]]:
    return hosts.put((np.zeros((rows, 2), np.uint32), np.zeros(rows, np.int32), np.zeros(rows, np.float32)), device)


def _everything_allowed(shape: tuple[int, int]) -> UInt32[np.ndarray, "B words"]:
    return np.full((shape[0], -(-shape[1] // 32)), 2**32 - 1, np.uint32)


def _checked_mask(mask: UInt32[np.ndarray, " words"], num_words: int, num_tokens: int) -> UInt32[np.ndarray, " words"]:
    if mask.shape != (num_words,) or mask.dtype != np.uint32:
        raise ValueError(f"allowed() must give uint32[{num_words}], not {mask.dtype}{list(mask.shape)}")
    whole, rest = divmod(num_tokens, 32)
    if not (mask[:whole].any() or (rest and int(mask[whole]) % 2**rest)):
        raise ValueError("no token is allowed")
    return mask


def _token_counts(request: Request) -> dict[int, float]:
    if not request.sampling.adjusts:
        return {}
    return {**dict.fromkeys(request.prompt_token_ids, 0), **collections.Counter(request.token_ids)}
