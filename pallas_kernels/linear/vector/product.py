"""One token times packed matrices, in one launch.

Each block has a multiprocessor to itself, and takes a `Share` of one matrix, or some rows of floats. With a stack of
experts, each of the token's choices has blocks of its own, which may find their expert themselves.

A launch spends about 2.5 us on starting and draining, in which memory idles. Of an 8B's layer on an H100:
- Prefetching the next launch's matrix adds under 1% to what attention prefetches, and no third stage gains.
- Copies gain nothing without a descriptor, or if one warp starts them, or if one thread arrives for them.
- The fence before a refill costs 1%, but without it PTX lets the copy overtake the slot's loads.
- One launch for the output projection and the MLP, whose blocks fill their next ring and then wait for each other on
  counters, gains 0 to 3%. A row is ready 3 to 4 us after its last part, and more stages make that later.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.ranking import Ranking
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import STEP
from pallas_kernels.linear.vector import share
from pallas_kernels.linear.vector.float_rows import FloatRows
from pallas_kernels.linear.vector.plan import WARPGROUPS, Choice, Plan
from pallas_kernels.linear.vector.ranked import find_expert
from pallas_kernels.linear.vector.share import Matrix, Share
from pallas_kernels.target import Target

# The matrices whose rows follow each other in one result.
Group = list[Matrix] | FloatRows


def planned(row: Sum, groups: Sequence[Group], choices: int, target: Target) -> tuple[list[Group], Plan]:
    """Floats get blocks of about as many bytes as the others, which share the multiprocessors that are left."""
    matrices, room = [matrix for each in groups if isinstance(each, list) for matrix in each], target.multiprocessors
    floats = sum(each.weight.nbytes // len(each.weight) for each in groups if isinstance(each, FloatRows))
    nbytes = choices * (floats + sum(matrix.rows * row.width // 2 for matrix in matrices)) // room
    nbytes = nbytes if matrices or choices > 1 else 0  # two small blocks share a multiprocessor, and take turns to load
    groups = [each.in_blocks_of(nbytes) if isinstance(each, FloatRows) else each for each in groups]
    if not matrices:
        return groups, Plan(steps=0, splits=1, stages=0)

    def fits(choice: Choice) -> bool:
        shared = (dataclasses.replace(each, tiles_each=count) for each, count in zip(matrices, choice[1], strict=True))
        return all(
            mosaic.bytes_of(share.buffers(each.row or row, each, choice[0])) <= target.shared_bytes for each in shared
        )

    room = room // choices - sum(each.blocks for each in groups if isinstance(each, FloatRows))
    tiles, bits = [each.tile_count for each in matrices], [each.tiles.bits for each in matrices]
    plan, tiles_each = next(filter(fits, Plan.choices(tiles, bits, ceil_div(row.width, STEP), max(room, 1))))
    counts = iter(tiles_each)
    return [
        each if isinstance(each, FloatRows) else [dataclasses.replace(own, tiles_each=next(counts)) for own in each]
        for each in groups
    ], plan


def _token(rows: Any, index: Any) -> Sum:
    """The leaves of `rows` are references."""
    return dataclasses.replace(rows, terms=rows.terms.at[:, index])


@functools.partial(jax.jit, static_argnames=("choices", "plan", "target", "with_value"))
def vector_product(
    rows: Sum,
    groups: Sequence[Group],
    onto: Terms | None,
    ranking: Ranking | None,
    choices: int,
    plan: Plan,
    target: Target,
    with_value: bool,
) -> list[Float32[Array, "splits choices N"]]:
    """A result for each group. Each of the `rows` takes an equal run of the choices.

    With floats, `rows.value()` may come first. Of a `ranking`, the experts and their shares do.
    """
    matrices = [matrix for each in groups if isinstance(each, list) for matrix in each]
    parts: list[Matrix | FloatRows] = [*matrices, *(each for each in groups if isinstance(each, FloatRows))]
    (count,) = rows.tokens
    assert onto is None or len(parts) == choices == 1

    extra_types = [jax.ShapeDtypeStruct((choices, rows.width), rows.dtype)] * with_value
    if ranking is not None:
        extra_types = [jax.ShapeDtypeStruct((choices,), dtype) for dtype in (jnp.int32, jnp.float32)]

    def blocks_of(each: Matrix | FloatRows) -> int:
        return ceil_div(each.blocks, plan.splits) if isinstance(each, FloatRows) else each.blocks

    def vector_matmul(rows: Any, groups: Sequence[Group], onto_gmem: Ref, ranking: Any, *refs: Ref) -> None:
        extras, refs = refs[: len(extra_types)], refs[len(extra_types) :]
        outs, (found, meetings, *rings) = refs[: len(groups)], refs[len(groups) :]
        value, barriers = extras[0] if with_value else None, iter(rings)
        block, choice = lax.axis_index("rows"), lax.axis_index("choice") if choices > 1 else 0
        row = _token(rows, lax.div(choice, choices // count) if count > 1 else 0)
        part = lax.axis_index("split")
        if ranking is not None:
            meet = functools.partial(mosaic.meet, meetings, share.MEETINGS)
            ranked = ranking.among_held(find_expert(ranking, choice, found, meet, (block == 0) & (part == 0), *extras))

        def expert_of(experts: TileExperts) -> Any:
            return experts.experts[choice] if ranking is None else ranked

        def run(own: Any, count: int, body: Callable[[list[Ref]], None], buffers: list[Ref]) -> None:
            pl.when((own >= 0) & (own < count))(lambda: pl.run_scoped(body, buffers, collective_axes="group"))

        for each, out in zip(groups, outs, strict=True):
            if isinstance(each, FloatRows):
                own = block * plan.splits + part
                body = functools.partial(each.run, row, own, choice, onto_gmem, out.at[0, choice], value, meetings)
                run(own, each.blocks, body, each.buffers())
                block -= blocks_of(each)
                continue
            first_row = 0
            for matrix in each:
                own_row, expert = row, matrix.experts and expert_of(matrix.experts)
                if matrix.row is not None:
                    own_row, expert = _token(matrix.row, 0), choice
                refs = onto_gmem, out.at[part, choice, pl.ds(first_row, matrix.rows)], next(barriers), meetings
                body = functools.partial(
                    Share(matrix, plan, row.width, block, part, expert, target).run, own_row, *refs
                )
                run(block, blocks_of(matrix), body, share.buffers(own_row, matrix, plan))
                block, first_row = block - blocks_of(matrix), first_row + matrix.rows

    def result(each: Group) -> jax.ShapeDtypeStruct:
        terms, size = (1, each.rows) if isinstance(each, FloatRows) else (plan.splits, sum(m.rows for m in each))
        return jax.ShapeDtypeStruct((terms, choices, size), jnp.float32)

    meetings = streaming.barriers(target, WARPGROUPS, share.MEETINGS + (ranking is not None))
    return plgpu.kernel(
        vector_matmul,
        out_type=[*extra_types, *map(result, groups)],
        scratch_types=[
            None if ranking is None else plgpu.SMEM((1,), jnp.int32),
            meetings if mosaic.interpreting() else None,
            *(streaming.barriers(target, each.tiles.copies, WARPGROUPS * plan.stages) for each in matrices),
        ],
        grid=(plan.splits, sum(map(blocks_of, parts)), choices),
        grid_names=("split", "rows", "choice"),
        num_threads=WARPGROUPS,
        thread_name="group",
        # Meetings and commits order every access.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(rows, groups, onto, ranking)
