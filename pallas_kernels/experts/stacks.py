"""A stack is one matrix that holds its experts' rows, one expert after another."""

import math
from typing import Any

from pallas_kernels.arrays import ceil_div
from pallas_kernels.grid import Grid
from pallas_kernels.quantized_array import QuantizedArray


def slice_rows(w: Any, start: int, stop: int) -> Any:
    """A run of rows of a float array or a canonical matrix. Blocks stay whole unless `start` falls inside one."""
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
    return [slice_rows(stack, index * rows, (index + 1) * rows) for index in range(count)]
