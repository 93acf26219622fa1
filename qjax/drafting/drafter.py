"""What every drafter provides. Its methods are written for one device, like a layer's."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.block import Block
from qjax.model.state import State


class Round(NamedTuple):
    """Where each sequence stands. Its last token is chosen, but not yet cached.

    Attributes:
        recent: Its latest tokens, up to and with the last, after any -1s.
        room: How many positions, from the last token's on, have pages.
        features: The target's, at the token before the last.
        num_tokens: Only ids below it are ever chosen.
    """

    target: Decoder
    target_state: State
    recent: Int32[Array, "B history"]
    position: Int32[Array, " B"]
    room: Int32[Array, " B"]
    tables: tuple[Int32[Array, "B W"], ...]
    features: Float[Array, "B features"] | None
    num_tokens: Int32[Array, ""]

    def known(self, token_ids: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """With -1 for any id that cannot be chosen, and may have no embedding."""
        return jnp.where(token_ids < self.num_tokens, token_ids, -1)

    def batch(self, token_ids: Int32[Array, "B T"], start: Int32[Array, ""] | int = 0) -> Batch:
        """Of tokens from so far after the last one. A negative id, and any beyond the room, is padding."""
        offsets = start + jnp.arange(token_ids.shape[1])
        has_room = jnp.maximum(offsets, 0) < self.room[:, None]
        is_real = has_room & ((token_ids < 0).cumsum(axis=1) == 0)
        positions = jnp.where(is_real, self.position[:, None] + offsets, -1)
        return Batch(jnp.maximum(token_ids, 0), positions, tables=self.tables)


class Drafter(nnx.Module):
    """Whatever it proposes, the output is the target's own. A wrong drafter is only slower.

    Attributes:
        taps: Its features are the streams that enter these layers of the target, side by side. After the last layer
            comes what the head is given.
        usual_count: Of drafts in a round.
        most_count: If it cannot give any number.
        looks_ahead: Its entry at a position comes from the features there and the token after it.
        reads_tokens: It needs all of a round's `recent` tokens, and not only the last.
    """

    taps: tuple[int, ...] = ()
    usual_count = 4
    most_count: int | None = None
    looks_ahead: ClassVar[bool] = False
    reads_tokens: ClassVar[bool] = False

    @property
    def blocks(self) -> Sequence[Block]:
        """Its layers. Their state lies in the target's pages, so it is reused and preempted with them."""
        return ()

    def bytes_read(self, count: int, own: int, head: int) -> int:
        """For so many drafts, from the sizes of its `own` weights and of the target's `head`."""
        return count * own

    def observe(
        self, target: Decoder, batch: Batch, features: Float[Array, "B T features"] | None, state: State
    ) -> State:
        """Caches tokens that the target has cached."""
        return state

    def propose(self, at: Round, count: int, state: State) -> tuple[Int32[Array, "B count"], State]:
        """The next tokens, up to the first negative one. It may overwrite its pages from the token before the last."""
        raise NotImplementedError


def nbytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
