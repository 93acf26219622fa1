"""The serving function: a prefill and the whole decode loop as one program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float32, Int, Int32, PRNGKeyArray

from pallas_kernels import Target, ceil_div
from qjax import checks
from qjax.model import Decoder
from qjax.model.decoder import known_values
from qjax.model.mesh import on_each_device
from qjax.model.state import State
from qjax.sampling.sampler import Draws, Needs, choose
from qjax.sampling.stages import NOT_FINITE, Filters
from qjax.transforms.arguments import check_batch, check_key, compiled, per_row
from qjax.transforms.stepping import batch_of_rows, state_of_rows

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


class _Progress(NamedTuple):
    result: Generation
    step: Int32[Array, ""]
    tokens: Int32[Array, " B"]
    running: Bool[Array, " B"]
    state: State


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
        top_k: Keeps this many of the likeliest tokens. 0 or -1 is off.
        top_p: Keeps the fewest tokens that together have this probability. 1 is off.
        eos_token_ids: Tokens that end a row.

    A trace cannot raise, so a row whose logits are not finite ends with the token -1 and a log-probability of NaN.
    """
    token_ids, lengths = check_batch(model, token_ids, lengths)
    max_tokens, batch = checks.integer("max_tokens", max_tokens, minimum=1), len(token_ids)
    if token_ids.shape[1] > (context := model.config.max_position_embeddings):
        raise ValueError(f"token_ids has {token_ids.shape[1]} columns, more than this model's context of {context}")
    heat = per_row("temperature", temperature, batch, jnp.float32, lambda t: (t >= 0) & (t < np.inf), "0 or more")
    filters = Filters(
        top_k=per_row("top_k", top_k, batch, jnp.int32, lambda k: k >= -1, "an integer, -1 or more"),
        top_p=per_row("top_p", top_p, batch, jnp.float32, lambda p: (p >= 0) & (p <= 1), "from 0 to 1"),
        min_p=jnp.zeros(batch, jnp.float32),
    )
    key = check_key(key)
    keys = jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32))(np.arange(batch))
    truncates = not (_is_always(top_k, 0) and _is_always(top_p, 1))
    needs = Needs(truncates=truncates, draws=not _is_always(temperature, 0), reports=True)
    draws = Draws(heat, filters, keys, jnp.zeros(batch, jnp.int32))
    end_ids = _end_ids(eos_token_ids, batch, model.config.vocab_size)
    return _compiled_generate(model, token_ids, lengths, draws, end_ids, max_tokens=max_tokens, needs=needs)


def _is_always(value: Any, number: float) -> bool:
    return (known := known_values(value)) is not None and bool(np.all(known == number))


def _end_ids(ids: Any, batch: int, vocab_size: int) -> Int32[Array, "B ends"]:
    ids = sorted(ids) if isinstance(ids, set | frozenset) else ids
    count = 1 if isinstance(ids, str | None) else jnp.asarray(ids).size
    if count == 0:  # on a mesh, an empty array crashes the compiler of jax 0.11.2
        return jnp.full((batch, 1), NOT_FINITE, jnp.int32)
    expected = f"a list of token ids below {vocab_size}"
    flat = per_row("eos_token_ids", ids, count, jnp.int32, lambda ids: (ids >= 0) & (ids < vocab_size), expected)
    return jnp.broadcast_to(flat, (batch, count))


@on_each_device(cuts_batch=True)
def _generate(
    model: Decoder,
    token_ids: Int32[Array, "B T"],
    lengths: Int32[Array, " B"],
    draws: Draws,
    end_ids: Int32[Array, "B ends"],
    *,
    max_tokens: int,
    needs: Needs,
) -> Generation:
    (batch, width), context = token_ids.shape, model.config.max_position_embeddings
    # The last token is never fed back.
    state = state_of_rows(model, batch, min(width + max_tokens - 1, context))
    allowed = jnp.where(lengths > 0, jnp.minimum(max_tokens, context - lengths), 0)

    def record(progress: _Progress, logits: Float32[Array, "B vocab"], state: State) -> _Progress:
        result, index, _, running, _ = progress
        settings = draws._replace(steps=draws.steps + index), needs
        tokens, logprobs, *_ = choose(logits, False, lambda: settings, model.num_tokens, 0, model.target)
        failed = tokens == NOT_FINITE
        logprobs = jnp.where(failed, jnp.nan, logprobs)
        result = Generation(
            result.token_ids.at[:, index].set(jnp.where(running, tokens, 0)),
            result.logprobs.at[:, index].set(jnp.where(running, logprobs, 0)),
            result.lengths + running,
        )
        running &= ~failed & ~(tokens[:, None] == end_ids).any(axis=1) & (index + 1 < allowed)
        return _Progress(result, index + 1, jnp.where(running, tokens, 0), running, state)

    def advance(progress: _Progress) -> _Progress:
        news = progress.tokens[:, None], lengths + progress.step - 1, progress.running.astype(jnp.int32)
        return record(progress, *model.step(batch_of_rows(model, state, *news), progress.state))

    zeros = jnp.zeros(batch, jnp.int32)
    nothing = Generation(jnp.zeros((batch, max_tokens), jnp.int32), jnp.zeros((batch, max_tokens), jnp.float32), zeros)
    start = _Progress(nothing, jnp.int32(0), zeros, allowed > 0, state)
    first = record(start, *model.step(batch_of_rows(model, state, token_ids, zeros, lengths), state))
    run = _steps_between_checks(max_tokens - 1, model.target)

    def advance_run(progress: _Progress) -> _Progress:
        return jax.lax.fori_loop(0, run, lambda _, progress: advance(progress), progress)

    return jax.lax.while_loop(lambda progress: progress.running.any(), advance_run, first).result


def _steps_between_checks(steps: int, target: Target) -> int:
    """A GPU idles while the host asks whether any row is still running. Steps after a row's end change nothing."""
    return ceil_div(steps, ceil_div(steps, _MOST_STEPS_BETWEEN_CHECKS)) if steps and not target.is_cpu else 1


_compiled_generate = compiled(_generate, "max_tokens", "needs")
