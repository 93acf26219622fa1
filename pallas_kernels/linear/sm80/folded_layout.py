"""`WordLayout` without its padding, for a matrix whose last step would be at most half full.

That step's columns fill a slot of 64 or 128, and the slots of neighbouring tiles of rows share one tile. All tiles
are then stacked as a matrix one step wide, step after step, and that is put in `WordLayout`. A block that reads a
shared tile multiplies it by activations that are zero outside its own slot, so the kernel needs no short step.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import eval_shape, lax
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.arrays.basics import AnyArray, ceil_div, pad_to, round_up
from pallas_kernels.arrays.bit_planes import pack_planes, unpack_planes
from pallas_kernels.arrays.grid import Grid
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP, WordLayout, row_scale

SLOTS = (64, 128)
# Folding costs a pass over the widened matrix when there are many rows, so it has to save this share of the bytes.
LEAST_SAVING = 0.03


@dataclasses.dataclass(frozen=True)
class Folding:
    """Where the tiles of a matrix of `shape` lie in the stack."""

    shape: tuple[int, int]
    slot: int

    @property
    def whole_steps(self) -> int:
        return self.shape[1] // STEP

    @property
    def tiles(self) -> int:
        return ceil_div(self.shape[0], ROW_TILE)

    @property
    def sharers(self) -> int:
        return STEP // self.slot

    @property
    def stacked_rows(self) -> int:
        return (self.whole_steps * self.tiles + ceil_div(self.tiles, self.sharers)) * ROW_TILE

    def locate(self, tile: Any, step: Any) -> tuple[Any, Any]:
        """The stack's tile for a step of a tile of rows, and the step of `spread`'s activations that it multiplies."""
        is_short = step == self.whole_steps
        stacked = step * self.tiles + jnp.where(is_short, lax.div(tile, self.sharers), tile)
        return stacked, step + jnp.where(is_short, lax.rem(tile, self.sharers), 0)

    def spread(self, x: Shaped[Array, "M K"]) -> Shaped[Array, "M steps*STEP"]:
        """The whole steps, and then a step for each slot, with the last columns in that slot."""
        whole, last = jnp.split(x, [self.whole_steps * STEP], axis=1)
        starts = range(0, STEP, self.slot)
        return jnp.hstack([whole, *(pad_to(jnp.pad(last, ((0, 0), (start, 0))), (STEP,)) for start in starts)])

    def stack(self, values: Shaped[Array, "N entries"], columns: int, fill: float) -> Shaped[Array, "stacked per_step"]:
        """From one entry for each `columns` columns of each row."""
        per_step, per_slot, rows = STEP // columns, self.slot // columns, self.tiles * ROW_TILE
        whole, last = jnp.split(values, [self.whole_steps * per_step], axis=1)
        whole = pad_to(whole, (rows, whole.shape[1]), fill).reshape(rows, self.whole_steps, per_step).swapaxes(0, 1)
        last = pad_to(last, (round_up(rows, self.sharers * ROW_TILE), per_slot), fill)
        last = last.reshape(-1, self.sharers, ROW_TILE, per_slot).swapaxes(1, 2)
        return jnp.concatenate([whole.reshape(-1, per_step), last.reshape(-1, per_step)])

    def places(self, rows: Int32[AnyArray, " R"]) -> Int32[Array, " R*steps"]:
        """The stack's rows that hold each of the matrix's `rows`, step by step."""
        rows = jnp.asarray(rows, jnp.int32)[:, None]
        tiles, _ = self.locate(rows // ROW_TILE, jnp.arange(self.whole_steps + 1))
        return (tiles * ROW_TILE + rows % ROW_TILE).reshape(-1)

    def unstack(
        self, values: Shaped[AnyArray, "R*steps per_step"], rows: Int32[AnyArray, " R"], columns: int
    ) -> Shaped[Array, "R entries"]:
        """Undo `stack`, given what the stack holds at `places(rows)`."""
        whole, last = jnp.split(values.reshape(len(rows), -1), [self.whole_steps * values.shape[1]], axis=1)
        own = last.reshape(len(rows), self.sharers, -1)[jnp.arange(len(rows)), rows // ROW_TILE % self.sharers]
        return jnp.hstack([whole, own])[:, : ceil_div(self.shape[1], columns)]


@dataclasses.dataclass(frozen=True)
class FoldedLayout:
    """`words` lays out the stack, and `blocks` are the grids' canonical blocks. A whole row's scale stays a vector."""

    folding: Folding
    words: WordLayout
    blocks: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, w: QuantizedArray) -> "FoldedLayout | None":
        """None unless it is smaller than `WordLayout`. It may not be, since no scale can cover more than a slot."""
        last = w.shape[1] % STEP
        if not 0 < last <= max(SLOTS):
            return None
        folding = Folding(w.shape, min(slot for slot in SLOTS if slot >= last))
        words = WordLayout.of(eval_shape(lambda w: _stacked(w, folding), w))
        folded = cls(folding, words, tuple(grid.block for grid in w.grids))
        own, padded = (eval_shape(layout.arrange, w).nbytes for layout in (folded, WordLayout.of(w)))
        return folded if own <= (1 - LEAST_SAVING) * padded else None

    def arrange(self, w: QuantizedArray) -> QuantizedArray:
        stack, vector = self.words.arrange(_stacked(w, self.folding)), row_scale(w)
        scale = stack.scale if vector is None else (vector,)
        return dataclasses.replace(stack, shape=w.shape, scale=scale, column_order=w.column_order, layout=self)

    def stack_of(self, w: QuantizedArray) -> QuantizedArray:
        """The stack in `WordLayout`, without any scale that is a vector."""
        scale = tuple(grid for grid in w.scale if grid.values.ndim > 1)
        shape = (self.folding.stacked_rows, STEP)
        return dataclasses.replace(w, shape=shape, scale=scale, column_order=None, layout=self.words)

    def restore(self, w: QuantizedArray) -> QuantizedArray:
        by_row = self.take_rows(w, np.arange(w.shape[0]))
        return by_row.with_grids([grid.coarsen(block) for grid, block in zip(by_row.grids, self.blocks, strict=True)])

    def take_rows(self, w: QuantizedArray, rows: Int32[AnyArray, " R"]) -> QuantizedArray:
        picked, bits = self.words.take_rows(self.stack_of(w), self.folding.places(rows)), w.scheme.bits
        grids = [Grid(self.folding.unstack(grid.values, rows, grid.block[1]), grid.block) for grid in picked.grids]
        if not picked.scale:
            grids.insert(0, Grid(jnp.asarray(w.scale[0].values)[rows, None], w.scale[0].block))
        grids = [grid.coarsen((1, columns)) for grid, (_, columns) in zip(grids, self.blocks, strict=True)]
        codes = self.folding.unstack(unpack_planes(picked.planes, bits, STEP), rows, 1)
        return w.with_grids(grids, shape=codes.shape, planes=pack_planes(codes, bits), layout=None)


def _stacked(w: QuantizedArray, folding: Folding) -> QuantizedArray:
    def stack(grid: Grid) -> Grid:
        columns = folding.slot if grid.values.shape[1] == 1 else math.gcd(grid.block[1], folding.slot)
        # Padding shares rows with real weights, so it must be finite, and a scale may be a divisor.
        return Grid(folding.stack(jnp.asarray(grid.refine(w.shape, (1, columns)).values), columns, 1), (1, columns))

    codes = folding.stack(jnp.asarray(unpack_planes(w.planes, w.scheme.bits, w.shape[1])), 1, 0)
    unscaled = w if row_scale(w) is None else dataclasses.replace(w, scale=())
    return unscaled.map_grids(stack, shape=codes.shape, planes=pack_planes(codes, w.scheme.bits), column_order=None)
