"""Rounding to fp8 by groups or blocks, on Hopper.

A block is one warpgroup. It copies a tile as wide as one group into shared memory, finds the largest
magnitude of each row (or of the whole tile) in registers, and writes the codes and a scale for each row.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import ceil_div, pad_to, round_up
from pallas_kernels.arrays.quantizers import SMALLEST_RANGE
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref

E4M3, LARGEST_CODE, CHUNK = jnp.float8_e4m3fn, 448, 64


@functools.partial(jax.jit, static_argnames="block")
def round_to_fp8(
    x: Float[Array, "M K"], block: tuple[int, int]
) -> tuple[Float[Array, "M K"], Float32[Array, "row_blocks column_blocks"]]:
    tile = (max(block[0], 64), block[1])
    shape = (round_up(x.shape[0], tile[0]), round_up(x.shape[1], tile[1]))
    chunks = [pl.ds(start, CHUNK) for start in range(0, tile[1], CHUNK)]  # wide groups would not fit in registers

    def quantize_fp8(x_gmem: Ref, codes_gmem: Ref, scales_gmem: Ref, x_smem: Ref, codes_smem: Ref, ready: Ref) -> None:
        group = lax.axis_index("group")
        rows, columns = pl.ds(lax.axis_index("rows") * tile[0], tile[0]), pl.ds(group * tile[1], tile[1])
        plgpu.copy_gmem_to_smem(x_gmem.at[rows, columns], x_smem, ready)
        plgpu.barrier_wait(ready)

        def load(chunk: pl.Slice) -> Float32[Array, "rows 64"]:
            return plgpu.load(x_smem.at[:, chunk], layout=mosaic.WGMMA, optimized=False).astype(jnp.float32)

        peak = functools.reduce(jnp.maximum, (jnp.abs(load(chunk)) for chunk in chunks)).max(axis=1)
        if block[0] > 1:
            peak = jnp.maximum(peak, peak.max())
        scale = mosaic.divide(jnp.maximum(peak, SMALLEST_RANGE), LARGEST_CODE)
        mosaic.store(scales_gmem.at[group, rows], scale)
        for chunk in chunks:
            codes = jnp.clip(mosaic.divide(load(chunk), mosaic.along_rows(scale, CHUNK)), -LARGEST_CODE, LARGEST_CODE)
            codes_smem[chunk.start // CHUNK] = codes.astype(E4M3)
        plgpu.commit_smem()
        for chunk in chunks:
            target = codes_gmem.at[rows, pl.ds(group * tile[1] + chunk.start, CHUNK)]
            plgpu.copy_smem_to_gmem(codes_smem.at[chunk.start // CHUNK], target)
        plgpu.wait_smem_to_gmem(0)

    groups = shape[1] // tile[1]
    codes, scales = plgpu.kernel(
        quantize_fp8,
        out_type=(jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct((groups, shape[0]), jnp.float32)),
        scratch_types=[
            mosaic.swizzled(tile, x.dtype),
            mosaic.swizzled((len(chunks), tile[0], CHUNK), E4M3),
            plgpu.Barrier(),
        ],
        grid=(shape[0] // tile[0], groups),
        grid_names=("rows", "group"),
    )(pad_to(x, shape))
    return codes[: x.shape[0], : x.shape[1]], scales.T[:: block[0]][: ceil_div(len(x), block[0])]
