"""Where the tokens of a pass stand: in their texts, and in the cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

# A mixed step gives each chunk whole strips of this many tokens.
STRIP = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Texts:
    """Rows with no cache. A token sees the earlier ones of its row that are `real` and in its segment.

    Attributes:
        ranks: With `segments`, how many tokens of its own come before each token. A window counts in these.
    """

    real: Bool[Array, "B T"] | None = None
    segments: Int32[Array, "B T"] | None = None
    ranks: Int32[Array, "B T"] | None = None

    def visible(self, queries: Int32[Array, "B Q"], keys: int, window: int | None) -> Bool[Array, "B Q keys"]:
        """What the tokens at the indices `queries` see."""
        index, own = jnp.arange(keys), queries[..., None]
        seen = index <= own
        if self.real is not None:
            seen &= self.real[:, None]
        if self.segments is not None and self.ranks is not None:
            seen &= jnp.take_along_axis(self.segments, queries, axis=1)[..., None] == self.segments[:, None]
            index, own = self.ranks[:, None], jnp.take_along_axis(self.ranks, queries, axis=1)[..., None]
        return seen if window is None else seen & (index > own - window)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Places:
    """New tokens of sequences that have pages. Row b continues the sequence whose pages `table[b]` lists.

    A mixed step is one row instead, which starts with single tokens, the i-th of sequence i. Chunks follow.

    Attributes:
        positions: Consecutive within a row or a chunk. A negative one marks padding.
        strips: In a mixed step, the sequence whose chunk each strip holds, or -1 for single tokens or padding.
        horizons: The last position that each token sees, if that is not its own. Not in a mixed step.
    """

    positions: Int32[Array, "B T"]
    table: Int32[Array, "sequences W"]
    strips: Int32[Array, " T/64"] | None = None
    horizons: Int32[Array, "B T"] | None = None

    @property
    def most_singles(self) -> int:
        """In a mixed step, whose chunk takes a sequence and a strip."""
        return min(len(self.table) - 1, self.positions.size - STRIP)

    @property
    def sequences(self) -> Int32[Array, "B T"]:
        if self.strips is None:
            return jax.lax.broadcasted_iota(jnp.int32, self.positions.shape, 0)
        of_chunks = self.strips.repeat(STRIP)
        return jnp.where(of_chunks < 0, jnp.arange(len(of_chunks)), of_chunks)[None]

    def one_by_one(self) -> tuple[Int32[Array, "B*T W"], Int32[Array, " B*T"]]:
        """The tables and lengths that make each token a sequence of its own, which ends with the last that it sees."""
        last = self.positions if self.horizons is None else self.horizons
        return self.table.repeat(last.shape[1], axis=0), last.reshape(-1) + 1
