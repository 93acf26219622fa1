"""The one sampler: all stages in one function, which skips those that no row needs.

On a GPU its branches are part of a CUDA graph. A loop or a library's sort in any of them could break that up, and the
host would then wait for the device at every step, even a greedy one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from pallas_kernels import Target
from qjax.sampling import stages
from qjax.sampling.stages import GENERATED, NOT_FINITE, Filters, Penalties

Flag = bool | Bool[Array, ""]


class Needs(NamedTuple):
    """Whether any row needs each stage. One that is plainly False is not even compiled."""

    adjusts: Flag = False
    masks: Flag = False
    truncates: Flag = False
    draws: Flag = False
    reports: Flag = False
    ranks: Flag = False


class Adjustments(NamedTuple):
    """`rows` says where each row of logits is in the two tables. One that is beyond them is left as it is.

    Attributes:
        assumed: Tokens that count as generated too, though the history lacks them. A negative one is none.
    """

    penalties: Penalties
    rows: Int32[Array, " B"]
    bias: Float32[Array, "S V"]
    history: Int32[Array, "S V"]
    assumed: Int32[Array, "B drafts"] | None = None


class Draws(NamedTuple):
    """Row b makes draw number `steps[b]` from its key. A token that is `forced`, and not negative, replaces it."""

    temperature: Float32[Array, " B"]
    filters: Filters
    keys: UInt32[Array, "B 2"]
    steps: Int32[Array, " B"]
    forced: Int32[Array, " B"] | None = None
    adjustments: Adjustments | None = None
    allowed: UInt32[Array, "B words"] | None = None


class Choice(NamedTuple):
    """Log-probabilities are the model's own, before any stage. Those that no row needs are 0."""

    tokens: Int32[Array, " B"]
    logprobs: Float32[Array, " B"]
    top_ids: Int32[Array, "B K"]
    top: Float32[Array, "B K"]


def choose(
    logits: Float32[Array, "B V"],
    is_greedy: Flag,
    settings: Callable[[], tuple[Draws, Needs]],
    num_tokens: ArrayLike,
    num_top: int,
    target: Target,
) -> Choice:
    """A token among the first `num_tokens` ids for each row, or NOT_FINITE.

    A conditional and each of its operands cost a GPU microseconds. So a step that `is_greedy`, and needs no stage,
    passes through only one, and `settings` are only unpacked beyond it.
    """
    likeliest = stages.greedy(logits, num_tokens)

    def staged() -> Choice:
        return in_stages(logits, unreported(likeliest, num_top), *settings(), num_tokens, target)

    return _if(is_greedy, lambda: unreported(likeliest, num_top), staged)


def unreported(tokens: Int32[Array, " B"], num_top: int) -> Choice:
    rows, tops = len(tokens), (len(tokens), num_top)
    return Choice(tokens, jnp.zeros(rows, jnp.float32), jnp.zeros(tops, jnp.int32), jnp.zeros(tops, jnp.float32))


def in_stages(
    logits: Float32[Array, "B V"], likeliest: Choice, draws: Draws, needs: Needs, num_tokens: ArrayLike, target: Target
) -> Choice:
    """`likeliest` is from `stages.greedy`, which alone notices logits that are not finite."""
    tokens = jnp.where(likeliest.tokens == NOT_FINITE, NOT_FINITE, _tokens(logits, draws, needs, num_tokens, target))
    choice = likeliest._replace(
        tokens=tokens if draws.forced is None else jnp.where(draws.forced < 0, tokens, draws.forced)
    )
    return _if(needs.reports, lambda: _reported(logits, choice, needs.ranks, target), lambda: choice)


def _tokens(
    logits: Float32[Array, "B V"], draws: Draws, needs: Needs, num_tokens: ArrayLike, target: Target
) -> Int32[Array, " B"]:
    def adjusted() -> Float32[Array, "B V"]:
        assert draws.adjustments is not None
        penalties, rows, *tables, assumed = draws.adjustments
        bias, history = (each.at[rows].get(mode="fill", fill_value=0) for each in tables)
        if assumed is not None:
            history += GENERATED * (assumed[..., None] == jnp.arange(logits.shape[1])).sum(axis=1)
        return stages.penalize(logits, penalties, bias, history)

    scores = stages.known_tokens(_if(needs.adjusts, adjusted, lambda: logits), num_tokens)
    if draws.allowed is not None:
        scores = jnp.where(needs.masks, stages.restrict(scores, draws.allowed), scores)

    def drawn() -> Int32[Array, " B"]:
        truncated = functools.partial(stages.truncate, scores, draws.temperature, draws.filters, target)
        return stages.draw(_if(needs.truncates, truncated, lambda: scores), draws.temperature, draws.keys, draws.steps)

    return _if(needs.draws, drawn, lambda: jax.lax.argmax(scores, 1, jnp.int32))


def _reported(logits: Float32[Array, "B V"], choice: Choice, ranks: Flag, target: Target) -> Choice:
    everything = jax.nn.log_softmax(logits)
    likeliest = functools.partial(stages.top_k, everything, choice.top.shape[1], target)
    top, top_ids = _if(ranks, likeliest, lambda: (choice.top, choice.top_ids))
    return Choice(choice.tokens, everything[jnp.arange(len(logits)), choice.tokens], top_ids, top)


def _if(flag: Flag, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return (then if flag else otherwise)() if isinstance(flag, bool) else jax.lax.cond(flag, then, otherwise)
