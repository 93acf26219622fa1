"""How the few-row kernels share a grouped matmul among blocks."""

import dataclasses

from jaxtyping import Array, Shaped

from pallas_kernels.arrays.basics import pad_to
from pallas_kernels.gpu.split_k import Plan, sum_splits
from pallas_kernels.target import Target


def narrow_plan(tile_size: int, tiles: int, outputs: int, steps: int, target: Target) -> Plan:
    """K is split as for one tile and a matrix with as many blocks as all tiles have together."""
    return dataclasses.replace(Plan.of(tile_size, tiles * outputs, steps, target), token_tiles=tiles)


def padded_tiles(x: Shaped[Array, "rows K"], plan: Plan) -> Shaped[Array, "padded K"]:
    tiles = x.reshape(plan.token_tiles, -1, x.shape[1])
    return pad_to(tiles, (plan.tokens, x.shape[1])).reshape(-1, x.shape[1])


def sum_tiles(partial: Shaped[Array, "splits padded N"], plan: Plan, rows: int) -> Shaped[Array, "rows N"]:
    """The sum over the splits, without the rows that `padded_tiles` added."""
    total = sum_splits(partial, *partial.shape[1:]).reshape(plan.token_tiles, plan.tokens, -1)
    return total[:, : rows // plan.token_tiles].reshape(rows, -1)
