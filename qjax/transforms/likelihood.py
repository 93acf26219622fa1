"""The log-probabilities of given tokens, for training."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Int, Int32

from pallas_kernels import Sum, ceil_div, pad_to
from qjax import checks
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.mesh import on_each_device
from qjax.transforms.arguments import check_batch, compiled, per_row

# 256 MB of them, which for a vocabulary of 128k is about 500 positions.
MOST_LOGITS_AT_ONCE = 2**26


def token_logprobs(
    model: Decoder,
    token_ids: Int[ArrayLike, "B T"],
    lengths: Int[ArrayLike, " B"],
    *,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    inputs_embeds: Float[ArrayLike, "B T width"] | None = None,
    temperature: ArrayLike = 1.0,
    remat: bool = True,
) -> Float32[Array, "B T-1"]:
    """Entry `[b, t]` is the log-probability of `token_ids[b, t + 1]`, or 0 if that is padding.

    It is differentiable, and neither pass holds the logits of more than a chunk of positions.

    Args:
        lengths: The tokens in each row, which is padded on the right.
        segment_ids: Packs several texts into a row. Tokens with equal ids are a text, which is scored as if alone, so
            its first token gets 0.
        inputs_embeds: What the model reads in place of `model.embed(token_ids)`. It still predicts `token_ids`.
        temperature: Divides the logits. One number, or one for each row.
        remat: The backward pass runs each layer again, so that only one's activations are held at a time.
    """
    token_ids, lengths = check_batch(model, token_ids, lengths)
    heat = per_row("temperature", temperature, len(token_ids), jnp.float32, lambda t: (t > 0) & (t < np.inf), "above 0")
    if token_ids.shape[1] < 2:
        raise ValueError("token_ids needs two columns or more, since nothing predicts the first token")
    # Causality hides the padding, but it must not lengthen a packed text past the positions that a model has learned.
    real = None if segment_ids is None else lengths[:, None] > np.arange(token_ids.shape[1])
    texts = model.check_texts(token_ids, real, None, segment_ids, inputs_embeds)
    return _compiled_logprobs(model, texts, lengths, heat, remat=checks.flag("remat", remat))


@on_each_device(cuts_batch=True)
def _logprobs(
    model: Decoder, texts: Batch, lengths: Int32[Array, " B"], temperature: Float32[Array, " B"], *, remat: bool
) -> Float32[Array, "B T-1"]:
    # The last token predicts nothing, but dropping it first would turn aligned shapes into odd ones.
    token_ids, hidden = texts.token_ids, model.layer_outputs(texts, remat=remat)[-1]
    (batch, width), is_predicted = token_ids.shape, texts.positions[:, 1:] > 0
    if texts.texts is not None and (segments := texts.texts.segments) is not None:
        # A text that is interrupted goes on from its own last token.
        order = jnp.argsort(segments, axis=1, stable=True)
        previous = jax.lax.sort((order, jnp.roll(order, 1, axis=1)))[1]
        hidden = jnp.take_along_axis(hidden, jnp.roll(previous, -1, axis=1)[..., None], axis=1)
    count = ceil_div(batch * width, max(1, MOST_LOGITS_AT_ONCE // model.config.vocab_size))
    size = ceil_div(batch * width, count)

    def chunks(array: Array, fill: float = 0) -> Array:
        rest = array.shape[2:]
        return pad_to(array.reshape(-1, *rest), (count * size, *rest), fill).reshape(count, size, *rest)

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, Array, Array]) -> Float32[Array, " size"]:
        hidden, targets, temperature = chunk
        logits = model.logits(Sum.of(hidden, model.dtype)) / temperature[:, None]
        return jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)

    heat = jnp.broadcast_to(temperature[:, None], token_ids.shape)
    logprobs = jax.lax.map(of_chunk, (chunks(hidden), chunks(jnp.roll(token_ids, -1, axis=1)), chunks(heat, 1)))
    logprobs = logprobs.reshape(-1)[: batch * width].reshape(batch, width)[:, :-1]
    return jnp.where(is_predicted & (jnp.arange(1, width) < lengths[:, None]), logprobs, 0)


_compiled_logprobs = compiled(_logprobs, "remat")
