"""The serving function: a prefill and the whole decode loop as one program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float32, Int, Int32, PRNGKeyArray, UInt32

from pallas_kernels.arrays import ceil_div
from pallas_kernels.backends import default_device
from pallas_kernels.kv_pages import PAGE_SIZE
from qjax import checks
from qjax.engine import sampling
from qjax.model import Decoder
from qjax.model.decoder import Cache, known_values
from qjax.model.mesh import on_each_device
from qjax.transforms.arguments import check_batch, check_key, compiled, per_row
from qjax.transforms.stepping import own_pages

_MOST_STEPS_BETWEEN_CHECKS = 8


class Generation(NamedTuple):
    """What `generate_tokens` made. Both matrices are zero after a row's end.

    Attributes:
        logprobs: Of each chosen token, as the model gives them, before any temperature or filter.
        lengths: The tokens in each row, counting the end token.
    """

    token_ids: Int32[Array, "B max_tokens"]
    logprobs: Float32[Array, "B max_tokens"]
    lengths: Int32[Array, " B"]


jax.export.register_namedtuple_serialization(Generation, serialized_name="qjax.Generation")


class _Sampling(NamedTuple):
    """Each row's settings. Those known to be off for all rows are None, and cost nothing."""

    keys: UInt32[Array, "B 2"]
    temperature: Float32[Array, " B"] | None
    filters: sampling.Filters | None
    end_ids: Int32[Array, "B ends"]


class _Progress(NamedTuple):
    result: Generation
    step: Int32[Array, ""]
    tokens: Int32[Array, " B"]
    running: Bool[Array, " B"]
    cache: Cache


def generate_tokens(
    model: Decoder,
    token_ids: Int[ArrayLike, "B T"],
    lengths: Int[ArrayLike, " B"],
    key: PRNGKeyArray,
    *,
    max_tokens: int,
    temperature: ArrayLike = 0.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    eos_token_ids: Sequence[int] | ArrayLike = (),
) -> Generation:
    """Continues each row on the device, until all have ended. It is pure, and all but `max_tokens` may be traced.

    Args:
        token_ids: The prompts, padded on the right.
        lengths: The tokens in each prompt. A row of length 0 is padding, and gets none.
        key: Row `i` draws from `(key, i)`, whatever the other rows hold.
        max_tokens: The most tokens for a row. One also ends where the model's context does.
        temperature: 0 is greedy. This and the filters are one number, or one for each row.
        top_k: Keeps this many of the likeliest tokens. 0 is off.
        top_p: Keeps the fewest tokens that together have this probability. 1 is off.
        eos_token_ids: Tokens that end a row.

    A trace cannot raise, so a row whose logits are not finite ends with the token -1 and a log-probability of NaN.
    """
    token_ids, lengths = check_batch(model, token_ids, lengths)
    max_tokens, batch = checks.integer("max_tokens", max_tokens, minimum=1), len(token_ids)
    if token_ids.shape[1] > (context := model.config.max_position_embeddings):
        raise ValueError(f"token_ids has {token_ids.shape[1]} columns, more than this model's context of {context}")
    heat = per_row("temperature", temperature, batch, jnp.float32, lambda t: (t >= 0) & (t < np.inf), "0 or more")
    filters = sampling.Filters(
        top_k=per_row("top_k", top_k, batch, jnp.int32, lambda k: k >= 0, "an integer, 0 or more"),
        top_p=per_row("top_p", top_p, batch, jnp.float32, lambda p: (p > 0) & (p <= 1), "above 0 and at most 1"),
        min_p=jnp.zeros(batch, jnp.float32),
    )
    key = check_key(key)
    settings = _Sampling(
        keys=jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32))(np.arange(batch)),
        temperature=None if _is_always(temperature, 0) else heat,
        filters=None if _is_always(top_k, 0) and _is_always(top_p, 1) else filters,
        end_ids=_end_ids(eos_token_ids, batch, model.config.vocab_size),
    )
    return _compiled_generate(model, token_ids, lengths, settings, max_tokens=max_tokens)


def _is_always(value: Any, number: float) -> bool:
    return (known := known_values(value)) is not None and bool(np.all(known == number))


def _end_ids(ids: Any, batch: int, vocab_size: int) -> Int32[Array, "B ends"]:
    ids = sorted(ids) if isinstance(ids, set | frozenset) else ids
    count = int(np.prod(jnp.shape(jnp.asarray(ids)))) if not isinstance(ids, str | None) else 1
    if count == 0:
        return jnp.zeros((batch, 0), jnp.int32)
    expected = f"a list of token ids below {vocab_size}"
    flat = per_row("eos_token_ids", ids, count, jnp.int32, lambda ids: (ids >= 0) & (ids < vocab_size), expected)
    return jnp.broadcast_to(flat, (batch, count))


@on_each_device(cuts_batch=True)
def _generate(
    model: Decoder, token_ids: Int32[Array, "B T"], lengths: Int32[Array, " B"], settings: _Sampling, *, max_tokens: int
) -> Generation:
    (batch, width), context = token_ids.shape, model.config.max_position_embeddings
    # The last token is never fed back.
    cache = model.init_cache(batch * ceil_div(min(width + max_tokens - 1, context), PAGE_SIZE))
    page_table = own_pages(cache, batch)
    allowed = jnp.where(lengths > 0, jnp.minimum(max_tokens, context - lengths), 0)

    def record(progress: _Progress, logits: Float32[Array, "B vocab"], cache: Cache) -> _Progress:
        result, index, _, running, _ = progress
        tokens = _choose(logits, settings, index, model.num_tokens)
        failed = tokens == sampling.NOT_FINITE
        logprobs = jnp.where(failed, jnp.nan, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0])
        result = Generation(
            result.token_ids.at[:, index].set(jnp.where(running, tokens, 0)),
            result.logprobs.at[:, index].set(jnp.where(running, logprobs, 0)),
            result.lengths + running,
        )
        running &= ~failed & ~(tokens[:, None] == settings.end_ids).any(axis=1) & (index + 1 < allowed)
        return _Progress(result, index + 1, jnp.where(running, tokens, 0), running, cache)

    def advance(progress: _Progress) -> _Progress:
        cached = jnp.where(progress.running, lengths + progress.step, 0)
        return record(progress, *model.decode(progress.tokens, cached, progress.cache, page_table))

    zeros = jnp.zeros(batch, jnp.int32)
    nothing = Generation(jnp.zeros((batch, max_tokens), jnp.int32), jnp.zeros((batch, max_tokens), jnp.float32), zeros)
    start = _Progress(nothing, jnp.int32(0), zeros, allowed > 0, cache)
    first = record(start, *model.prefill(token_ids, lengths, cache, page_table))
    run = _steps_between_checks(max_tokens - 1)

    def advance_run(progress: _Progress) -> _Progress:
        return jax.lax.fori_loop(0, run, lambda _, progress: advance(progress), progress)

    return jax.lax.while_loop(lambda progress: progress.running.any(), advance_run, first).result


def _steps_between_checks(steps: int) -> int:
    """A GPU idles while the host asks whether any row is still running. Steps after a row's end change nothing."""
    if default_device().platform == "cpu" or steps == 0:
        return 1
    return ceil_div(steps, ceil_div(steps, _MOST_STEPS_BETWEEN_CHECKS))


def _choose(
    logits: Float32[Array, "B vocab"], settings: _Sampling, index: Int32[Array, ""], num_tokens: int
) -> Int32[Array, " B"]:
    greedy = sampling.greedy(logits, num_tokens)
    if settings.temperature is None:
        return greedy
    if settings.filters is not None:
        logits = sampling.truncate(logits, settings.temperature, settings.filters, num_tokens)
    drawn = sampling.draw(logits, settings.temperature, settings.keys, jnp.full(len(logits), index), num_tokens)
    return sampling.unless_failed(drawn, greedy)


_compiled_generate = compiled(_generate, "max_tokens")
