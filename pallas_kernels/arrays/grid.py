"""One number for each block of a matrix: a scale, a zero point or an offset."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Shaped

from pallas_kernels.arrays.basics import AnyArray, ceil_div


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """`values[i, j]` covers the block of `block` rows by columns at (i, j). Edge blocks may be partial."""

    values: Shaped[AnyArray, "row_blocks column_blocks"]
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def over(cls, shape: tuple[int, int], block: tuple[int, int], values: Any, name: str = "scale") -> "Grid":
        """A grid for a matrix of `shape`, from values that may lack their axes of size one."""
        values = values if isinstance(values, jax.Array) else np.asarray(values)
        values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
        expected = grid_shape(shape, block)
        if [n for n in values.shape if n != 1] != [n for n in expected if n != 1]:
            raise ValueError(
                f"{name} has shape {values.shape}, but a {shape[0]} x {shape[1]} matrix "
                f"in blocks of {block[0]} x {block[1]} needs {expected}"
            )
        return cls(values.reshape(expected), block)

    def refine(self, shape: tuple[int, int], block: tuple[int, int]) -> "Grid":
        """The same numbers, repeated over smaller blocks. No new block may straddle two old ones."""
        values = self.values
        for axis, count in enumerate(grid_shape(shape, block)):
            repeats = count if values.shape[axis] == 1 else self.block[axis] // block[axis]
            if repeats > 1:
                values = values.repeat(repeats, axis)
        rows, columns = grid_shape(shape, block)
        return Grid(values[:rows, :columns], block)

    def coarsen(self, block: tuple[int, int]) -> "Grid":
        """Undo a `refine` of a grid with this block."""
        rows, columns = grid_shape(block, self.block)
        return Grid(self.values[::rows, ::columns], block)


def grid_shape(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def combine(factors: Iterable[Any], first_divides: bool = False) -> Any:
    """The product of nested factors. NVFP4's outer one divides, and its reciprocal would round differently."""
    first, *rest = factors
    return (
        functools.reduce(operator.mul, rest) / first if first_divides else functools.reduce(operator.mul, rest, first)
    )


def product(
    factors: tuple[Grid, ...], shape: tuple[int, int], block: tuple[int, int], first_divides: bool = False
) -> Float32[AnyArray, "R C"]:
    """Nested factors worked out in float32, one result for each `block`."""
    widened = (Grid(factor.values.astype(np.float32), factor.block) for factor in factors)
    return combine((factor.refine(shape, block).values for factor in widened), first_divides)
