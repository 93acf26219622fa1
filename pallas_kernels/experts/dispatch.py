"""Laying tokens out in tiles of rows, so that each tile meets one expert."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.ranking import IDLE

SMALLEST_TILE, LARGEST_TILE = 8, 128
# Up to so many choices, comparing every pair takes fewer launches than a sort and its scatters.
MOST_COMPARED = 512


class Dispatch(NamedTuple):
    """There are always enough tiles, however unevenly the tokens choose, so none is dropped.

    Attributes:
        tile_experts: Each tile's expert, or `IDLE`. Tiles of several rows are sorted, with the idle ones last.
        row_tokens: The token that each row holds. A row of padding holds any.
        choice_rows: The row of each token's each choice, or `IDLE` for an expert that is not here.
    """

    tile_experts: Int32[Array, " tiles"]
    row_tokens: Int32[Array, " rows"]
    choice_rows: Int32[Array, "M k"]

    @classmethod
    def of(cls, chosen: Int32[Array, "M k"], experts: int) -> "Dispatch":
        """A choice of `IDLE` is left to another device, and costs nothing here."""
        (tokens, per_token), choices = chosen.shape, jnp.arange(chosen.size, dtype=jnp.int32)
        is_here = chosen.ravel() != IDLE
        if stay_in_order(tokens, per_token, experts):
            rows = jnp.where(is_here, choices, IDLE).reshape(chosen.shape)
            return cls(chosen.ravel(), choices // per_token, rows)

        tiles, size = tiles_for(chosen.size, experts)
        wanted = jnp.where(is_here, chosen.ravel(), experts)
        if chosen.size <= MOST_COMPARED:
            rows = jnp.where(is_here, _rows_by_comparing(wanted, size), IDLE)
            tile_experts = jnp.where(rows == jnp.arange(tiles)[:, None] * size, wanted, IDLE).max(1)
            row_tokens = jnp.where(rows == jnp.arange(tiles * size)[:, None], choices // per_token, 0).max(1)
            return cls(tile_experts, row_tokens, rows.reshape(chosen.shape))

        order = jnp.argsort(wanted, stable=True).astype(jnp.int32)
        counts = (wanted[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
        padding = -counts % size
        # In sorted order, a choice moves down by the padding of the experts before its own.
        shift = (jnp.cumsum(padding) - padding).at[wanted[order]].get(mode="fill", fill_value=tiles * size)
        sorted_rows = choices + shift
        row_tokens = jnp.zeros(tiles * size, jnp.int32).at[sorted_rows].set(order // per_token, mode="drop")
        rows = jnp.zeros_like(choices).at[order].set(sorted_rows, unique_indices=True)
        finished = (jnp.arange(tiles)[:, None] * size >= jnp.cumsum(counts + padding)).sum(1, dtype=jnp.int32)
        tile_experts = jnp.where(finished < experts, finished, IDLE)
        return cls(tile_experts, row_tokens, jnp.where(is_here, rows, IDLE).reshape(chosen.shape))

    @property
    def is_in_order(self) -> bool:
        """Whether each choice is a tile of one row, just where it stands."""
        return len(self.row_tokens) == len(self.tile_experts)

    def spread(self, x: Float[Array, "M K"]) -> Float[Array, "rows K"]:
        return x.at[self.row_tokens].get(mode="promise_in_bounds")

    def combine(self, y: Float[Array, "rows N"], weights: Float32[Array, "M k"]) -> Float32[Array, "M N"]:
        """Each token's weighted sum of its experts' results, as additions, which XLA folds into whatever comes next."""

        def term(choice: int) -> Float32[Array, "M N"]:
            rows = self.choice_rows[:, choice]
            if self.is_in_order:
                results = y.reshape(*weights.shape, -1)[:, choice]
            else:
                results = y.at[jnp.maximum(rows, 0)].get(mode="promise_in_bounds")
            return jnp.where(rows[:, None] == IDLE, 0, results.astype(jnp.float32)) * weights[:, choice, None]

        return functools.reduce(operator.add, map(term, range(weights.shape[1])))


def stay_in_order(tokens: int, per_token: int, experts: int) -> bool:
    """Whether so few would share an expert that sorting would gain little. For 64 choices of 128, it loses 10%."""
    return tokens == 1 or 2 * tokens * per_token <= experts


def _rows_by_comparing(wanted: Int32[Array, " choices"], size: int) -> Int32[Array, " choices"]:
    """A choice's tile is the last of those begun by choices that sort no later than it."""
    index = jnp.arange(len(wanted), dtype=jnp.int32)
    is_same_before = (wanted == wanted[:, None]) & (index <= index[:, None])
    place = (is_same_before.sum(1, dtype=jnp.int32) - 1) % size
    begun = ((place == 0) & (is_same_before | (wanted < wanted[:, None]))).sum(1, dtype=jnp.int32)
    return (begun - 1) * size + place


def tiles_for(choices: int, experts: int) -> tuple[int, int]:
    """How many, and their rows: a power of two that holds most experts' tokens, so that few experts are read twice."""
    size = min(max(1 << (3 * choices // (2 * experts)).bit_length(), SMALLEST_TILE), LARGEST_TILE)
    return min(choices, (choices + experts * (size - 1)) // size), size
