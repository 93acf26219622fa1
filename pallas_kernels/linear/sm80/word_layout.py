"""The layout of weights that a kernel widens in its registers.

K is cut into steps of 256 columns, and each leaf is step-major, so what one block fetches is contiguous.

A plane of `width` bits becomes int16 words [steps, N, 16 * width], and field j of word c holds position
`16 * width * j + c` of the step. One shift and mask of a tile of words thus gives a run of adjacent positions.

With groups of 64 columns or more, a position is just a column, and a grid is [steps, groups, N].
With groups of 16 or 32, position `8 * i + c` is column `32 * c + i`, and such a grid is [steps, N, groups].
Every 8 adjacent positions then belong to the same 8 groups, so a tile of scales multiplies a tile of
values element by element, and no two threads work out the same nested scale. The activations'
columns are put in the same order.

A scale that covers whole rows stays a vector [N], and multiplies the product instead.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int16, Int32, Shaped, UInt32

from pallas_kernels.arrays.basics import AnyArray, ceil_div, pad_to, round_up
from pallas_kernels.arrays.bit_planes import pack_planes, plane_fields, unpack_planes
from pallas_kernels.arrays.grid import Grid
from pallas_kernels.arrays.quantized_array import QuantizedArray

STEP = 256
LANES = 8
LANE_COLUMNS = STEP // LANES
ROW_TILE = 64


@dataclasses.dataclass(frozen=True)
class WordLayout:
    """`blocks` are the grids' canonical blocks. A prepared grid's own block is (1, its columns within a step)."""

    blocks: tuple[tuple[int, int], ...]
    interleaved: bool

    @staticmethod
    def obstacle(w: QuantizedArray) -> str | None:
        for grid in w.grids:
            if _columns(grid) % 16:
                return f"the kernel takes groups of a multiple of 16 columns, not {grid.block[1]}"
        if w.encoding.table is not None and w.scheme.bits != 4:
            return f"the kernel looks up 4-bit codes in a table, not {w.scheme.bits}-bit ones"
        return None

    @classmethod
    def of(cls, w: QuantizedArray) -> "WordLayout":
        return cls(tuple(grid.block for grid in w.grids), any(_columns(grid) <= LANE_COLUMNS for grid in w.grids))

    def arrange(self, w: QuantizedArray) -> QuantizedArray:
        rows, steps = round_up(w.shape[0], ROW_TILE), ceil_div(w.shape[1], STEP)

        def arrange_plane(plane: UInt32[AnyArray, "N words"], width: int) -> Int16[Array, "steps N words"]:
            codes = pad_to(unpack_planes((plane,), width, w.shape[1]), (rows, steps * STEP))
            fields = self.to_positions(codes).reshape(rows, steps, 16 // width, 16 * width).astype(jnp.uint16)
            words: Any = sum(fields[:, :, j] << (j * width) for j in range(16 // width))
            return words.swapaxes(0, 1).view(jnp.int16)

        def arrange_grid(grid: Grid) -> Grid:
            columns = _columns(grid)
            if self.interleaved and columns < STEP:
                columns = min(columns, LANE_COLUMNS)
            values = pad_to(grid.refine(w.shape, (1, columns)).values, (rows, steps * STEP // columns))
            if columns > LANE_COLUMNS:
                return Grid(values.T.reshape(steps, -1, rows), (1, columns))
            by_lane = values.reshape(rows, steps, LANES, -1).transpose(1, 0, 3, 2)
            # A copy's rows must be at least 16 bytes, so rows of 8 bytes are stored in pairs.
            return Grid(by_lane.reshape(steps, -1, max(STEP // columns, 16 // values.dtype.itemsize)), (1, columns))

        grids = [arrange_grid(grid) for grid in w.grids]
        if (vector := row_scale(w)) is not None:
            grids[0] = vector
        widths = [width for _, width in plane_fields(w.scheme.bits)]
        return w.with_grids(grids, planes=tuple(map(arrange_plane, w.planes, widths)), layout=self)

    def restore(self, w: QuantizedArray) -> QuantizedArray:
        by_row = self._select(w, slice(w.shape[0]), w.shape[0])
        grids = [grid.coarsen(block) for grid, block in zip(by_row.grids, self.blocks, strict=True)]
        return by_row.with_grids(grids)

    def take_rows(self, w: QuantizedArray, rows: Int32[AnyArray, " R"]) -> QuantizedArray:
        return self._select(w, rows, len(rows))

    def to_positions(self, columns: Shaped[Array, "M K"]) -> Shaped[Array, "M K"]:
        """Put columns, padded to whole steps, in the order that the words hold them."""
        if not self.interleaved:
            return columns
        return columns.reshape(len(columns), -1, LANES, LANE_COLUMNS).swapaxes(2, 3).reshape(columns.shape)

    def gathered(self, columns: Shaped[Array, "M K"]) -> Shaped[Array, "M K"]:
        """`to_positions` as a gather, which XLA fuses with whatever made the columns. A transpose is its own launch."""
        if not self.interleaved:
            return columns
        position = jnp.arange(columns.shape[1])
        own = (position & -STEP) + (position & LANES - 1) * LANE_COLUMNS + lax.div(position & STEP - 1, LANES)
        return columns.at[:, own].get(mode="promise_in_bounds")

    def from_positions(self, positions: Shaped[Array, "M K"]) -> Shaped[Array, "M K"]:
        """Undo `to_positions`."""
        if not self.interleaved:
            return positions
        return positions.reshape(len(positions), -1, LANE_COLUMNS, LANES).swapaxes(2, 3).reshape(positions.shape)

    def _select(self, w: QuantizedArray, rows: Any, count: int) -> QuantizedArray:
        def restore_plane(words: Int16[AnyArray, "steps N words"], width: int) -> UInt32[AnyArray, "R words"]:
            words = jnp.asarray(words)[:, rows].swapaxes(0, 1)
            codes = jnp.stack([(words >> shift) & (2**width - 1) for shift in range(0, 16, width)], 2)
            codes = self.from_positions(codes.reshape(count, -1))
            return pack_planes(codes[:, : w.shape[1]].astype(jnp.uint8), width)[0]

        def restore_grid(grid: Grid, block: tuple[int, int]) -> Grid:
            values = jnp.asarray(grid.values)
            if values.ndim == 1:
                values = values[rows]
            elif grid.block[1] > LANE_COLUMNS:
                values = values[:, :, rows].transpose(2, 0, 1)
            else:
                values = values.reshape(len(values), w.planes[0].shape[1], -1, LANES)[:, rows].transpose(1, 0, 3, 2)
            values = values.reshape(count, -1)[:, : ceil_div(w.shape[1], grid.block[1])]
            return Grid(values, grid.block).coarsen((1, block[1]))

        planes = tuple(map(restore_plane, w.planes, [width for _, width in plane_fields(w.scheme.bits)]))
        grids = list(map(restore_grid, w.grids, self.blocks))
        return w.with_grids(grids, shape=(count, w.shape[1]), planes=planes, layout=None)


def row_scale(w: QuantizedArray) -> Grid | None:
    """The scale of a canonical matrix as a vector, if it can multiply the product instead of the weights."""
    if len(w.scale) != 1 or w.scale[0].values.shape[1] != 1 or w.offset:
        return None
    return Grid(w.scale[0].refine(w.shape, (1, w.shape[1])).values[:, 0], (1, w.shape[1]))


def without_row_scale(w: QuantizedArray) -> tuple[QuantizedArray, Float[Array, " N"] | None]:
    """What a kernel streams of a prepared matrix, and the scale that it leaves out if that covers whole rows."""
    if w.scale[0].values.ndim > 1:
        return w, None
    return dataclasses.replace(w, scale=()), jnp.asarray(w.scale[0].values)


def _columns(grid: Grid) -> int:
    """The most columns of a step that are sure to share one of the grid's numbers."""
    return STEP if grid.values.shape[1] == 1 else math.gcd(grid.block[1], STEP)
