"""Many tokens' `Sum`s, rounded to 8 bits or to their own type, on Hopper.

A block is four warpgroups and takes one token, whose row they work out as the single-token kernel does. Each stores its
span of the result, and of the sum if there is a residual. So the row is read once, and not for each reduction.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.arrays.sums import Sum
from pallas_kernels.block_fp8.api import MOST_NARROW_ROWS
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.plan import WARPGROUPS


@jax.jit
def round_rows(
    rows: Sum, inputs: InputQuantizer | None
) -> tuple[Shaped[Array, "M K"], Float32[Array, "M groups"] | None, Float32[Array, "M K"]]:
    """`rows.value()`, or its codes and scales by `inputs`, which is `row_work.for_kernel`. Then `rows.total()`."""
    shape, spans = (rows.terms.shape[1], rows.width), row_work.Spans.over(rows.width, rows.width, inputs)
    in_groups = inputs is not None and inputs.scheme.group_size is not None
    finds_peak = inputs is not None and row_work.needs_peak(inputs)
    # The product for few rows takes each group's scales side by side, and XLA's transpose would be a launch.
    order = slice(None, None, -1 if in_groups and shape[0] <= MOST_NARROW_ROWS else 1)

    def round_rows(rows: Any, inputs: Any, out_gmem: Ref, scales_gmem: Ref, total_gmem: Ref, *scratch: Ref) -> None:
        (pool, numbers, meeting), token, group = scratch, lax.axis_index("token"), lax.axis_index("group")
        residual = None if rows.residual is None else rows.residual.at[token]
        row = dataclasses.replace(rows, terms=rows.terms.at[:, token], residual=residual)
        loaded, span = row_work.load(row, spans, group), pl.ds(spans.start(group), spans.size)
        x, peak, total = row_work.work_out(
            row, loaded, spans, group, pool, lambda: mosaic.meet(meeting, 0), finds_peak=finds_peak
        )
        rounded, scale = (x.astype(row.dtype), None) if inputs is None else row_work.to_codes(x, peak, inputs)
        mosaic.store(out_gmem.at[token, span], rounded)
        if total_gmem is not None:
            mosaic.store(total_gmem.at[token, span], total)
        if scale is None:
            return
        threads.store_at(numbers.at[group], threads.iota(spans.size) >> 7, scale, runs_agree=True)
        plgpu.commit_smem()
        if in_groups:
            for index in range(spans.size // BLOCK):
                scales_gmem[(token, lax.div(spans.start(group), BLOCK) + index)[order]] = numbers[group, index]
        else:

            @pl.when(group == 0)
            def _() -> None:
                scales_gmem[token, 0] = numbers[0, 0]

    scales_type = jax.ShapeDtypeStruct((shape[0], shape[1] // BLOCK if in_groups else 1)[order], jnp.float32)
    rounded, scales, total = plgpu.kernel(
        round_rows,
        out_type=[
            jax.ShapeDtypeStruct(shape, rows.dtype if inputs is None else inputs.scheme.dtype),
            None if inputs is None else scales_type,
            None if rows.residual is None else jax.ShapeDtypeStruct(shape, jnp.float32),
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
    scales = None if scales is None else scales.transpose((0, 1)[order])
    return rounded, scales, rows.total() if total is None else total
