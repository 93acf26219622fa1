"""The programs that run the model. They take its leaves, since flattening a module at every step is slow.

On a GPU a step is a CUDA graph, which XLA patches wherever a buffer has moved since the last launch. Patching all of
it takes longer than the step, so decoding keeps still what most of its kernels touch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, PyTree

from pallas_kernels.backends import compiler_options
from qjax.engine.run_sampling import PENDING, Draws, choose, with_step
from qjax.engine.sampling import Logprobs, greedy
from qjax.model import Decoder


class Steps(NamedTuple):
    prefill: Callable[..., Any]
    decode: Callable[..., Any]
    run: Callable[..., Any]
    score: Callable[..., Any]


def make_steps(structure: Any, num_tokens: int, run_length: int, *, eager: bool) -> Steps:
    """Steps for every model with the tree `structure`. They choose among the first `num_tokens` ids."""

    def prefill(
        weights: list[Array],
        cache: PyTree,
        token_ids: Int32[Array, "B T"],
        lengths: Int32[Array, " B"],
        page_table: Int32[Array, "B W"],
        starts: Int32[Array, " B"] | None = None,
    ) -> tuple[PyTree, Float32[Array, "B V"], Int32[Array, " B"]]:
        logits, cache = jax.tree.unflatten(structure, weights).prefill(token_ids, lengths, cache, page_table, starts)
        return cache, logits, greedy(logits, num_tokens)

    def decode(
        weights: list[Array],
        cache: PyTree,
        old_logits: Float32[Array, "B V"],
        tokens: Int32[Array, " B"],
        lengths: Int32[Array, " B"],
        max_lengths: Int32[Array, " B"],
        page_table: Int32[Array, "B W"],
    ) -> tuple[PyTree, Float32[Array, "B V"], Int32[Array, " B"], Int32[Array, " B"]]:
        """Overwrites `old_logits`. A new buffer of that size would push XLA's scratch memory to and fro."""
        logits, cache = _decode(jax.tree.unflatten(structure, weights), tokens, lengths, cache, page_table)
        return cache, logits, greedy(logits, num_tokens), _advanced(lengths, max_lengths)

    def run(
        weights: list[Array],
        cache: PyTree,
        settings: Draws,
        report: Logprobs,
        tokens: Int32[Array, " B"],
        lengths: Int32[Array, " B"],
        max_lengths: Int32[Array, " B"],
        page_table: Int32[Array, "B W"],
    ) -> tuple[PyTree, Int32[Array, "steps B"], Logprobs, Int32[Array, " B"], Int32[Array, " B"], Int32[Array, " B"]]:
        """Several steps that sample by themselves.

        Gives all their tokens, the `report`, the last tokens, and the new lengths and steps. The report is filled in
        place, so it costs nothing when no row asks for it.
        """
        model = jax.tree.unflatten(structure, weights)

        def step(index: Int32[Array, ""], state: Any) -> Any:
            cache, chosen, report, tokens, lengths, steps = state
            logits, cache = _decode(model, tokens, lengths, cache, page_table)
            tokens, report = choose(logits, settings._replace(steps=steps), index, chosen, report, num_tokens)
            return cache, with_step(chosen, index, tokens), report, tokens, _advanced(lengths, max_lengths), steps + 1

        nothing = jnp.full((run_length, len(tokens)), PENDING, jnp.int32)
        return jax.lax.fori_loop(0, run_length, step, (cache, nothing, report, tokens, lengths, settings.steps))

    def score(
        weights: list[Array],
        cache: PyTree,
        token_ids: Int32[Array, "1 T"],
        lengths: Int32[Array, "1"],
        page_table: Int32[Array, "1 W"],
    ) -> tuple[PyTree, Float32[Array, "T V"]]:
        model = jax.tree.unflatten(structure, weights)
        hidden, cache = model.extend(token_ids, lengths, cache, page_table)
        return cache, model.logits(hidden[0])

    if eager:
        return Steps(prefill, decode, run, score)
    compiled = functools.partial(jax.jit, donate_argnames="cache", compiler_options=compiler_options())
    in_place = compiled(decode, donate_argnames=("cache", "old_logits"), keep_unused=True)
    return Steps(compiled(prefill), in_place, compiled(run, donate_argnames=("cache", "report")), compiled(score))


def _decode(
    model: Decoder, tokens: Int32[Array, " B"], lengths: Int32[Array, " B"], cache: PyTree, table: Int32[Array, "B W"]
) -> tuple[Float32[Array, "B V"], PyTree]:
    # These two are often new buffers, so the layers read copies that lie in the scratch memory.
    lengths, table = jax.lax.optimization_barrier((jnp.maximum(lengths, 0), jnp.maximum(table, 0)))
    return model.decode(tokens, lengths, cache, table)


def _advanced(lengths: Int32[Array, " B"], max_lengths: Int32[Array, " B"]) -> Int32[Array, " B"]:
    """A row turns into padding after its last token, with no word from the host."""
    return jnp.where((lengths > 0) & (lengths < max_lengths), lengths + 1, 0)
