"""8-bit codes times 8-bit codes for few rows.

A block is one warpgroup, with 64 weight rows and a share of K. It streams its weights and activations
into shared memory, and wgmma reads both there, with the tokens as its narrow side. Tensor cores sum fp8
with less than float32 precision, so every 128 columns get a fresh accumulator, scaled into a true sum. For `mma`, fp8
codes become float16, which holds them exactly: the activations beforehand, and the weights in registers.

With a stack of experts, each tile of tokens takes its weight rows from its own expert, and an idle one reads none.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.block_fp8.reference import BLOCK, BlockScales
from pallas_kernels.gpu import mma, mosaic, streaming
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.split_k import WEIGHT_ROWS, Plan, sum_splits
from pallas_kernels.target import Target


def step_width(width: int) -> int:
    return 2 * BLOCK if width % (2 * BLOCK) == 0 else BLOCK


def narrow_matmul(
    a: Shaped[Array, "M K"], b: Shaped[Array, "N K"], scales: BlockScales | None, out_dtype: DTypeLike, target: Target
) -> Shaped[Array, "M N"]:
    """`a @ b.T`, summed in float32, or exactly for int8. N and K are multiples of 128."""
    (tokens, width), rows = a.shape, len(b)
    step = step_width(width)
    plan = Plan.of(tokens, rows, width // step, target)
    if target.is_hopper and plan.splits == 2 and rows // WEIGHT_ROWS > target.multiprocessors:
        # A third stage spares the launch that adds.
        plan = dataclasses.replace(plan, splits=1, stages=3)
    if not target.has_tma:  # `cp.async` gives each warp whole tiles
        plan = dataclasses.replace(plan, tokens=round_up(plan.tokens, 16))
    if scales is not None:
        scales = scales._replace(a=pad_to(scales.a.T, (plan.padded_tokens,)))  # a thread loads two tokens' at once
    padded = pad_to(a if target.is_hopper else a.astype(jnp.float16), (plan.padded_tokens, width))
    partial = streamed_product(padded, b, scales, plan, step, target, out_dtype=out_dtype if plan.splits == 1 else None)
    return sum_splits(partial, tokens, rows).astype(out_dtype)


@functools.partial(jax.jit, static_argnames=("plan", "step_width", "target", "out_dtype"))
def streamed_product(
    a: Shaped[Array, "M K"],
    b: Shaped[Array, "N K"],
    scales: BlockScales | None,
    plan: Plan,
    step_width: int,
    target: Target,
    experts: TileExperts | None = None,
    out_dtype: DTypeLike | None = None,
) -> Shaped[Array, "splits M N"]:
    steps, blocks = a.shape[1] // step_width, step_width // BLOCK
    outputs = len(b) if experts is None else experts.stacking.outputs
    block_rows = BLOCK if experts is None else math.gcd(experts.stacking.rows, BLOCK)
    sum_dtype = jnp.int32 if a.dtype == jnp.int8 else jnp.float32

    def byte_matmul(a_gmem: Ref, b_gmem: Ref, s_gmem: Ref, e_gmem: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        a_smem, b_smem, ready = scratch
        first_row, part = lax.axis_index("rows") * WEIGHT_ROWS, lax.axis_index("split")
        my_outputs, tile = pl.ds(first_row, WEIGHT_ROWS), lax.axis_index("tokens")
        first_row = first_row if e_gmem is None else e_gmem.row(tile, first_row)
        my_rows, my_tokens = pl.ds(first_row, WEIGHT_ROWS), pl.ds(tile * plan.tokens, plan.tokens)

        def fetch(step: Any, slot: Any) -> None:
            for i in range(blocks):
                columns = pl.ds(step * step_width + i * BLOCK, BLOCK)
                with read_once(target.has_tma):
                    streaming.copy(b_gmem.at[my_rows, columns], b_smem.at[slot, i], streaming.barrier_of(ready, slot))
                streaming.copy(a_gmem.at[my_tokens, columns], a_smem.at[slot, i], streaming.barrier_of(ready, slot))

        def multiply(codes: Ref, tokens: Ref) -> Shaped[Array, "64 tokens"]:
            if target.is_hopper:
                return mosaic.multiply(codes, tokens.T)
            return mma.multiply(mosaic.load_fp8(codes, tokens.dtype, converts=target.converts_fp8), tokens.T)

        def load_scales(step: Any) -> list[tuple[Float32[Array, " tokens"], Float32[Array, ""]]]:
            if s_gmem is None:
                return []
            first = jnp.minimum(step, steps - 1) * blocks
            return [
                (
                    plgpu.load(s_gmem.a.at[first + i, my_tokens], layout=mosaic.PER_COLUMN, optimized=False),
                    s_gmem.b[lax.div(first_row, block_rows), first + i],
                )
                for i in range(blocks)
            ]

        def consume(step: Any, slot: Any, carry: Any) -> Any:
            # Scales are loaded a step early, so that nothing waits for them.
            (total, current), upcoming = carry, load_scales(step + 1)
            for i in range(blocks):
                partial = multiply(b_smem.at[slot, i], a_smem.at[slot, i])
                if current:
                    partial *= mosaic.along_columns(current[i][0] * current[i][1], WEIGHT_ROWS)
                total += partial
            return total, upcoming

        first, count = streaming.share(steps, part, plan.splits)
        count = count if e_gmem is None else jnp.where(e_gmem.is_busy(tile), count, 0)
        start = mosaic.zeros((WEIGHT_ROWS, plan.tokens), sum_dtype), load_scales(first)
        total, _ = streaming.stream(first, count, ready, plan.stages, fetch, consume, lambda: start, 2 * blocks)
        mosaic.store(out_gmem.at[part, my_tokens, my_outputs].T, mosaic.transposed(total.astype(out_gmem.dtype)))

    return plgpu.kernel(
        byte_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, len(a), outputs), out_dtype or sum_dtype),
        scratch_types=[
            mosaic.swizzled((plan.stages, blocks, plan.tokens, BLOCK), a.dtype),
            mosaic.swizzled((plan.stages, blocks, WEIGHT_ROWS, BLOCK), b.dtype),
            streaming.barriers(target, 2 * blocks, plan.stages),
        ],
        grid=(outputs // WEIGHT_ROWS, plan.splits, plan.token_tiles),
        grid_names=("rows", "split", "tokens"),
        # Threads only read shared memory, and `stream` commits before each refill.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(a, b, scales, experts)
