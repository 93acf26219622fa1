"""Fetching the next launches' weights into the L2 cache, from a kernel that leaves memory idle.

A small matrix is fetched whole, since its launch mostly waits. Of the others only the largest gets a first part. In the
kernels' layouts that is all of some warpgroups' weights, so the others keep memory busy while those read from the
cache. Were it the first tiles of each, memory would only idle later.

On an H100, twice as much gains nothing, and asking from the matmuls' ends too adds under 1%. Batches of 8 and 32 lose
2 and 4%, and gain nothing if their norms or a mixture's ranking ask instead.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from pallas_kernels.arrays.basics import ceil_div, round_up
from pallas_kernels.gpu.mosaic import ONLY_READ, bytes_of, interpreting

MOST_BYTES, SMALL_BYTES, LARGEST_SHARE = 11e6, 5e6, 1 / 4
_LINE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prefetch:
    """The first so many bytes of each array. In a kernel those are references."""

    arrays: list[Array]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weights: Sequence[Any], tokens: int) -> "Prefetch | None":
        """For matrices in the order of their use, as far as there is room."""
        arrays, sizes, room = [], [], MOST_BYTES * (tokens == 1)
        largest = max(weights, key=bytes_of, default=None)
        for matrix in weights:
            whole = bytes_of(matrix)
            share = min(room / whole, 1 if whole <= SMALL_BYTES else LARGEST_SHARE * (matrix is largest))
            room = max(room - share * whole, 0)
            for leaf in jax.tree.leaves(matrix):
                if size := int(bytes_of(leaf) * share) // _LINE * _LINE:
                    arrays.append(leaf)
                    sizes.append(size)
        return cls(arrays, tuple(sizes)) if arrays and not interpreting() else None

    def start(self, taker: Any, takers: int) -> None:
        """Each of so many warpgroups asks for its piece, and waits for nothing."""
        for ref, size in zip(self.arrays, self.sizes, strict=True):
            piece = max(round_up(ceil_div(size, takers), _LINE), 16 * _LINE)
            _ask(ref, taker * piece, jax.numpy.minimum(size - taker * piece, piece))


def _ask(ref: Any, first: Any, nbytes: Any) -> None:
    """One thread does, if there are any bytes."""
    scalar = plgpu.Layout.WG_SPLAT(())
    code = """{.reg .pred p; .reg .b32 t; .reg .b64 a;
        and.b32 t, $3, 127; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; cvt.u64.u32 a, $1; add.u64 a, a, $0;
        @p cp.async.bulk.prefetch.L2.global [a], $2;}"""

    @plgpu.inline_mgpu(arg_types=(ONLY_READ, scalar, scalar))
    def ask(_: Any, ref: Any, *numbers: Any) -> None:
        base = llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))
        operands = [base, *(each.registers.flat[0] for each in numbers), mgpu.utils.thread_idx()]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, "l,r,r,r", has_side_effects=True)

    ask(ref, first, nbytes)
