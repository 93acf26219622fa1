"""A stack is one matrix that holds its experts' rows, one expert after another."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.grid import Grid
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import quantize
from pallas_kernels.arrays.scheme import Scheme


@dataclasses.dataclass(frozen=True)
class Stacking:
    """A matrix of `parts` stacks, such as all gates and then all ups, each of `experts` times `rows` rows.

    An expert's outputs are those of its parts, side by side.
    """

    experts: int
    rows: int
    parts: int = 1

    @property
    def outputs(self) -> int:
        return self.parts * self.rows

    @property
    def total_rows(self) -> int:
        return self.experts * self.outputs

    def row(self, expert: Any, output: Any) -> Any:
        """The matrix's row for one of an expert's outputs."""
        return (lax.div(output, self.rows) * self.experts + expert) * self.rows + lax.rem(output, self.rows)

    def rows_of(self, expert: Int32[Array, "*batch"]) -> Int32[Array, "*batch outputs"]:
        return self.row(expert[..., None], jnp.arange(self.outputs))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileExperts:
    """Where in a stack a kernel finds each tile's weights. A tile with a negative expert is idle."""

    experts: Int32[Array, " tiles"]
    stacking: Stacking = dataclasses.field(metadata={"static": True})

    def is_busy(self, tile: Any) -> Any:
        return self.experts[tile] >= 0

    def row(self, tile: Any, output: Any) -> Any:
        return self.stacking.row(jnp.maximum(self.experts[tile], 0), output)

    def busy_count(self) -> Int32[Array, " 1"]:
        return (self.experts >= 0).sum(dtype=jnp.int32, keepdims=True)

    def for_each_row(self, numbers: Shaped[Array, " stacked"], rows: int) -> Shaped[Array, "rows outputs"]:
        """From a number for each row of the stack, one for each entry of the product."""
        per_tile = numbers[self.stacking.rows_of(jnp.maximum(self.experts, 0))]
        per_tile = jnp.where(self.experts[:, None] < 0, 0, per_tile)  # or NaN in an idle tile would reach a gradient
        return per_tile.repeat(rows // len(self.experts), axis=0)


def view_rows(w: Any, start: int, stop: int) -> Any:
    """Rows of a float array or a canonical matrix, with no copy of the codes.

    Blocks stay whole unless `start` falls inside one.
    """
    if not isinstance(w, QuantizedArray):
        return w[start:stop]

    def cut(grid: Grid) -> Grid:
        index = start // grid.block[0]
        if index == (stop - 1) // grid.block[0]:
            rows = grid.block[0] if w.scheme.strategy == "block" else min(grid.block[0], stop - start)
            return Grid(grid.values[index : index + 1], (rows, grid.block[1]))
        rows = math.gcd(grid.block[0], start)
        fine = grid.refine(w.shape, (rows, grid.block[1]))
        return Grid(fine.values[start // rows : ceil_div(stop, rows)], fine.block)

    return w.map_grids(cut, shape=(stop - start, w.shape[1]), planes=tuple(plane[start:stop] for plane in w.planes))


def each_expert(stack: Any, count: int) -> list[Any]:
    rows = stack.shape[0] // count
    return [view_rows(stack, index * rows, (index + 1) * rows) for index in range(count)]


def stackable(expert: Any) -> Any:
    """With no partial block at the bottom, which would reach into the next expert."""
    if not isinstance(expert, QuantizedArray):
        return expert
    return expert.map_grids(lambda g: g.refine(expert.shape, (math.gcd(g.block[0], expert.shape[0]), g.block[1])))


def restacked(experts: QuantizedArray) -> QuantizedArray:
    """The stack of `stackable` experts that a map has made, with an axis of experts in front of each leaf."""
    shape = len(experts.planes[0]) * experts.shape[0], experts.shape[1]
    return dataclasses.replace(jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[2]), experts), shape=shape)


@functools.partial(jax.jit, static_argnames=("count", "scheme", "search"))
def quantize_each(
    stack: Float[Array, "stacked K"], count: int, scheme: Scheme, *, search: bool = True
) -> QuantizedArray:
    """Round a float stack as if each of its `count` experts were a matrix of its own."""
    experts = stack.reshape(count, -1, stack.shape[1])
    return restacked(lax.map(lambda expert: stackable(quantize(expert, scheme, search=search)), experts))
