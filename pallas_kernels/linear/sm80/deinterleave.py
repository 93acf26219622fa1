"""Storing a tile whose positions are interleaved in the order of its columns, so that no activations need reordering.

A thread holds positions `8 i + c` for two values of `c`. Those are 64 columns in a row, so it needs no other thread.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float

from pallas_kernels.gpu.mosaic import WGMMA, Ref, address, interpreting, swizzle
from pallas_kernels.linear.sm80.word_layout import LANE_COLUMNS, LANES


def store_by_column(ref: Ref, tile: Float[Array, "64 256"]) -> None:
    """Into shared memory with the 128-byte swizzle."""
    if interpreting():
        ref[...] = jnp.swapaxes(tile.reshape(len(tile), LANE_COLUMNS, LANES), 1, 2).reshape(tile.shape)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(swizzle(tile.dtype)), WGMMA))
    def store(_: Any, ref: Any, tile: Any) -> None:
        i32, eight = ir.IntegerType.get_signless(32), ir.VectorType.get((8,), tile.mlir_dtype)
        thread = mgpu.FragmentedArray.splat(mgpu.utils.thread_idx(), (), is_signed=False)
        warp, row, quarter = thread // 32 % 4, thread // 4 % 8, thread % 4
        for half, registers in enumerate(tile.registers.reshape(LANE_COLUMNS, 2).T):
            own = [llvm.extractelement(register, mgpu.c(lane, i32)) for lane in range(2) for register in registers]
            # In pieces of 16 bytes: 8 rows by 64 columns lie together, and a row's number shuffles its 8 pieces.
            first = ((warp * 2 + half) * 4 + quarter) * 64 + row * 8
            for piece in range(8):
                place = (first + (row ^ piece)).registers.item()
                target = address(ref, place, eight)
                llvm.store(vector.from_elements(eight, own[8 * piece : 8 * piece + 8]), target)

    store(ref, tile)
