"""One token, rounded to 8 bits, times a tile in `ByteLayout`. wgmma reads both from shared memory.

The token is the first of the 8 lanes. The others hold whatever was there, and are left out at the end.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.arrays.grid import Grid
from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import LANES, ROW_TILE, STEP
from pallas_kernels.linear.vector import row_work, threads

BLOCKS = STEP // BLOCK


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ByteTiles:
    """Codes, the scales of their blocks if they have any, and how the row is rounded. In a kernel, references."""

    codes: Shaped[Array, "N K"]
    scales: Grid | None
    inputs: InputQuantizer

    # The columns that each of the row's numbers covers. Here a number is their scale.
    group = BLOCK
    copies, bits, folding = BLOCKS, 8, None

    @property
    def dtype(self) -> np.dtype:
        return self.codes.dtype

    @property
    def needs_peak(self) -> bool:
        return row_work.needs_peak(self.inputs)

    def buffers(self, slots: int) -> list[Ref]:
        return [mosaic.swizzled((slots, *shape), self.dtype) for shape in ((BLOCKS, ROW_TILE, BLOCK), (LANES, STEP))]

    def set_up(self, buffers: list[Ref], group: Any) -> None:
        pass

    def fetch(self, buffers: list[Ref], tile: Any, step: Any, slot: Any, barrier: Ref) -> None:
        codes: Ref = self.codes
        for block in range(BLOCKS):
            source = codes.at[pl.ds(tile * ROW_TILE, ROW_TILE), pl.ds(step * STEP + block * BLOCK, BLOCK)]
            plgpu.copy_gmem_to_smem(source, buffers[0].at[slot, block], barrier)

    def look_ahead(self, tile: Any, step: Any) -> tuple[Array, ...]:
        """The weight's scales, which are loaded a step early so that nothing waits for them."""
        if self.scales is None:
            return ()
        (rows, columns), values = self.scales.block, self.scales.values
        row = lax.div(tile * ROW_TILE, rows)
        return tuple(values[row, lax.div(step * STEP + block * BLOCK, columns)] for block in range(BLOCKS))

    def encode(self, x: Float32[Array, " span"], peak: Float32[Array, ""] | None) -> tuple[Array, Array, Array]:
        """What the tensor cores get, each element's number, and that number's place among the span's."""
        return *row_work.to_codes(x, peak, self.inputs), threads.iota(len(x)) >> 7

    def product(
        self, buffers: list[Ref], slot: Any, x: Ref, numbers: Ref, ahead: tuple[Array, ...], release: Callable[[], None]
    ) -> Float32[Array, "64 8"]:
        """In its first lane, the step's product. `release` frees the slot."""
        codes, operand = (buffer.at[slot] for buffer in buffers)
        threads.store_first_row(operand, threads.load(x))
        plgpu.commit_smem()
        total = mosaic.zeros((ROW_TILE, LANES))
        for block in range(BLOCKS):  # tensor cores sum fp8 with less than float32 precision
            partial = mosaic.multiply(codes.at[block], operand.at[:, block * BLOCK : (block + 1) * BLOCK].T)
            scale = numbers[block] * ahead[block].astype(jnp.float32) if ahead else numbers[block]
            total += partial.astype(jnp.float32) * scale
        release()
        return total

    def sum_lanes(self, total: Float32[Array, "64 8"]) -> Float32[Array, " 64"]:
        lane = plgpu.broadcasted_iota(jnp.int32, total.shape, 1, layout=mosaic.WGMMA)
        return jnp.where(lane == 0, total, 0.0).sum(axis=1)
