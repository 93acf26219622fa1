"""A long text in windows, and a model's logits for it a chunk at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels import PAGE_SIZE
from qjax.model import Decoder
from qjax.model.mesh import on_each_device
from qjax.model.state import State
from qjax.transforms.stepping import batch_of_rows, init_cache

_CHUNK = 256


class Window(NamedTuple):
    """A stretch of a long text. Its first `skip` predictions were already made by the window before."""

    token_ids: list[int]
    skip: int


def windows(token_ids: list[int], size: int, bos_token_id: int | None) -> Iterator[Window]:
    """Windows that overlap by half, so that each token past the first window has at least half of one as context."""
    start = predicted = 0
    while predicted < len(token_ids) - 1:
        part = token_ids[start : start + size]
        if part[0] != token_ids[0] == bos_token_id and size > 2:  # models trained with a BOS fail without it
            part[0] = token_ids[0]
        yield Window(part, predicted - start)
        predicted = start + len(part) - 1
        start += size // 2


def describe_windows(num_tokens: int, window: int) -> str:
    return f"{num_tokens}" + (f", in windows of {window}" if window < num_tokens else "")


def predictions(
    model: Decoder, token_ids: Sequence[int], max_model_len: int
) -> Iterator[tuple[Float32[Array, "chunk vocab"], Int32[np.ndarray, " chunk"]]]:
    """Successive chunks of logits, each with the tokens that they predict. The last chunk ends in padding.

    For comparing two models in step. The cache is private. Its size is rounded up, to keep compiles few.
    """
    count = len(token_ids) - 1
    size = PAGE_SIZE if count <= PAGE_SIZE else _CHUNK
    state = init_cache(model, 1, min(max(1 << (count - 1).bit_length(), size), max_model_len))._state
    # Committed like the states that come back, or the second chunk would compile again.
    state = jax.tree.map(lambda each: jax.device_put(each, each.sharding), state)
    padded = np.pad(np.asarray(token_ids, np.int32), (0, size))
    for start in range(0, count, size):
        span = np.array([start], np.int32), np.array([min(size, count - start)], np.int32)
        logits, state = _extend(model, padded[None, start : start + size], *span, state)
        yield logits, padded[start + 1 : start + size + 1]


def logprobs_of(logits: Float32[Array, "T vocab"], token_ids: Int32[Array, " T"]) -> Float32[Array, " T"]:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), token_ids[:, None], axis=1)[:, 0]


@functools.partial(jax.jit, donate_argnames="state")
@on_each_device(cuts_batch=False)
def _extend(
    model: Decoder, token_ids: Int32[Array, "1 T"], start: Int32[Array, "1"], count: Int32[Array, "1"], state: State
) -> tuple[Float32[Array, "T vocab"], State]:
    return model.step(batch_of_rows(model, state, token_ids, start, count)._replace(wanted=None), state)
