"""Looking up 4-bit codes two at a time in shared memory, which takes half the arithmetic of doing so in registers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector
from jaxtyping import Array, Float, Int16

from pallas_kernels.gpu.mosaic import WGMMA, Ref, address, interpreting
from pallas_kernels.linear.vector import threads
from pallas_kernels.linear.vector.plan import WARPGROUPS

# Each thread of a warp has a copy in a bank of its own, so that no two wait for each other.
COPIES = 32
PAIR_TABLE_SIZE = 256 * COPIES
# The first word's odd fields change places with the second's even ones. Each byte then has one field of both.
_PAIR_UP = """{.reg .b32 a, b;
    shr.u32 a, $1, 12; lop3.b32 a, a, $1, 0xf0f0, 0x28; shl.b32 b, a, 12; lop3.b32 $0, a, b, $1, 0x96;}"""


def store_pairs(pairs: Ref, table: tuple[float, ...], dtype: np.dtype, group: Any) -> None:
    """A warpgroup's part. Entry `low + 16 high` holds the values of both codes. Loading it loses 4%."""
    bits, size = np.asarray(table, dtype).view(np.uint16).tolist(), PAIR_TABLE_SIZE // WARPGROUPS
    if interpreting():
        entry, values = (jnp.arange(size) + group * size) // COPIES, jnp.stack(list(map(jnp.int32, bits)))
        pairs[pl.ds(group * size, size)] = values[entry & 15] | values[entry >> 4] << 16
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def store(_: Any, pairs: Any) -> None:
        i32, thread = ir.IntegerType.get_signless(32), mgpu.utils.thread_idx()
        four, number = ir.VectorType.get((4,), i32), functools.partial(mgpu.c, ty=i32)
        code, held = arith.andi(thread, number(15)), number(0)  # a warp holds the table, one value to a thread
        for index, own in enumerate(bits):
            held = arith.select(arith.cmpi(arith.CmpIPredicate.eq, code, number(index)), number(own), held)

        def value(place: ir.Value, shift: int) -> ir.Value:
            holder = arith.andi(arith.shrui(place, number(shift)), number(15))
            return gpu.shuffle(held, holder, number(threads.WARP_THREADS), gpu.ShuffleMode.IDX)[0]

        for first in range(0, PAIR_TABLE_SIZE // 4, WARPGROUPS * threads.THREADS):
            place = arith.addi(thread, number(first))  # of four copies
            entry = arith.ori(value(place, 3), arith.shli(value(place, 7), number(16)))
            llvm.store(vector.broadcast(four, entry), address(pairs, place, four))

    store(pairs)


def look_up_pairs(words: Int16[Array, "64 64"], pairs: Ref, dtype: np.dtype) -> Float[Array, "64 256"]:
    """The values of a step's codes, by position."""
    if interpreting():
        codes = jnp.concatenate([(words >> shift) & 15 for shift in range(0, 16, 4)], axis=1).astype(jnp.int32)
        return pairs[...][(codes[:, ::2] + 16 * codes[:, 1::2]) * COPIES].view(dtype)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA, plgpu.RefType()), return_type=[plgpu.ShapeDtypeStruct(words.shape, dtype, WGMMA)] * 4
    )
    def run(_: Any, words: Any, pairs: Any) -> list[Any]:
        i8, i32 = ir.IntegerType.get_signless(8), ir.IntegerType.get_signless(32)
        two = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        own_copy = arith.shli(arith.andi(mgpu.utils.thread_idx(), mgpu.c(COPIES - 1, i32)), mgpu.c(2, i32))
        fields = [np.empty_like(words.registers) for _ in range(4)]
        for index in np.ndindex(words.registers.shape):
            entries = llvm.inline_asm(i32, [llvm.bitcast(i32, words.registers[index])], _PAIR_UP, "=r,r")
            for byte, registers in zip((0, 2, 1, 3), fields, strict=True):
                # One instruction picks a byte, multiplies it and adds.
                code = f"dp4a.u32.u32 $0, $1, {4 * COPIES << 8 * byte}, $2;"
                offset = llvm.inline_asm(i32, [entries, own_copy], code, "=r,r,r")
                registers[index] = llvm.bitcast(two, llvm.load(i32, address(pairs, offset, i8)))
        return [mgpu.FragmentedArray(_registers=each, _layout=words.layout, _is_signed=None) for each in fields]

    return jnp.concatenate(run(words, pairs), axis=1)
