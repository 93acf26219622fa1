"""qjax's own predictions and layers at a probe's positions."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from qjax.evaluation import scoring
from qjax.evaluation.checking.reference import NUM_TOP, Probe
from qjax.model import Decoder


def logprobs(
    model: Decoder, probe: Probe, tops: Sequence[dict[int, float]], width: int, rounding: str
) -> list[np.ndarray]:
    """Of the tokens in `tops`, through the cache, from logits in the dtype that `rounding` may name.

    Every text counts as `width` tokens, so that all share one program.
    """
    wanted = np.zeros((len(probe.token_ids), NUM_TOP), np.int32)
    for position, top in zip(probe.positions, tops, strict=True):
        wanted[position, : len(top)] = list(top)
    rows: list[np.ndarray] = []
    for logits, _ in scoring.predictions(model, probe.token_ids + [0] * (width + 1 - len(wanted)), width):
        token_ids = np.resize(wanted[len(rows) :], (len(logits), NUM_TOP))
        rows.extend(np.asarray(_picked(logits, token_ids, rounding)))
        if len(rows) >= len(wanted):
            break
    return [rows[position][: len(top)] for position, top in zip(probe.positions, tops, strict=True)]


def layers(model: Decoder, probe: Probe) -> list[Float32[np.ndarray, "positions width"]]:
    return jax.device_get(_layers(model, np.array([probe.token_ids], np.int32), np.array(probe.positions, np.int32)))


@functools.partial(jax.jit, static_argnames="rounding")
def _picked(
    logits: Float32[Array, "T vocab"], token_ids: Int32[np.ndarray, "T K"], rounding: str
) -> Float32[Array, "T K"]:
    if rounding in ("bfloat16", "float16"):
        logits = jax.lax.reduce_precision(logits, jnp.finfo(rounding).nexp, jnp.finfo(rounding).nmant)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), token_ids, axis=1)


@jax.jit
def _layers(
    model: Decoder, token_ids: Int32[np.ndarray, "1 T"], positions: Int32[np.ndarray, " P"]
) -> list[Float32[Array, "P width"]]:
    return [each[0, positions] for each in model.hidden_states(token_ids)]
