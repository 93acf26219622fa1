"""What the drafters share that were trained for their target."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import Sum
from qjax.drafting.drafter import Drafter, Round, nbytes
from qjax.model import Decoder
from qjax.model.block import Block
from qjax.model.embeddings import joined_logits, look_up
from qjax.model.projections import ColumnParallel
from qjax.model.state import State
from qjax.weights.build import build_block
from qjax.weights.loader import WeightLoader

# The drafts, the logits that each was the best of, and the drafter's state.
Drafts = tuple[Int32[Array, "B count"], Float32[Array, "B count rows"], State]
Stream = Float32[Array, "B T width"]


class Trained(Drafter):
    def __init__(self, load: WeightLoader, target: Decoder) -> None:
        config: Any = load.config
        self.config = config
        self.dtype, self.axis_name = load.dtype, target.axis_name
        self.taps, self.usual_count = self.config.taps, self.config.usual_count
        self.join = load.column_parallel("draft.join")
        self.final_norm = nnx.data(load.norm("final_norm"))
        self.embed_tokens = nnx.data(load.table("embed_tokens") if self.config.has_embeddings else None)
        self.head: Any = nnx.data(load.column_parallel("lm_head") if self.config.head_rows else None)
        self.offsets = nnx.data(load.table("draft.offsets") if self.config.maps_tokens else None)
        self.layers = nnx.List([build_block(load, index) for index in range(len(self.config.layers))])

    @property
    def blocks(self) -> Sequence[Block]:
        return list(self.layers)

    def bytes_read(self, count: int, own: int, head: int) -> int:
        return count * (own - nbytes(self.embed_tokens) + head * (self.head is None))

    def propose(self, at: Round, count: int, state: State) -> tuple[Int32[Array, "B count"], State]:
        tokens, _, state = self.draft(at, count, state)
        return tokens, state

    def draft(self, at: Round, count: int, state: State) -> Drafts:
        raise NotImplementedError

    def embed(self, target: Decoder, token_ids: Int32[Array, "B T"], *, scaled: bool) -> Stream:
        if self.embed_tokens is None:
            return target.embeddings(token_ids, scaled=scaled)
        return look_up(self.embed_tokens, token_ids, self.config.vocab_size, self.axis_name)

    def joined(self, *parts: Float[Array, "B T _"]) -> Stream:
        return self.join.product(jnp.concatenate(parts, axis=-1).astype(self.dtype), jnp.float32)

    def logits(self, head: ColumnParallel, x: Sum) -> Float32[Array, "B T rows"]:
        return joined_logits(head(x, out_dtype=jnp.float32)[0].total(), self.config.head.shape[0], self.axis_name)

    def head_logits(self, target: Decoder, x: Sum) -> Float32[Array, "B T rows"]:
        return self.logits(target.lm_head if self.head is None else self.head, x.normed(self.final_norm))

    def likeliest(self, logits: Float32[Array, "B rows"]) -> Int32[Array, " B"]:
        rows = jax.lax.argmax(logits, 1, jnp.int32)
        return rows if self.offsets is None else rows + self.offsets[rows].astype(jnp.int32)


def one_by_one(
    step: Callable[[Int32[Array, ""], Int32[Array, "B 1"], Any], tuple[Array, Array, Any]],
    at: Round,
    count: int,
    kept: Any,
) -> tuple[Int32[Array, "B count"], Float32[Array, "B count rows"], Any]:
    """`step(index, token before, kept)` gives a draft, its logits, and what it keeps for the next."""

    def advance(carry: Any, index: Int32[Array, ""]) -> Any:
        token, logits, kept = step(index, *carry)
        return (at.known(token)[:, None], kept), (token, logits)

    (_, kept), (tokens, logits) = jax.lax.scan(advance, (at.recent[:, -1:], kept), jnp.arange(count))
    return tokens.T, logits.swapaxes(0, 1), kept
