"""Marking what a copy reads as the first to leave the L2 cache.

A layer's weights are larger than that cache. Unmarked, they push out whatever later launches could have found there.
Pallas's copies take no such hint, so the kernel's own `LaunchContext` is made to add it as it writes them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.gpu.mosaic import interpreting

# The policy as CUTLASS gives it to TMA.
_EVICT_FIRST = 0x12F0000000000000
_SCOPE, _ARRIVAL = "first_out_of_l2", "mbarrier::complete_tx::bytes"


@contextlib.contextmanager
def read_once(applies: bool = True) -> Iterator[None]:
    """Marks the copies by TMA into shared memory that are started within it. No result changes."""
    if not applies or interpreting():
        yield
        return
    plgpu.inline_mgpu()(_watch_copies)()
    with jax.named_scope(_SCOPE):
        yield


def _watch_copies(context: Any) -> None:
    context.async_copy = functools.partial(_copy, context)


def _copy(context: Any, **arguments: Any) -> None:
    type(context).async_copy(context, **arguments)
    if _SCOPE not in str(ir.Location.current):
        return
    place: Any = ir.InsertionPoint.current
    written = list(place.block.operations)
    copy = written[written.index(place.ref_operation) - 1]
    if isinstance(copy, llvm.InlineAsmOp):
        code = copy.asm_string.value.replace(_ARRIVAL, f"{_ARRIVAL}.L2::cache_hint")
        copy.asm_string = ir.StringAttr.get(code.replace("];", f"], {_EVICT_FIRST:#x};"))
    elif isinstance(copy, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
        operands: Any = copy.dstMem, copy.tmaDescriptor, copy.coordinates, copy.mbar, []
        policy = mgpu.c(_EVICT_FIRST, ir.IntegerType.get_signless(64))
        nvvm.cp_async_bulk_tensor_shared_cluster_global(*operands, l2_cache_hint=policy, predicate=copy.predicate)
        copy.erase()
