"""How one token's matmul is shared among blocks, of which each multiprocessor gets one."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.linear.sm80.word_layout import STEP

WARPGROUPS = 4
# Whoever reads the result reads every split of it, and blocks that read the same step together are quicker.
MOST_SPLITS, SPLIT_COST = 4, 0.2
# Each tile of a block keeps its sums in shared memory until the end.
MOST_TILES = 32
MOST_STAGES = 2


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block takes some tiles of 64 weight rows over `steps` steps of K, which its warpgroups divide."""

    steps: int
    splits: int
    stages: int

    @classmethod
    def choices(cls, tiles: Sequence[int], bits: Sequence[int], steps: int, multiprocessors: int) -> list["Choice"]:
        """For matrices of so many tiles and bits, of which no two share a block. The quickest comes first."""
        # Ever larger shares, in which the blocks of each matrix read about as much.
        loads = sorted({count * own for count in range(1, MOST_TILES + 1) for own in bits})
        shares = [[min(max(load // own, 1), MOST_TILES) for own in bits] for load in loads]

        def waves(tiles_each: Sequence[int], splits: int) -> int:
            return ceil_div(splits * sum(map(ceil_div, tiles, tiles_each)), multiprocessors)

        def split_in(splits: int, stages: int) -> Choice:
            share = ceil_div(steps, splits)
            plan = cls(share, ceil_div(steps, share), stages)
            return plan, next((each for each in shares if waves(each, plan.splits) == 1), shares[-1])

        def cost(choice: Choice) -> tuple[bool, float]:
            plan, tiles_each = choice
            longest = max(map(operator.mul, tiles_each, bits)) * plan.steps_each
            return plan.stages == 1, waves(tiles_each, plan.splits) * longest * (1 + plan.splits * SPLIT_COST)

        counts = itertools.product(range(1, MOST_SPLITS + 1), range(MOST_STAGES, 0, -1))
        return sorted(itertools.starmap(split_in, counts), key=cost)

    @property
    def steps_each(self) -> int:
        return ceil_div(self.steps, WARPGROUPS)


# With the tiles that a block of each matrix takes.
Choice = tuple[Plan, Sequence[int]]


def chunk_for(width: int) -> int:
    """The columns that a warpgroup loads at once: four for each thread, or else two."""
    return 2 * STEP if width % (2 * STEP) == 0 else STEP
