"""Products by `mma`, which every card since Ampere has. Operands and results are laid out as for `wgmma`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu.mosaic import WGMMA, Ref, interpreting, zeros


def multiply(lhs: Any, rhs: Ref) -> Float32[Array, "R C"]:
    return multiply_onto(zeros((lhs.shape[0], rhs.shape[1])), lhs, rhs)


def multiply_onto(total: Float32[Array, "R C"], lhs: Any, rhs: Ref) -> Float32[Array, "R C"]:
    """`total + lhs @ rhs`. Each warp has a quarter of the rows, and loads all of `rhs` from shared memory."""
    is_loaded = isinstance(lhs, jax.Array)
    if interpreting():
        return total + jnp.dot(lhs if is_loaded else lhs[...], rhs[...], preferred_element_type=jnp.float32)
    left, right = plgpu.Layout.MMA_LHS(rhs.dtype).to_mgpu(), plgpu.Layout.MMA_RHS(rhs.dtype)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA, WGMMA, right), return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, WGMMA)
    )
    def product(_: Any, total: Any, lhs: Any, rhs: Any) -> Any:
        # The two layouts give each thread the same elements in the same order, but Mosaic does not know that.
        registers = lhs.registers.reshape(left.registers_shape(lhs.shape))
        return mgpu.mma(total, mgpu.FragmentedArray(_registers=registers, _layout=left, _is_signed=None), rhs)

    return product(total, lhs if is_loaded else plgpu.load(lhs, layout=WGMMA), plgpu.load(rhs, layout=right))
