"""Turning tiles of packed words into 16-bit floats, in registers.

No conversion instruction is used, since a code's bits already spell a float. Below 256 an integer is that many of the
smallest subnormal, and a narrow float's fields only have to move. A register holds two 16-bit words, and PTX works on
both at once. Each PTX step has a plain twin, which defines it and which the interpreter runs.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Int16

from pallas_kernels.arrays.bit_planes import plane_fields
from pallas_kernels.arrays.quantized_array import E2M1_CODES, Encoding
from pallas_kernels.gpu.mosaic import WGMMA, interpreting

Words = Int16[Array, "R C"]
Tile = Float[Array, "R C"]


def widen(words: Words, bits: int, encoding: Encoding, dtype: np.dtype) -> tuple[Tile, float]:
    """One step's codes that are no integers, by position; and the power of two that makes them their values."""
    starts, info = range(0, 16, bits), jnp.finfo(dtype)
    if encoding.table is not None and (encoding != E2M1_CODES or interpreting()):  # a CPU flushes 0.5, a subnormal
        return jnp.concatenate([_look_up(words, at, np.asarray(encoding.table, dtype)) for at in starts], axis=1), 1.0
    # With its fields in a wider float's places, a number is only too small by the exponent biases' difference.
    mantissa_bits, exponent_bias = (3, 8 if encoding.fnuz else 7) if encoding.fp8 else (1, 1)
    gap, tiles = info.nmant - mantissa_bits, []
    for at in starts:
        sign = _move_bits(words, 16 - bits - at, 0x8000, 0)
        tiles.append(_move_bits(words, gap - at, (2 ** (bits - 1) - 1) << gap, sign))
    return lax.bitcast_convert_type(jnp.concatenate(tiles, axis=1), dtype), 2.0 ** (info.maxexp - 1 - exponent_bias)


def bare_codes(planes: Sequence[Words], bits: int) -> tuple[Words, list[int]]:
    """One step's codes, by position, each alone in a low byte. For equal parts of them, the bit at which they start.

    Positions 128 apart lie in the two bytes of one word, so both are put together at once. The fields of a single
    plane stay where they are in their byte, which spares most shifts.
    """
    fields, width = plane_fields(bits), planes[-1].shape[1]
    low, high, lowest_bits = [], [], []
    for start in range(0, planes[0].shape[1] * 8 // fields[0][1], width):
        both: Any = 0
        for words, (lowest, size) in zip(planes, fields, strict=True):
            own, at = words[:, start % words.shape[1] :][:, :width], start // words.shape[1] * size
            if len(fields) > 1:
                own, at = _move_bits(own, lowest - at, 0x101 * (2**size - 1) << lowest, both), 0
            both = own
        upper = both >> 8 & 0xFF if interpreting() else _ptx("prmt.b32 $0, $1, 0, 0x4341;", both)
        low.append(_move_bits(both, 0, (2**bits - 1) << at, 0))
        high.append(upper if len(fields) > 1 or bits == 8 else _move_bits(upper, 0, (2**bits - 1) << at, 0))
        lowest_bits.append(at)
    return jnp.concatenate(low + high, axis=1), 2 * lowest_bits if any(lowest_bits) else [0]


def multiply_add(words: Words, factor: Tile, addend: Tile) -> Tile:
    """The float that each word spells, times `factor`, plus `addend`, rounded once. In bfloat16, only bare codes."""
    dtype = factor.dtype
    if not interpreting():
        code = f"fma.rn.{'bf16' if dtype == jnp.bfloat16 else 'f16'}x2 $0, $1, $2, $3;"
        return lax.bitcast_convert_type(_ptx(code, words, factor, addend), dtype)
    if dtype == jnp.bfloat16:  # a CPU would flush it, and XLA would join the constants
        spelled = words * lax.optimization_barrier(jnp.float32(2.0**-69))
        product = lax.optimization_barrier(spelled * factor) * 2.0**-64
    else:
        product = lax.bitcast_convert_type(words, dtype).astype(jnp.float32) * factor
    return (product + addend).astype(dtype)


def _move_bits(words: Words, left: int, mask: int, onto: Words | int) -> Words:
    """`((words << left) & mask) ^ onto`. The mask must keep only bits that come from the word itself."""
    if interpreting():
        moved = words << left if left >= 0 else words >> -left
        return (moved & np.uint16(mask).view(np.int16)) ^ onto
    shift = f"shl.b32 a, $1, {left};" if left >= 0 else f"shr.u32 a, $1, {-left};"
    other, operands = (onto * 0x10001, [words]) if isinstance(onto, int) else ("$2", [words, onto])
    return _ptx(f"{shift} lop3.b32 $0, a, {mask * 0x10001}, {other}, 0x6a;", *operands)


def _look_up(words: Words, at: int, table: Float[np.ndarray, " 16"]) -> Tile:
    """`prmt` picks four of eight bytes. Two neighbouring fields ask the same lookups, which ptxas then shares."""
    if interpreting():
        code = (words >> at) & 15
        return lax.select_n(code.astype(jnp.int32), *(jnp.full(code.shape, entry, table.dtype) for entry in table))
    # The selector takes this field and its neighbour from both words; a code's top bit picks the table's half.
    ptx = f"prmt.b32 a, $1, 0, {0x31 if at >= 8 else 0x20}; shr.u32 b, a, 1; lop3.b32 b, b, 0x4444, 0x3210, 0xea;"
    ptx += "and.b32 a, a, 0x7777;"
    for result, byte in (("c", 0), ("d", 1)):
        t = table.view(np.uint8)[byte::2].copy().view(np.uint32)
        ptx += (
            f"prmt.b32 {result}, {t[0]}, {t[1]}, a; prmt.b32 e, {t[2]}, {t[3]}, a; prmt.b32 {result}, {result}, e, b;"
        )
    return lax.bitcast_convert_type(
        _ptx(ptx + f"prmt.b32 $0, c, d, {0x7351 if at % 8 else 0x6240};", words), table.dtype
    )


def _ptx(code: str, *tiles: Words) -> Words:
    """Run `code` on each register of the tiles: $0 is the result, $1 onward the tiles, and a to e are scratch."""

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,) * len(tiles), return_type=plgpu.ShapeDtypeStruct(tiles[0].shape, tiles[0].dtype, WGMMA)
    )
    def run(_: Any, *arrays: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), np.empty_like(arrays[0].registers)
        for index in np.ndindex(registers.shape):
            operands = [llvm.bitcast(i32, array.registers[index]) for array in arrays]
            result = llvm.inline_asm(i32, operands, f"{{.reg .b32 a, b, c, d, e; {code}}}", "=r" + ",r" * len(tiles))
            registers[index] = llvm.bitcast(arrays[0].registers[index].type, result)
        return mgpu.FragmentedArray(_registers=registers, _layout=arrays[0].layout, _is_signed=True)

    return run(*tiles)
