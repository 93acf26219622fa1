"""What single threads do with a vector that a warpgroup holds: each has a run of neighbours from every chunk.

Pallas has no words for these steps. Each has a plain twin, which defines it and which the interpreter runs.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped

from pallas_kernels.gpu.mosaic import ONLY_READ, Ref, address, interpreting, swizzle
from pallas_kernels.linear.vector.plan import chunk_for

WARPS, WARP_THREADS = 4, 32
THREADS = WARPS * WARP_THREADS
Total = Literal["sum", "max"]


def layout(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=chunk_for(size) // THREADS)


def load(ref: Ref) -> Shaped[Array, " N"]:
    return plgpu.load(ref, layout=layout(ref.shape[0]), optimized=False)


def load_at(ref: Ref, places: Int32[Array, " N"]) -> Float[Array, " N"]:
    """`ref[places]`, where each thread's run is of neighbours there too, and is aligned."""
    if interpreting():
        return ref[...][places]
    spread = layout(len(places))

    @plgpu.inline_mgpu(
        arg_types=(ONLY_READ, spread), return_type=plgpu.ShapeDtypeStruct(places.shape, ref.dtype, spread)
    )
    def run(_: Any, ref: Any, places: Any) -> Any:
        registers, element = np.empty_like(places.registers), ref.type.element_type
        for index, run in enumerate(_runs(places)):
            registers[index] = llvm.load(ir.VectorType.get((len(run),), element), address(ref, run[0], element))
        return mgpu.FragmentedArray(_registers=registers, _layout=places.layout, _is_signed=None)

    return run(ref, places)


def iota(size: int) -> Int32[Array, " N"]:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout(size))


def group_totals(values: Float32[Array, " N"], group: int, kind: Total) -> Float32[Array, " N"]:
    """Each element becomes the total of its group of neighbours, which must lie within one warp."""
    if interpreting():
        return getattr(values.reshape(-1, group), kind)(1).repeat(group)
    spread, sharers = layout(len(values)), group * THREADS // chunk_for(len(values))
    assert 1 <= sharers <= WARP_THREADS

    @plgpu.inline_mgpu(arg_types=(spread,), return_type=plgpu.ShapeDtypeStruct(values.shape, values.dtype, spread))
    def run(_: Any, array: Any) -> Any:
        registers = np.empty_like(array.registers)
        for index, run in enumerate(_runs(array)):
            registers[index] = vector.broadcast(array.registers[0].type, _total(run, sharers, kind))
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=None)

    return run(values)


def store_warp_totals(ref: Ref, values: Float32[Array, " N"], kind: Total) -> None:
    """Each of the 4 warps stores the total of all that its threads hold."""
    if interpreting():
        ref[...] = getattr(values.reshape(-1, WARPS, chunk_for(len(values)) // WARPS), kind)((0, 2))
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout(len(values))))
    def store(_: Any, ref: Any, array: Any) -> None:
        thread = mgpu.utils.thread_idx()
        warp = arith.divui(arith.remui(thread, mgpu.c(THREADS, thread.type)), mgpu.c(WARP_THREADS, thread.type))
        _store(ref, warp, _total([each for run in _runs(array) for each in run], WARP_THREADS, kind))

    store(ref, values)


def store_at(
    ref: Ref, places: Int32[Array, " N"], values: Shaped[Array, " N"], *, runs_agree: bool = False, transforms: Any = ()
) -> None:
    """`ref[places] = values`. If each thread's run agrees, in its places and its values, one of them is stored."""
    if interpreting():
        ref[...] = ref[...].at[places].set(values)
        return
    spread = layout(len(values))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), spread, spread))
    def store(_: Any, ref: Any, places: Any, values: Any) -> None:
        for runs in zip(_runs(places), _runs(values), strict=True):
            for place, value in list(zip(*runs, strict=True))[: 1 if runs_agree else None]:
                _store(ref, place, value)

    store(ref, places, values)


def store_first_row(ref: Ref, bits: Int8[Array, " N"]) -> None:
    """`ref[0] = bits`, for 8 rows of bytes in shared memory with the 128-byte swizzle, which leaves row 0 in order."""
    if interpreting():
        ref[...] = jnp.zeros(ref.shape, bits.dtype).at[0].set(bits).view(ref.dtype)
        return
    column = iota(len(bits))  # each 128 columns of all 8 rows lie together
    store_at(ref, ((column >> 7) << 10) + (column & 127), bits, transforms=swizzle(bits.dtype))


def _runs(array: Any) -> list[list[ir.Value]]:
    """This thread's elements."""
    i32 = ir.IntegerType.get_signless(32)
    return [[llvm.extractelement(run, mgpu.c(i, i32)) for i in range(run.type.shape[0])] for run in array.registers]


def _store(ref: Any, place: ir.Value, value: ir.Value) -> None:
    llvm.store(value, address(ref, place, value.type))


def _total(own: Sequence[ir.Value], sharers: int, kind: Total) -> ir.Value:
    """Over this thread's elements, and those of its neighbours."""
    combine = arith.addf if kind == "sum" else arith.maximumf
    total = functools.reduce(combine, own)
    for level in range(sharers.bit_length() - 1):
        total = combine(total, mgpu.utils.shfl_bfly(total, 1 << level))
    return total
