"""Drafts from the text itself."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from qjax.drafting.drafter import Drafter, Round
from qjax.model.state import State

LONGEST_MATCH = 16


class NGram(Drafter):
    """Proposes what followed the longest earlier match of the text's end. Of equals, it takes the latest."""

    usual_count = 7
    reads_tokens = True

    def propose(self, at: Round, count: int, state: State) -> tuple[Int32[Array, "B count"], State]:
        recent, size = at.recent, at.recent.shape[1]
        earlier = jnp.pad(recent[:, :-1], ((0, 0), (LONGEST_MATCH, 0)), constant_values=-1)
        matches, lengths = jnp.ones((len(recent), size - 1), bool), jnp.zeros((len(recent), size - 1), jnp.int32)
        for back in range(min(LONGEST_MATCH, size)):
            own = recent[:, -1 - back, None]
            matches &= (earlier[:, LONGEST_MATCH - back :][:, : size - 1] == own) & (own >= 0)
            lengths += matches
        length, end = jnp.divmod((lengths * size + jnp.arange(size - 1)).max(axis=1, keepdims=True), size)
        # A match near the end means a short loop, which goes round again.
        following = jnp.take_along_axis(recent, end + 1 + jnp.arange(count) % (size - 1 - end), axis=1)
        return jnp.where(length > 0, following, -1), state
