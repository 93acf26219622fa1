"""Pieces that the kernels share. Importing this needs jax 0.11.2 or later.

Do not keep a wgmma operand in registers across a loop. ptxas may reuse those registers inside it, and only a GPU shows
the wrong result.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm
from jaxtyping import Array, Float, Float32, Shaped

from pallas_kernels.target import Target

# A reference to global or shared memory, a barrier or an accumulator.
Ref = Any

WGMMA = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)
SHARED_BYTES = Target.H100.shared_bytes
# From jax 0.12, inline code is taken to write whatever it is given.
ONLY_READ = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def interpreting() -> bool:
    """Whether kernels are being traced for the CPU interpreter, which cannot run PTX."""
    from jax._src.config import pallas_tpu_interpret_mode_context_manager as mode  # JAX has no public getter

    return mode.value is not None


def swizzle(dtype: DTypeLike, row_bytes: int = 128) -> tuple[Any, Any]:
    """Tiles of 8 rows of so many bytes, in which a row's number shuffles its pieces of 16."""
    columns = row_bytes * 8 // jax.dtypes.itemsize_bits(dtype)
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """Shared memory that tensor cores and `ldmatrix` can read without bank conflicts."""
    row_bytes = plgpu.find_swizzle(shape[-1] * jax.dtypes.itemsize_bits(dtype))
    return plgpu.SMEM(shape, dtype, transforms=swizzle(dtype, row_bytes))


def bytes_of(buffers: Any) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(buffers))


def address(ref: Any, place: Any, element_type: Any) -> Any:
    """Inside `inline_mgpu`: a pointer to element `place` of a reference, taken as a flat array of that type."""
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [place], element_type)


def zeros(shape: tuple[int, int], dtype: DTypeLike = jnp.float32) -> Shaped[Array, "R C"]:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), WGMMA)


def along_rows(per_row: Shaped[Array, " R"], columns: int) -> Shaped[Array, "R C"]:
    return lax.broadcast_in_dim(per_row, (len(per_row), columns), [0])


def along_columns(per_column: Shaped[Array, " C"], rows: int) -> Shaped[Array, "R C"]:
    return lax.broadcast_in_dim(per_column, (rows, len(per_column)), [1])


def multiply(lhs: Any, rhs: Ref) -> Shaped[Array, "R C"]:
    """`lhs @ rhs` on the tensor cores, in a fresh accumulator."""

    def run(accumulator: Ref) -> Shaped[Array, "R C"]:
        plgpu.wgmma(accumulator, lhs, rhs)
        return accumulator[...]

    total = jnp.int32 if rhs.dtype == jnp.int8 else jnp.float32
    return pl.run_scoped(run, plgpu.ACC((lhs.shape[0], rhs.shape[1]), total))


def multiply_onto(total: Float32[Array, "R C"], lhs: Any, rhs: Ref) -> Float32[Array, "R C"]:
    """`total + lhs @ rhs`, with `total` as the accumulator."""
    return pl.run_state(lambda sums: plgpu.wgmma(sums, lhs, rhs))(plgpu.ACC.init(total))


def from_fp8(x: Float[Array, "R C"], dtype: DTypeLike, *, converts: bool) -> Float[Array, "R C"]:
    """Unless the card `converts` fp8, its bits are moved to their places in a float16. NaN then becomes a number."""
    if converts or x.dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        return x.astype(dtype)
    bits = lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int16)
    if x.dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(bits << 8, jnp.float16).astype(dtype)
    # The sign's copy would be the exponent's highest bit. The exponents' biases are 8 apart.
    return (lax.bitcast_convert_type(bits << 7 & ~0x4000, jnp.float16) * 256).astype(dtype)


def load_fp8(ref: Ref, dtype: DTypeLike, *, converts: bool) -> Float[Array, "R C"]:
    """From shared memory, as the tensor cores' wide operand."""
    return from_fp8(
        plgpu.layout_cast(plgpu.load(ref, layout=plgpu.Layout.WGMMA_UPCAST_2X), WGMMA), dtype, converts=converts
    )


class Turns(NamedTuple):
    """Warpgroup `role` of one or two `takers` of turns at the tensor cores. Each has a barrier.

    Left alone, two fall into step, and both do their other work while the tensor cores idle.
    """

    barriers: Ref
    role: Any
    takers: int

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Within this, each must `wait` and `hand_on` equally often."""
        if self.takers > 1:
            pl.when(self.role == 1)(lambda: plgpu.barrier_arrive(self.barriers.at[0]))
        yield
        if self.takers > 1:
            pl.when(self.role == 0)(lambda: plgpu.barrier_wait(self.barriers.at[0]))

    def wait(self) -> None:
        """Call it before making a fresh accumulator, or ptxas spends 32 instructions on clearing that."""
        if self.takers > 1:
            plgpu.barrier_wait(self.barriers.at[self.role])

    def hand_on(self) -> None:
        if self.takers > 1:
            plgpu.barrier_arrive(self.barriers.at[1 - self.role])


def meet(barriers: Ref | None, which: int) -> None:
    """Waits for the block's other warpgroups, and for what they have stored in shared memory.

    With no `barriers` it takes the block's own, which is quicker, but which the interpreter lacks.
    """
    if barriers is None:
        return plgpu.inline_mgpu()(_meet_all_threads)()
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[which])
    plgpu.barrier_wait(barriers.at[which])


def _meet_all_threads(_: Any) -> None:
    gpu.barrier()


def divide(a: Float32[Array, "..."], b: Float32[Array, "..."] | float) -> Float32[Array, "..."]:
    """A GPU's quotient may be off by two roundings, which decides ties. Its fused multiply-add finds the remainder."""
    if interpreting():
        return a / lax.optimization_barrier(jnp.asarray(b, jnp.float32))  # or XLA uses a constant's reciprocal
    inverse = 1 / b  # once, for a divisor that many share
    quotient = a * inverse
    return quotient + (a - quotient * b) * inverse


def store(ref: Ref, values: Shaped[Array, "..."]) -> None:
    """Store a few values however their layout falls. From jax 0.12, plain assignment insists on whole cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def transposed(tile: Shaped[Array, "R C"]) -> Shaped[Array, "R C"]:
    """The same tile, laid out for a store through a transposed reference."""
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def rolled_loop(count: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    """A `fori_loop` that no compiler unrolls, so that what follows it stays behind it.

    In straight code, ptxas moves arithmetic ahead of copies, which then start only once its loads have arrived.
    """
    if interpreting():
        return lax.fori_loop(0, count, body, carry)

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(())))
    def hidden_from_llvm(_: Any) -> Any:
        value = llvm.inline_asm(ir.IntegerType.get_signless(32), [], f"mov.b32 $0, {count};", "=r")
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    @plgpu.inline_mgpu()
    def tell_ptxas(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], '.pragma "nounroll";', "", has_side_effects=True)

    def turn(index: Any, carry: Any) -> Any:
        tell_ptxas()
        return body(index, carry)

    return lax.fori_loop(0, hidden_from_llvm(), turn, carry)
