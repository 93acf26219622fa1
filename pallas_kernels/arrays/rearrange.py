"""Selecting and joining rows and columns. No value changes, and results are canonical."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int

from pallas_kernels.arrays.basics import AnyArray, namespace
from pallas_kernels.arrays.bit_planes import pack_planes, plane_fields, unpack_planes
from pallas_kernels.arrays.grid import Grid
from pallas_kernels.arrays.quantized_array import QuantizedArray


def take_rows(w: QuantizedArray, rows: Int[AnyArray, " R"]) -> QuantizedArray:
    """The listed rows, in that order: an embedding lookup, a permutation or a shard."""
    if w.layout is not None:
        return w.layout.take_rows(w, rows)
    xp = namespace(rows, *w.planes)

    def take(grid: Grid) -> Grid:
        return Grid(xp.asarray(grid.values)[rows // grid.block[0]], (1, grid.block[1]))

    return w.map_grids(take, shape=(len(rows), w.shape[1]), planes=tuple(xp.asarray(p)[rows] for p in w.planes))


def slice_rows(w: QuantizedArray, start: int, stop: int) -> QuantizedArray:
    """Rows `start` to `stop`, with blocks as tall as the cut allows. Past the matrix's end, its last row repeats."""
    w, count = w.canonical(), stop - start
    part = take_rows(w, np.minimum(np.arange(start, stop), w.shape[0] - 1))
    heights = [count if len(grid.values) == 1 else math.gcd(grid.block[0], start, count) for grid in w.grids]
    return part.with_grids([g.coarsen((height, g.block[1])) for g, height in zip(part.grids, heights, strict=True)])


def slice_columns(w: QuantizedArray, start: int, stop: int) -> QuantizedArray:
    """Columns `start` to `stop`. A cut inside a block repeats that block's numbers over smaller blocks."""
    if w.column_order is not None:
        raise ValueError("the columns of an act-order matrix cannot be sliced: every slice touches every group")

    def cut(grid: Grid) -> Grid:
        if grid.values.shape[1] == 1:
            return Grid(grid.values, (grid.block[0], stop - start))
        width = math.gcd(grid.block[1], start, stop - start)
        fine = grid.refine(w.shape, (grid.block[0], width))
        return Grid(fine.values[:, start // width : stop // width], fine.block)

    w = w.canonical()
    if start % 32 == stop % 32 == 0:  # between words of every plane
        widths = [width for _, width in plane_fields(w.scheme.bits)]
        planes = tuple(p[:, start * n // 32 : stop * n // 32] for p, n in zip(w.planes, widths, strict=True))
    else:
        planes = pack_planes(unpack_planes(w.planes, w.scheme.bits, w.shape[1])[:, start:stop], w.scheme.bits)
    return w.map_grids(cut, shape=(w.shape[0], stop - start), planes=planes)


def concatenate_columns(parts: Sequence[QuantizedArray]) -> QuantizedArray:
    """Join the equal parts that `slice_columns` made."""
    parts = [part.canonical() for part in parts]
    first, xp = parts[0], namespace(*jax.tree.leaves(parts))
    codes = xp.concatenate([unpack_planes(part.planes, part.scheme.bits, part.shape[1]) for part in parts], 1)
    grids = [
        Grid(xp.concatenate([grid.values for grid in same], 1), same[0].block)
        for same in zip(*(part.grids for part in parts), strict=True)
    ]
    return first.with_grids(grids, shape=codes.shape, planes=pack_planes(codes, first.scheme.bits))


def can_concatenate(a: QuantizedArray, b: QuantizedArray) -> bool:
    """Whether one array can hold the rows of both, exactly."""

    def description(w: QuantizedArray) -> tuple:
        grids = [(grid.block[1], grid.values.dtype) for grid in w.grids]
        return w.shape[1], w.scheme, w.encoding, w.scale_divides, len(w.scale), len(w.offset), grids

    if description(a) != description(b) or (a.column_order is None) != (b.column_order is None):
        return False
    return a.column_order is None or np.array_equal(a.column_order, np.asarray(b.column_order))


def concatenate_rows(parts: Sequence[QuantizedArray]) -> QuantizedArray:
    """Stack matrices that `can_concatenate`. Each keeps its own scales: a per-tensor one is repeated by row."""
    parts = [part.canonical() for part in parts]
    if len(parts) == 1:
        return parts[0]
    xp = namespace(*jax.tree.leaves(parts))

    def join(*grids: Grid) -> Grid:
        rows = math.gcd(*(grid.block[0] for grid in grids), *(part.shape[0] for part in parts[:-1]))
        block = (rows if parts[0].scheme.strategy == "block" else 1, grids[0].block[1])
        return Grid(xp.concatenate([g.refine(p.shape, block).values for g, p in zip(grids, parts, strict=True)]), block)

    joined = parts[0].with_grids(list(map(join, *(part.grids for part in parts))))
    planes = tuple(xp.concatenate(plane) for plane in zip(*(part.planes for part in parts), strict=True))
    return dataclasses.replace(joined, shape=(sum(part.shape[0] for part in parts), joined.shape[1]), planes=planes)
