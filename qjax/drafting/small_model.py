"""Drafts from another model with the same vocabulary."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from qjax.drafting.drafter import Drafter, Round
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.block import Block
from qjax.model.state import State, Unsettled, unsettled
from qjax.sampling.stages import greedy


class SmallModel(Drafter):
    def __init__(self, model: Decoder) -> None:
        self.model = jax.tree.map(lambda leaf: leaf, model)
        self.model.mesh = None  # It runs within the target's, on each device.

    @property
    def blocks(self) -> Sequence[Block]:
        return list(self.model.layers)

    def bytes_read(self, count: int, own: int, head: int) -> int:
        return (count + 1) * own

    def observe(
        self, target: Decoder, batch: Batch, features: Float[Array, "B T features"] | None, state: State
    ) -> State:
        return self.model.step(batch._replace(wanted=jnp.zeros(1, jnp.int32)), state)[1]

    def propose(self, at: Round, count: int, state: State) -> tuple[Int32[Array, "B count"], State]:
        """Recurrent layers keep nothing of a draft, so they read all the drafts so far again for each."""
        is_recurrent, places = any(pool.recurrent for pool in self.model.pools), jnp.arange(count + 1)

        def one_more(index: Int32[Array, ""], carry: Any) -> Any:
            tokens, state = carry
            if is_recurrent:
                batch = at.batch(tokens[:, :count])._replace(wanted=jnp.arange(len(tokens)) * count + index)
            else:
                batch = at.batch(jax.lax.dynamic_slice_in_dim(tokens, index, 1, axis=1), index)
            logits, state = self.model.step(batch, unsettled(self.blocks, state))
            state = tuple(each.slots if isinstance(each, Unsettled) else each for each in state)
            return jnp.where(places == index + 1, greedy(logits, at.num_tokens)[:, None], tokens), state

        tokens, state = jax.lax.fori_loop(0, count, one_more, (jnp.where(places == 0, at.recent[:, -1:], -1), state))
        return tokens[:, 1:], state
