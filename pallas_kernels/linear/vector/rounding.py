"""Many tokens' `Sum`s, rounded to 8 bits, on Hopper.

A block is four warpgroups and takes one token, whose row they work out as the single-token kernel does. Each stores its
span of the codes, and of the sum if there is a residual. So the row is read once, and not for each reduction.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.arrays.quantizers import InputQuantizer, Rounded
from pallas_kernels.arrays.sums import Sum
from pallas_kernels.block_fp8.api import MOST_NARROW_ROWS
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.plan import WARPGROUPS


@jax.jit
def round_rows(rows: Sum, inputs: InputQuantizer) -> tuple[Rounded, Float32[Array, "M K"] | None]:
    """`inputs.round(rows.value())`, and `rows.total()` if they have a residual. `inputs` is `row_work.for_kernel`."""
    shape, spans = (rows.terms.shape[1], rows.width), row_work.Spans.over(rows.width, rows.width, inputs)
    in_groups = inputs.scheme.group_size is not None
    # The product for few rows takes each group's scales side by side, and XLA's transpose would be a launch.
    order = slice(None, None, -1 if in_groups and shape[0] <= MOST_NARROW_ROWS else 1)

    def round_rows(rows: Any, inputs: InputQuantizer, codes_gmem: Ref, scales_gmem: Ref, *refs: Ref) -> None:
        *total_gmem, pool, numbers, meeting = refs
        token, group = lax.axis_index("token"), lax.axis_index("group")
        residual, span = (
            None if rows.residual is None else rows.residual.at[token],
            pl.ds(spans.start(group), spans.size),
        )
        row = dataclasses.replace(rows, terms=rows.terms.at[:, token], residual=residual)
        finds_peak = row_work.needs_peak(inputs)
        x, peak, total = row_work.work_out(
            row,
            row_work.load(row, spans, group),
            spans,
            group,
            pool,
            lambda: mosaic.meet(meeting, 0),
            finds_peak=finds_peak,
        )
        codes, scale = row_work.to_codes(x, peak, inputs)
        mosaic.store(codes_gmem.at[token, span], codes)
        for ref in total_gmem:
            mosaic.store(ref.at[token, span], total)
        threads.store_at(numbers.at[group], threads.iota(spans.size) >> 7, scale, runs_agree=True)
        plgpu.commit_smem()
        if in_groups:
            for index in range(spans.size // BLOCK):
                scales_gmem[(token, lax.div(spans.start(group), BLOCK) + index)[order]] = numbers[group, index]
        else:

            @pl.when(group == 0)
            def _() -> None:
                scales_gmem[token, 0] = numbers[0, 0]

    codes, scales, *total = plgpu.kernel(
        round_rows,
        out_type=[
            jax.ShapeDtypeStruct(shape, inputs.scheme.dtype),
            jax.ShapeDtypeStruct((shape[0], shape[1] // BLOCK if in_groups else 1)[order], jnp.float32),
            *([] if rows.residual is None else [jax.ShapeDtypeStruct(shape, jnp.float32)]),
        ],
        scratch_types=[
            plgpu.SMEM(row_work.POOL_SHAPE, jnp.float32),
            plgpu.SMEM((WARPGROUPS, spans.size // BLOCK), jnp.float32),
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=1),
        ],
        grid=shape[:1],
        grid_names=("token",),
        num_threads=WARPGROUPS,
        thread_name="group",
        # The meeting and commits order shared memory. Spans that overlap store the same values.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0, approx_math=True),
    )(rows, inputs)
    return Rounded(codes, scales.transpose((0, 1)[order]), None), next(iter(total), None)
