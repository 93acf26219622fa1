"""One token times a tile in `WordLayout`, with no arithmetic on single weights.

The tensor cores' narrow side has 8 lanes, and one token needs only one. So each 32 columns of a step go to a lane of
their own, and the product comes out group by group. Scales then multiply 8 sums a row, not 256 weights. Codes go in as
they lie in their bytes, as subnormal floats. Their bias, zero points and offsets are all multiples of the group's
summed input.

A `FoldedLayout`'s short step has the row's last columns in every slot, and a tile keeps only its own slot's lanes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.arrays.grid import Grid, combine
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import WGMMA, Ref
from pallas_kernels.linear.sm80 import word_tile
from pallas_kernels.linear.sm80.folded_layout import Folding
from pallas_kernels.linear.sm80.widen import bare_codes, widen
from pallas_kernels.linear.sm80.word_layout import LANE_COLUMNS, LANES, ROW_TILE, STEP, WordLayout
from pallas_kernels.linear.sm80.word_product import locate
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.lane_product import BFLOAT16_GAIN, lane_products
from pallas_kernels.linear.vector.pair_table import PAIR_TABLE_SIZE, look_up_pairs, store_pairs
from pallas_kernels.target import Target


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WordTiles:
    """A weight without its row scale, and any rounding of its input. In a kernel, its leaves are references."""

    w: QuantizedArray
    inputs: InputQuantizer | None
    folding: Folding | None = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    target: Target = dataclasses.field(metadata={"static": True})

    @property
    def needs_peak(self) -> bool:
        return self.inputs is not None and row_work.needs_peak(self.inputs)

    @property
    def group(self) -> int:
        """The columns that each of the row's numbers covers. Here a number is their sum."""
        return min([LANE_COLUMNS, *(grid.block[1] for grid in self.w.grids)])

    @property
    def bits(self) -> int:
        return self.w.scheme.bits

    @property
    def gain(self) -> float:
        """What the row is multiplied by for the tensor cores."""
        return BFLOAT16_GAIN if self.w.encoding.is_integer and self.dtype == jnp.bfloat16 else 1.0

    @property
    def copies(self) -> int:
        return len(jax.tree.leaves(word_tile.buffers(self.w, 1, self.target.has_tma)))

    def buffers(self, slots: int) -> list[Ref]:
        return [
            word_tile.buffers(self.w, slots, self.target.has_tma),
            None if self.w.encoding.table is None else plgpu.SMEM((PAIR_TABLE_SIZE,), jnp.int32),
        ]

    def set_up(self, buffers: list[Ref], group: Any) -> None:
        if self.w.encoding.table is not None:
            store_pairs(buffers[1], self.w.encoding.table, self.dtype, group)

    def fetch(self, buffers: list[Ref], tile: Any, step: Any, slot: Any, barrier: Ref) -> None:
        word_tile.fetch(self.w, buffers[0], *locate(self.folding, tile, step)[:2], slot, barrier)

    def look_ahead(self, tile: Any, step: Any) -> tuple[Any, Any] | None:
        """For the grids that are not copied, and for a short step."""
        return None if self.target.has_tma and self.folding is None else (tile, step)

    def encode(self, x: Float32[Array, " span"], peak: Float32[Array, ""] | None) -> tuple[Array, Array, Array]:
        """What the tensor cores get, each element's number, and that number's place among the span's."""
        if self.inputs is not None:
            x = row_work.to_values(x, peak, self.inputs).astype(self.dtype).astype(jnp.float32)
        column = threads.iota(len(x))
        if self.group == LANE_COLUMNS:
            place = column >> 5
        else:  # a step's first half of each lane, and then its second
            place = ((column >> 8) << 4) + ((column & 16) >> 1) + ((column >> 5) & 7)
        return (x * self.gain).astype(self.dtype), threads.group_totals(x, self.group, "sum"), place

    def product(
        self, buffers: list[Ref], slot: Any, x: Ref, numbers: Ref, ahead: Any, release: Callable[[], None]
    ) -> Float32[Array, "64 8"]:
        """Summed over its lanes, the step's product. `release` frees the slot."""
        place = None if self.target.has_tma else locate(self.folding, *ahead)[:2]
        w, run = word_tile.in_slot(self.w, buffers[0], slot, place), self.group * LANES
        planes = [plgpu.load(plane, layout=WGMMA) for plane in w.planes]
        starts, kinds = range(0, STEP, run), (w.scale, w.offset, [*filter(None, [w.zero_point])])
        factors = [[[_by_lane(grid, start, self.target) for grid in grids] for grids in kinds] for start in starts]
        release()
        centre, units = 0, [1.0]
        if w.encoding.is_integer:
            codes, lowest_bits = bare_codes(planes, w.scheme.bits)
            centre, units = -w.encoding.bias, [2.0**-bit / self.gain for bit in lowest_bits]
        elif w.encoding.fp8:
            small, unit = widen(planes[0], w.scheme.bits, w.encoding, self.dtype)
            codes = small * self.dtype.type(unit)
        else:
            codes = look_up_pairs(planes[0], buffers[1], self.dtype)
        assert isinstance(w.layout, WordLayout)
        products, terms = lane_products(codes, units, x, self.dtype, len(starts), interleaved=w.layout.interleaved), []
        for start, term, (scale, offset, zero_point) in zip(starts, products, factors, strict=True):
            sums = plgpu.load(numbers.at[pl.ds(start // self.group, LANES)], layout=mosaic.PER_COLUMN, optimized=False)
            sums = mosaic.along_columns(sums, ROW_TILE)
            if zero_point or centre:
                term += (centre - zero_point[0] if zero_point else centre) * sums
            if scale:
                term *= combine(scale, w.scale_divides)
            terms.append(term + combine(offset) * sums if offset else term)
        total = functools.reduce(jnp.add, terms)
        return total if self.folding is None else jnp.where(_is_own_lane(self.folding, *ahead), total, 0.0)

    def sum_lanes(self, total: Float32[Array, "64 8"]) -> Float32[Array, " 64"]:
        return total.sum(axis=1)


def _is_own_lane(folding: Folding, tile: Any, step: Any) -> Bool[Array, "64 8"]:
    lane = plgpu.broadcasted_iota(jnp.int32, (ROW_TILE, LANES), 1, layout=WGMMA)
    lanes = folding.slot // LANE_COLUMNS
    slot_bits = jnp.where(step == folding.whole_steps, LANES - lanes, 0)
    return lane & slot_bits == tile * lanes & slot_bits


def _by_lane(grid: Grid, position: int, target: Target) -> Float32[Array, "64 8"]:
    """A grid's number for each lane. Wider groups than a lane's are stored by row."""
    columns = grid.block[1]
    factor = word_tile.load_factor(grid, position, target.converts_fp8)
    for start in range(columns, STEP, columns) if columns > LANE_COLUMNS else ():
        lane = plgpu.broadcasted_iota(jnp.int32, (ROW_TILE, LANES), 1, layout=WGMMA)
        factor = lax.select(
            lane >= start // LANE_COLUMNS, word_tile.load_factor(grid, start, target.converts_fp8), factor
        )
    return factor
