"""A tile of codes times one token, on the tensor cores, with each 32 columns summed apart.

This uses `mma`, since `wgmma` takes as long for 8 columns of results as for 64. Its operands are registers, so each
thread builds its own part of the token's. The plain twin defines it, and the interpreter runs that.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.gpu.mosaic import WGMMA, Ref, address, interpreting
from pallas_kernels.linear.sm80.word_layout import LANE_COLUMNS, LANES, ROW_TILE, STEP

# The positions that one instruction multiplies.
DEPTH = 16
# Times a subnormal bfloat16, an input would fall below float32's range. With this, 1e-17 to 1e19 stay within it.
BFLOAT16_GAIN = 2.0**64


def lane_products(
    codes: Shaped[Array, "64 256"], units: Sequence[float], x: Ref, dtype: np.dtype, runs: int, *, interleaved: bool
) -> list[Float32[Array, "64 8"]]:
    """For each of `runs` equal runs of positions, `[row, lane]` sums the terms of columns 32 lane to 32 lane + 31.

    `x` is the bits of the step's 256 activations in shared memory, by column. `codes` are by position, and equal parts
    of them count in these `units`. Integers must be below 256: their bits then spell as many of the smallest float.
    """
    if interpreting():
        column = jnp.arange(STEP).reshape(LANES, LANE_COLUMNS).T.ravel() if interleaved else jnp.arange(STEP)
        each_unit = jnp.concatenate([jnp.full(STEP // len(units), unit, jnp.float32) for unit in units])
        terms = codes.astype(jnp.float32) * (each_unit * x[...].view(dtype)[column])
        in_lane = column[:, None] // LANE_COLUMNS == jnp.arange(LANES)
        return [run.sum(1) for run in jnp.split(jnp.where(in_lane, terms[..., None], 0), runs, axis=1)]
    result = plgpu.ShapeDtypeStruct((ROW_TILE, LANES), np.dtype(np.float32), WGMMA)
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    one = float(jnp.finfo(dtype).smallest_subnormal) if codes.dtype == jnp.int16 else 1
    factors = [units[at * len(units) // STEP] / one for at in range(0, STEP, DEPTH)]

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()), return_type=[result] * runs)
    def multiply(_: Any, codes: Any, x: Any) -> list[Any]:
        # For each instruction, two of the weights of each of a thread's two rows, from each 8 positions.
        weights = codes.registers.reshape(STEP // DEPTH, 4)
        if not interleaved:
            return [_as_tile(_in_order(kind, weights, factors, x))]
        operands, each = list(zip(weights, _own_halves(kind, x), factors, strict=True)), len(weights) // runs
        return [_as_tile(_interleaved(kind, operands[run * each :][:each])) for run in range(runs)]

    return multiply(codes, x)


def _integer(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _float(value: float) -> ir.Value:
    return mgpu.c(value, ir.F32Type.get())


def _lane_and_pair() -> tuple[ir.Value, ir.Value]:
    """Which lane a thread's activations are for, and which 2 of each 8 positions, or of the results' lanes."""
    thread = mgpu.utils.thread_idx()
    return arith.andi(arith.shrui(thread, _integer(2)), _integer(7)), arith.andi(thread, _integer(3))


def _equal(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, a, b)


def _own_halves(kind: str, x: Any) -> list[list[ir.Value]]:
    """For each instruction, a thread's activations. Of each 8 positions one is its lane's, and the others get zeros.

    A product puts them in place, since the integer units are the busier.
    """
    lane, pair = _lane_and_pair()
    own_half = arith.muli(arith.andi(lane, _integer(1)), _integer(16))
    one = arith.shli(_integer(0x3F80 if kind == "bf16" else 0x3C00), own_half)
    mask = arith.select(_equal(arith.shrui(lane, _integer(1)), pair), one, _integer(0))
    four = ir.VectorType.get((4,), lane.type)
    places = (arith.addi(arith.muli(lane, _integer(4)), _integer(index)) for index in range(4))
    loads = [llvm.load(four, address(x, place, four)) for place in places]
    words = [llvm.extractelement(load, _integer(index)) for load in loads for index in range(4)]

    def placed(word: ir.Value, half: str) -> ir.Value:
        code = f"mov.b32 {{low, high}}, $1; mov.b32 a, {{{half}, {half}}}; fma.rn.{kind}x2 $0, a, $2, $3;"
        code = f"{{.reg .b16 low, high; .reg .b32 a; {code}}}"
        return llvm.inline_asm(lane.type, [word, mask, _integer(0)], code, "=r,r,r,r")

    return [[placed(word, "low"), placed(word, "high")] for word in words]


def _interleaved(kind: str, operands: Sequence[tuple[Any, list[ir.Value], float]]) -> list[ir.Value]:
    """Each factor has two accumulators, which take turns, since an instruction waits for the last on its own."""
    sums: dict[tuple[float, int], list[ir.Value]] = {}
    for index, (weights, activations, factor) in enumerate(operands):
        sums[factor, index % 2] = _mma(kind, weights, activations, sums.get((factor, index % 2)))
    return [_weighted([(own[place], _float(factor)) for (factor, _), own in sums.items()]) for place in range(4)]


def _in_order(kind: str, weights: Any, factors: Sequence[float], x: Any) -> list[ir.Value]:
    """A lane's positions are 32 in a row. They meet every lane's activations, and only their own result is kept."""
    lane, pair = _lane_and_pair()
    first = arith.addi(arith.muli(lane, _integer(16)), pair)
    own = [llvm.load(lane.type, address(x, arith.addi(first, _integer(4 * index)), lane.type)) for index in range(4)]
    kept = []
    for each in range(LANES):
        sums = _mma(kind, weights[2 * each + 1], own[2:], _mma(kind, weights[2 * each], own[:2], None))
        kept.append((sums, arith.select(_equal(pair, _integer(each // 2)), _float(factors[2 * each]), _float(0))))
    return [_weighted([(sums[place], factor) for sums, factor in kept[place % 2 :: 2]]) for place in range(4)]


def _weighted(terms: Sequence[tuple[ir.Value, ir.Value]]) -> ir.Value:
    return functools.reduce(lambda total, term: math.fma(term[0], term[1], total), terms[1:], arith.mulf(*terms[0]))


def _mma(kind: str, weights: Any, activations: list[ir.Value], sums: list[ir.Value] | None) -> list[ir.Value]:
    sums = sums or [_float(0)] * 4
    f32, words = sums[0].type, [llvm.bitcast(activations[0].type, each) for each in weights]
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    code += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * 4),
        [*words, *activations, *sums],
        code,
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        has_side_effects=True,  # all of a warp must run it together
    )
    return [llvm.extractvalue(f32, results, [index]) for index in range(4)]


def _as_tile(sums: list[ir.Value]) -> Any:
    two, layout = ir.VectorType.get((2,), sums[0].type), WGMMA.to_mgpu()
    registers = np.empty(2, object)
    registers[:] = [vector.from_elements(two, sums[:2]), vector.from_elements(two, sums[2:])]
    shape = layout.registers_shape((ROW_TILE, LANES))
    return mgpu.FragmentedArray(_registers=registers.reshape(shape), _layout=layout, _is_signed=None)
