"""One tile of weights in `WordLayout`, 64 rows by one step: fetching it, and working out its values."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.grid import Grid, combine
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.gpu.mosaic import PER_ROW, WGMMA, Ref, along_rows, from_fp8, interpreting, swizzled
from pallas_kernels.gpu.streaming import copy
from pallas_kernels.linear.sm80.widen import bare_codes, multiply_add, widen
from pallas_kernels.linear.sm80.word_layout import LANE_COLUMNS, LANES, ROW_TILE, STEP
from pallas_kernels.target import Target

# Here a QuantizedArray's leaves are references: to the whole weight, or to its tiles in shared memory.


def buffers(w: QuantizedArray, stages: int, has_tma: bool = True) -> list[Ref]:
    """Shared memory for `stages` tiles, in the order of the weight's leaves.

    `cp.async` takes only contiguous tiles of a grid. Any other has no buffer, and is read from global memory.
    """
    planes = [swizzled((stages, ROW_TILE, plane.shape[-1]), plane.dtype) for plane in w.planes]
    return planes + [
        plgpu.SMEM((stages, *_tile_shape(grid)), grid.values.dtype) if has_tma or _by_lane(grid) else None
        for grid in w.grids
    ]


def fetch(w_gmem: QuantizedArray, w_smem: list[Ref], tile: Any, step: Any, slot: Any, barrier: Ref | None) -> None:
    """Start one copy for each buffer."""
    for source, buffer in zip(_sources(w_gmem, tile, step), w_smem, strict=True):
        if buffer is not None:
            copy(source, buffer.at[slot], barrier, in_bounds=True)


def _sources(w_gmem: QuantizedArray, tile: Any, step: Any) -> list[Ref]:
    def part(ref: Ref, count: int = ROW_TILE, rows_last: bool = False) -> Ref:
        mine = pl.ds(tile * count, count)
        return ref.at[step, :, mine] if rows_last else ref.at[step, mine]

    sources = [part(plane) for plane in w_gmem.planes]
    for grid in w_gmem.grids:
        sources.append(part(grid.values, _tile_shape(grid)[0]) if _by_lane(grid) else part(grid.values, rows_last=True))
    return sources


def in_slot(w_gmem: QuantizedArray, w_smem: list[Ref], slot: Any, place: tuple[Any, Any] | None = None) -> Any:
    """Grids without a buffer need the `place`: the tile and the step."""
    leaves = [_sources(w_gmem, *place)[i] if each is None else each.at[slot] for i, each in enumerate(w_smem)]  # type: ignore[misc]
    return jax.tree.unflatten(jax.tree.structure(w_gmem), leaves)


def shrinkage(w: QuantizedArray, dtype: np.dtype) -> float:
    """What `values` may be divided by, so that a single instruction works each out of its bits.

    For integers that is `code * scale - bias * scale`, which rounds only once if the bias is a power of two.
    """
    is_symmetric = not w.offset and w.zero_point is None and w.encoding.bias.bit_count() < 2
    return 2.0**32 if is_symmetric and dtype == jnp.bfloat16 else 1.0


def values(w: Any, dtype: np.dtype, target: Target, shrunk_by: float = 1.0) -> Float[Array, "64 256"]:
    """The weights `in_slot`. Nested factors are multiplied in float32, and the result is rounded to `dtype` once."""
    planes, is_integer = [plgpu.load(plane, layout=WGMMA) for plane in w.planes], w.encoding.is_integer
    if is_integer:
        codes, lowest_bits = bare_codes(planes, w.scheme.bits)
        units = [2.0**-bit for bit in lowest_bits]
    else:
        codes, *units = widen(planes[0], w.scheme.bits, w.encoding, dtype)
    # Codes that start at 0 are centred, and their offset moved to match, so that rounding the scale costs least.
    centre = 2 ** (w.scheme.bits - 1) - w.encoding.bias if w.offset and is_integer else 0
    # A run is the most positions over which every factor repeats with a period of 8.
    run = min((g.block[1] * LANES if _by_lane(g) else g.block[1] for g in w.grids), default=STEP)
    width = min(run, STEP // len(units))

    @functools.cache
    def factors(start: int) -> list[Any]:
        def of(grids: Sequence[Grid], otherwise: float, first_divides: bool = False) -> Any:
            loaded = [load_factor(grid, start, target.converts_fp8) for grid in grids]
            return combine(loaded, first_divides) if loaded else otherwise

        return [of(w.scale, 1, w.scale_divides), of(w.offset, 0), of([*filter(None, [w.zero_point])], 0)]

    def spread(lanes: Float32[Array, "64 8"] | float) -> Float[Array, "64 width"]:
        if isinstance(lanes, int | float):
            return plgpu.layout_cast(jnp.full((ROW_TILE, width), lanes, dtype), WGMMA)
        return jnp.concatenate([lanes.astype(dtype)] * (width // LANES), axis=1)

    def piece(start: int) -> Float[Array, "64 width"]:
        tile, (scale, offset, zero) = codes[:, start : start + width], factors(start // run * run)
        unit, zero = units[start * len(units) // STEP], zero + w.encoding.bias + centre
        if shrunk_by > 1 and is_integer:  # bfloat16's smallest number is 2**-133
            factor = scale * (unit * 2.0**133 / shrunk_by)
            return multiply_add(tile, spread(factor), spread(scale * (-zero / shrunk_by)))
        if shrunk_by > 1:
            return tile * spread(scale * (unit / shrunk_by))
        offset += centre * scale
        if is_integer and dtype == jnp.bfloat16:  # and its largest power of two leaves 64 for the scale to make up
            tile, scale = multiply_add(tile, spread(unit * 2.0**127), spread(zero * (-1 / 64))), scale * 64
        elif is_integer:  # 0x6400 is 1024, whose last bit is worth 1
            tile = multiply_add(tile | 0x6400, spread(unit), spread(-zero - 1024 * unit))
        else:
            tile = tile * spread(unit) if w.zero_point is None else tile * spread(unit) - spread(zero)
        return tile * spread(scale) + spread(offset) if w.offset else tile * spread(scale)

    return jnp.concatenate([piece(start) for start in range(0, STEP, width)], axis=1)


def _by_lane(grid: Grid) -> bool:
    return grid.block[1] <= LANE_COLUMNS


def _tile_shape(grid: Grid) -> tuple[int, int]:
    groups, stored_width = STEP // grid.block[1], grid.values.shape[2]
    return (ROW_TILE * groups // stored_width, stored_width) if _by_lane(grid) else (groups, ROW_TILE)


def load_factor(grid: Grid, position: int, converts_fp8: bool) -> Float32[Array, "64 8"]:
    """A grid's numbers for the 8 positions that start at `position`."""
    ref: Ref = grid.values
    if not _by_lane(grid):
        per_row = plgpu.load(ref.at[position // grid.block[1]], layout=PER_ROW, optimized=False)
        return along_rows(from_fp8(per_row, jnp.float32, converts=converts_fp8), LANES)
    shape = ROW_TILE, STEP // grid.block[1]
    if interpreting():  # which cannot reshape a reference
        lanes = ref[...].reshape(shape)
    else:
        lanes = plgpu.load(ref if ref.shape == shape else ref.reshape(shape), layout=WGMMA, optimized=False)
    first = position // (grid.block[1] * LANES) * LANES
    return from_fp8(lanes[:, first : first + LANES], jnp.float32, converts=converts_fp8)
